"""A bounded pool of forked processes. It runs locally and inside each SLURM job.

The parent only imports libraries, so tasks share one start-up. It never touches CUDA or a thread
pool, and never runs a user's code, which might: each child loads the plugins for itself.
"""

import contextlib
import gc
import importlib
import os
import signal
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from dgfreq.files import write_json
from dgfreq.runs.folder import Failure, RunFolder
from dgfreq.signals import StopFlag
from dgfreq.tasks.child import Child, Slot, open_log, print_to, stopping_if_moved, take_slot
from dgfreq.tasks.work import Work


def preload(work: Work) -> Any:
    """Import here, once, what every task would import on its own. Returns `work.module`."""
    module = importlib.import_module(work.module)
    for name in work.imports:
        importlib.import_module(name)
    gc.freeze()  # Or each child's collector would copy the pages that it inherits.
    return module


class _ProcessPerTask:
    """Gives each task its own process, so that its failure or leftovers reach no other task."""

    def __init__(
        self, module: Any, work: Work, root: Path, slots: Sequence[Slot], stop: StopFlag
    ) -> None:
        self.module, self.work, self.root, self.stop = module, work, root, stop
        self.free, self.taken = list(slots)[::-1], dict[Child, Slot]()

    def start(self, waiting: deque[str]) -> tuple[Child, str] | None:
        """Start one of the waiting tasks, if there is room."""
        if not self.free:
            return None
        slot, task, parent = self.free.pop(), waiting.popleft(), os.getpid()

        def main() -> None:
            with stopping_if_moved(self.root):
                with open_log(self.root / task) as log:
                    print_to(log)
                take_slot(slot, self.work.site.plugins, self.stop, parent)
                payload = self.work.payloads[task]
                self.module.run_task(payload, self.work.site, self.root / task, self.stop)

        self.taken[child := Child(main)] = slot
        return child, task

    def result(self, child: Child) -> tuple[str, Any]:
        self.free.append(self.taken.pop(child))
        return child.result()

    def close(self) -> None:
        """Nothing outlives its task."""


def run_pool(
    work: Work,
    tasks: Sequence[str],
    root: Path,
    slots: Sequence[Slot],
    retries: int,
    stop: StopFlag,
    cancelled: Callable[[], bool],
) -> Iterator[str | None]:
    """Run the tasks until all have ended or `stop`, which the caller has installed.

    Yields each ended id, and None when idle.
    """
    module = preload(work) if tasks else None
    runners: Any = _ProcessPerTask(module, work, root, slots, stop)
    waiting = deque(task for task in tasks if not RunFolder(root / task).done.exists())
    running: dict[Any, str] = {}
    crashes: Counter[str] = Counter()
    with contextlib.closing(runners):
        while running or (waiting and not stop):
            while waiting and not stop and (started := runners.start(waiting)):
                running[started[0]] = started[1]
            for child in running if stop else ():
                child.terminate()
            ended = wait(list(running), timeout=0.5 if running else 0)
            if cancelled():  # Asked now, since it may be why those have ended.
                stop.received.add(signal.SIGTERM)
            for child in ended:
                task, (outcome, cause) = running.pop(child), runners.result(child)
                if stop and outcome in ("crash", "stopped", "again"):
                    continue
                if outcome == "again" or (outcome == "crash" and crashes[task] < retries):
                    crashes[task] += outcome == "crash"
                    waiting.appendleft(task)
                    continue
                if outcome not in ("done", "stopped"):
                    record_failure(root / task, Failure(outcome, cause, crashes[task] + 1))
                yield task
            yield None


def record_failure(folder: Path, failure: Failure) -> None:
    with contextlib.suppress(OSError):  # The cause may be a full disk.
        folder.mkdir(exist_ok=True)
        write_json(RunFolder(folder).failure, failure)

"""A bounded pool of forked processes. It runs locally and inside each SLURM job.

The parent only imports libraries, so tasks share one start-up. It never touches CUDA or a thread
pool, and never runs a user's code, which might: each child loads the plugins for itself.
"""

import contextlib
import gc
import importlib
import os
import signal
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

from dgfreq.errors import Interrupted
from dgfreq.files import write_json
from dgfreq.registry import PLUGINS, REGISTERED_BY, load_plugins
from dgfreq.runs.folder import Failure, RunFolder
from dgfreq.signals import StopFlag
from dgfreq.tasks.child import WAITING, Child
from dgfreq.tasks.slots import Slot
from dgfreq.tasks.work import Submission, Work


class Round(NamedTuple):
    """The seconds of each task that was being worked on, and those of them that have now ended."""

    active: dict[str, float]
    ended: list[str]


def preload(work: Work) -> Any:
    """Import here, once, what every task would import on its own. Returns `work.module`."""
    module = importlib.import_module(work.module)
    for name in work.imports:
        importlib.import_module(name)
    gc.freeze()  # Or each child's collector would copy the pages that it inherits.
    return module


class Worker(Child):
    """A process for one task, so that its failure or leftovers reach no other.

    It stays for another task of the same kind only if it has compiled something, and has run
    nobody's code but dgfreq's.
    """

    def __init__(self, work: Work, root: Path, slot: Slot, task: str, stop: StopFlag) -> None:
        self.work, self.root, self.slot, self.task, self.stop = work, root, slot, task, stop
        self.parent, self.began = os.getpid(), time.monotonic()
        super().__init__(self._run_tasks)

    def _run_tasks(self) -> None:
        work, task = self.work, self.task
        while task:
            try:
                self._prepare(self.root / task)
                module = importlib.import_module(work.module)
                module.run_task(work.payloads[task], work.site, self.root / task, self.stop)
            except OSError:
                if self.root.exists():
                    raise
                raise Interrupted from None  # The folder was moved, which the parent reports.
            if task not in work.kinds or not _has_compiled() or _has_users_code():
                return
            gc.collect()  # Frees the GPU's memory.
            self.pipe.send(WAITING)
            task = self.pipe.recv()

    def _prepare(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        with RunFolder(folder).log.open("ab") as log:
            for number, stream in enumerate((sys.stdout, sys.stderr), start=1):
                stream.flush()
                os.dup2(log.fileno(), number)
        self.stop.parent = self.parent
        if self.slot.gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = self.slot.gpu
        os.environ["OMP_NUM_THREADS"] = str(self.slot.threads)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(self.slot.threads)
        load_plugins(self.work.site.plugins)  # Last, since they may start CUDA.
        self.stop.install()  # A plugin may have replaced our handlers.

    def continue_with(self, waiting: deque[str]) -> bool:
        """Hand the waiting worker a task of its kind, or else let it end."""
        kinds = self.work.kinds
        self.task = next((task for task in waiting if kinds.get(task) == kinds[self.task]), "")
        with contextlib.suppress(OSError):  # If it has died, `result` will say so.
            self.pipe.send(self.task)
        if self.task:
            waiting.remove(self.task)
            self.began = time.monotonic()
        else:
            self.result()
        return bool(self.task)


def _has_users_code() -> bool:
    return bool(PLUGINS or "domainbed" in sys.modules or any(REGISTERED_BY.values()))


def _has_compiled() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return bool(dynamo and dynamo.counters["stats"]["unique_graphs"])


def is_called_off(submission: Submission) -> bool:
    return submission.is_cancelled() or submission.was_moved()


def run_pool(
    work: Work, submission: Submission, tasks: Sequence[str], slots: Sequence[Slot], stop: StopFlag
) -> Iterator[Round]:
    """Run the tasks until all have ended or `stop`, which the caller has installed."""
    root, retries = Path(submission.root), submission.launcher.retries
    if tasks:
        preload(work)
    waiting = deque(task for task in tasks if not RunFolder(root / task).done.exists())
    free, crashes = list(reversed(slots)), Counter[str]()
    workers: list[Any] = []
    while workers or (waiting and not stop):
        while free and waiting and not stop:
            workers.append(Worker(work, root, free.pop(), waiting.popleft(), stop))
        for worker in workers if stop else ():
            worker.terminate()
        ready: list[Any] = wait(workers, timeout=0.5)
        if is_called_off(submission):  # Asked now, since it may be why those have ended.
            stop.received.add(signal.SIGTERM)
        active, ended = {worker.task: time.monotonic() - worker.began for worker in workers}, []
        for worker in ready:
            task, (outcome, cause) = worker.task, worker.result()
            if not (outcome == "waiting" and worker.continue_with(deque() if stop else waiting)):
                workers.remove(worker)
                free.append(worker.slot)
            if stop and outcome in ("crash", "stopped", "again"):
                continue
            if outcome == "again" or (outcome == "crash" and crashes[task] < retries):
                crashes[task] += outcome == "crash"
                waiting.appendleft(task)
                continue
            if outcome not in ("done", "waiting", "stopped"):
                record_failure(root / task, Failure(outcome, cause, crashes[task] + 1))
            ended.append(task)
        yield Round(active, ended)


def record_failure(folder: Path, failure: Failure) -> None:
    with contextlib.suppress(OSError):  # The cause may be a full disk.
        folder.mkdir(exist_ok=True)
        write_json(RunFolder(folder).failure, failure)

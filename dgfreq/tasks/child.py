"""A function in a forked process, and what became of it."""

import atexit
import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from dgfreq.errors import Busy, Diverged, Interrupted, UserError
from dgfreq.registry import load_plugins
from dgfreq.runs.folder import RunFolder
from dgfreq.signals import StopFlag

_FORK = multiprocessing.get_context("fork")
# Whether multiprocessing ends a child without the handlers in which plugins flush their logs.
_SKIPS_EXIT_HANDLERS = sys.version_info < (3, 13)


class Slot(NamedTuple):
    """A place for one task at a time: its CUDA_VISIBLE_DEVICES, if any, and its threads.

    Attributes:
        worker: slots with the same number share one lasting process. With None, each task gets a
            process of its own.
    """

    gpu: str | None
    threads: int
    worker: int | None = None


def outcome_of(function: Callable[[], Any]) -> tuple[str, Any]:
    """("done", its value), or another outcome and its cause."""
    try:
        return "done", function()
    except (Interrupted, KeyboardInterrupt):
        return "stopped", ""
    except UserError as error:
        kinds = {Busy: "stopped", Diverged: "diverged"}
        return kinds.get(type(error), "settings"), str(error)
    except Exception as error:
        with contextlib.suppress(OSError):
            traceback.print_exc()
        return "crash", f"{type(error).__name__}: {error}"


class Child:
    """`function()` in a forked process."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._answer, sender = _FORK.Pipe(duplex=False)
        self.process = _FORK.Process(target=self._main, args=(function, sender))
        self.process.start()
        sender.close()

    @staticmethod
    def _main(function: Callable[[], Any], sender: Connection) -> None:
        # A plugin may choose a start method, which only works while none is chosen.
        multiprocessing.set_start_method(None, force=True)
        if _SKIPS_EXIT_HANDLERS:
            atexit._clear()  # These are the parent's.
        answer = outcome_of(function)
        if _SKIPS_EXIT_HANDLERS:
            atexit._run_exitfuncs()
        with contextlib.suppress(OSError):
            sender.send(answer)

    def terminate(self) -> None:
        self.process.terminate()

    def fileno(self) -> int:
        return self._answer.fileno()

    def result(self) -> tuple[str, Any]:
        """Wait for ("done", value), or for another outcome and its cause."""
        with self._answer:
            try:
                answer = self._answer.recv()
            except EOFError:
                answer = None
        self.process.join()
        code = self.process.exitcode or 0
        killed = (
            f"Killed by {signal.strsignal(-code)!r}, perhaps for lack of memory."
            if code < 0
            else ""
        )
        return answer or ("crash", killed or f"Exited with status {code}.")


def in_children(functions: Sequence[Callable[[], Any]], plugins: Sequence[str] = ()) -> list[Any]:
    """Call the functions side by side, each in a child that loads `plugins`. Returns the values.

    This process runs no plugin's code, and so stays safe to fork.
    """

    def main(function: Callable[[], Any]) -> Any:
        load_plugins(plugins)
        return function()

    children = [Child(functools.partial(main, function)) for function in functions]
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        answers = [child.result() for child in children]
    finally:
        signal.signal(signal.SIGTERM, before)
        for child in children:  # If this process is being stopped, they must not go on.
            child.terminate()
    for outcome, value in answers:
        if outcome == "stopped":
            raise Interrupted
        if outcome != "done":
            raise UserError(value)
    return [value for _, value in answers]


def in_child(function: Callable[[], Any], plugins: Sequence[str] = ()) -> Any:
    return in_children([function], plugins)[0]


def take_slot(slot: Slot, plugins: Sequence[str], stop: StopFlag, parent: int) -> None:
    """Set a child up for its tasks. Plugins come last, since they may start CUDA."""
    stop.parent = parent
    if slot.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = slot.gpu
    os.environ["OMP_NUM_THREADS"] = str(slot.threads)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(slot.threads)
    load_plugins(plugins)
    stop.install()  # A plugin may have replaced our handlers.


def open_log(folder: Path) -> Any:
    folder.mkdir(exist_ok=True)
    return RunFolder(folder).log.open("ab")


def print_to(log: Any) -> None:
    for number, stream in enumerate((sys.stdout, sys.stderr), start=1):
        stream.flush()
        os.dup2(log.fileno(), number)


@contextlib.contextmanager
def stopping_if_moved(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError:
        if root.exists():
            raise
        raise Interrupted from None  # The parent reports it.

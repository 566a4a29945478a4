"""A function in a forked process, and what became of it."""

import atexit
import contextlib
import functools
import multiprocessing
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from dgfreq.errors import Busy, Diverged, Interrupted, Restart, UserError
from dgfreq.registry import load_plugins

_FORK = multiprocessing.get_context("fork")
# Whether multiprocessing ends a child without the handlers in which plugins flush their logs.
_SKIPS_EXIT_HANDLERS = sys.version_info < (3, 13)
# The outcome of a child that has done its work, and waits to be sent more.
WAITING = ("waiting", None)


def outcome_of(function: Callable[[], Any]) -> tuple[str, Any]:
    """("done", its value), or another outcome and its cause."""
    try:
        return "done", function()
    except (Interrupted, KeyboardInterrupt):
        return "stopped", ""
    except UserError as error:
        kinds = {Busy: "stopped", Diverged: "diverged", Restart: "again"}
        return kinds.get(type(error), "settings"), str(error)
    except Exception as error:
        with contextlib.suppress(OSError):
            traceback.print_exc()
        return "crash", f"{type(error).__name__}: {error}"


class Child:
    """`function()` in a forked process. In each process, `pipe` leads to the other."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.pipe, other_end = _FORK.Pipe()
        self.process = _FORK.Process(target=self._main, args=(function, other_end))
        self.process.start()
        other_end.close()

    def _main(self, function: Callable[[], Any], pipe: Connection) -> None:
        self.pipe.close()
        self.pipe = pipe
        # A plugin may choose a start method, which only works while none is chosen.
        multiprocessing.set_start_method(None, force=True)
        if _SKIPS_EXIT_HANDLERS:
            atexit._clear()  # These are the parent's.
        answer = outcome_of(function)
        if _SKIPS_EXIT_HANDLERS:
            atexit._run_exitfuncs()
        with contextlib.suppress(OSError):
            pipe.send(answer)

    def terminate(self) -> None:
        self.process.terminate()

    def fileno(self) -> int:
        return self.pipe.fileno()

    def result(self) -> tuple[str, Any]:
        """Wait for ("done", value), or for another outcome and its cause."""
        try:
            answer = self.pipe.recv()
        except (EOFError, ConnectionError):
            answer = None
        if answer == WAITING:
            return answer
        self.pipe.close()
        self.process.join()
        if (code := self.process.exitcode or 0) < 0:
            cause = f"Killed by {signal.strsignal(-code)!r}, perhaps for lack of memory."
        else:
            cause = f"Exited with status {code}."
        return answer or ("crash", cause)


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

"""Timing two sides of a case in turn, each in its own process."""

import contextlib
import importlib.util
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

Work = Callable[[], Any]
# Sets up, untimed, and returns the work.
Side = Callable[[], Work]


class Extra(dict[str, float]):
    """Work may return this: further durations by name, each of which gets a row.

    The name "" replaces the time that the work took.
    """


@dataclass
class Setting:
    """The command line. A peer that was not given is None, and its cases are left out."""

    data_dir: Path | None
    domainbed: Path | None
    fact: Path | None
    freqbias: Path | None
    heatmap: Path | None
    release: Path | None
    device: str
    full: bool
    steps: int
    scratch: Path

    def new_folder(self) -> Path:
        return self.scratch / uuid.uuid4().hex

    def fresh(self, *words: Any, cwd: Path | None = None) -> Side:
        """A command that writes into a new folder each time, so that no result is cached."""
        return lambda: lambda: python("-m", *words, "--output_dir", self.new_folder(), cwd=cwd)


@dataclass
class Case:
    """Attributes:
    target: the least wanted ratio, of the peer's time to ours.
    share: our amount of work, as a multiple of the peer's.
    commands: the work starts commands, so it needs no warm-up and only their memory counts.
    """

    name: str
    against: str
    target: float | None
    ours: Side
    peer: Side
    repeats: int = 5
    share: float = 1
    commands: bool = False


def python(*words: Any, cwd: Path | None = None) -> None:
    # DomainBed's sweep starts a bare `python`, which must be this one.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    argv, env = [sys.executable, *map(str, words)], os.environ | {"PATH": path}
    done = subprocess.run(argv, cwd=cwd, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    if done.returncode:
        raise RuntimeError(f"{argv} failed:\n{done.stderr.decode()[-2000:]}")


def command(*words: Any, cwd: Path | None = None) -> Side:
    return lambda: lambda: python("-m", *words, cwd=cwd)


def import_file(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"peer_{path.stem}", path)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _serve(side: Side, warm_up: bool, pipe: Connection) -> None:
    work = side()
    if warm_up:
        work()
    pipe.send(None)
    while pipe.recv():
        start = time.perf_counter()
        result = work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        pipe.send({"": time.perf_counter() - start} | (result if type(result) is Extra else {}))


class _Runner:
    def __init__(self, side: Side, commands: bool) -> None:
        self.pipe, other = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")
        self.process = fork.Process(target=_serve, args=(side, not commands, other))
        self.process.start()
        other.close()
        self.commands, self.peak = commands, 0
        self.pipe.recv()

    def _sample(self) -> None:
        """Proportional set sizes, so that pages which workers share count once."""
        parent, total = psutil.Process(self.process.pid), 0
        children = parent.children(recursive=True)
        for process in children if self.commands else [parent, *children]:
            with contextlib.suppress(psutil.Error):
                memory = process.memory_full_info()
                total += getattr(memory, "pss", memory.rss)
        self.peak = max(self.peak, total)

    def time(self) -> dict[str, float]:
        self.pipe.send(True)
        pause = 0.05
        while not self.pipe.poll(pause):
            start = time.process_time()
            self._sample()
            pause = max(0.05, 50 * (time.process_time() - start))  # At most 2% of a core.
        self._sample()
        return self.pipe.recv()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.pipe.send(False)
        self.process.join()


HEADER = (
    "| Work | Against | Ours (s) | Theirs (s) | Ratio (range) | Target | Memory (GB) |\n"
    "|---|---|--:|--:|--:|--:|--:|"
)


def measure(case: Case) -> Iterator[str]:
    """Rows of a Markdown table. The ratio is the median over alternating pairs."""
    with contextlib.ExitStack() as stack:
        runners = [
            stack.enter_context(contextlib.closing(_Runner(side, case.commands)))
            for side in (case.ours, case.peer)
        ]
        pairs = [[runner.time() for runner in runners] for _ in range(case.repeats)]
    memory = " / ".join(f"{runner.peak / 2**30:.2f}" for runner in runners)
    for key in pairs[0][0]:
        times = [(first[key], second.get(key, second[""])) for first, second in pairs]
        ours, theirs = map(statistics.median, zip(*times, strict=True))
        ratios = [case.share * peer_time / our_time for our_time, peer_time in times]
        ratio, goal = statistics.median(ratios), ""
        if case.target and not key:
            goal = f"{case.target:g} missed" if ratio < case.target else f"{case.target:g}"
        yield (
            f"| {case.name}{key} | {case.against} | {ours:.3g} | {theirs:.3g} | "
            f"{ratio:.3g} ({min(ratios):.3g}–{max(ratios):.3g}) | {goal} | {memory} |"
        )

"""Running a submission's tasks on this machine, and showing how far they are."""

import math
import sys
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from pathlib import Path

import msgspec
from tqdm import tqdm

from dgfreq.errors import Interrupted, UserError
from dgfreq.runs.folder import RunFolder
from dgfreq.signals import StopFlag
from dgfreq.tasks.pool import preload, run_pool
from dgfreq.tasks.slots import make_slots, visible_gpus
from dgfreq.tasks.work import Submission, Work

_LAYOUT = "{percentage:3.0f}%|{bar}| {n:.1f}/{total} [{elapsed}{desc}]"
# A log gets a line after this many silent seconds, or a tenth of the time so far if that is more.
_SILENCE = 10


def run_here(work: Work, submission: Submission) -> None:
    root, launcher, (tasks,) = Path(submission.root), submission.launcher, submission.jobs
    module = preload(work)
    gpus = visible_gpus(work.site.device, in_job=False)
    # Counting finished tasks too gives a run the same threads, and numbers, after a relaunch.
    slots = make_slots(work, launcher, gpus, len(work.payloads))
    if gpus:  # Each task sees only the GPU of its slot.
        work = msgspec.structs.replace(work, site=msgspec.structs.replace(work.site, device="cuda"))

    def describe(task: str) -> str:
        text = module.describe_task(work.payloads[task], root / task)
        if failure := RunFolder(root / task).read_failure():
            text += ": diverged" if failure.kind == "diverged" else ": failed"
        return text

    print(f"Running {len(tasks)} here, {min(len(slots), len(tasks))} at a time.", flush=True)
    stop = StopFlag()
    with stop.installed():
        events = run_pool(work, submission, tasks, slots, stop)
        _show_progress(events, root, tasks, len(slots), describe)
    if submission.was_moved():
        raise UserError(
            f"{root} was moved or deleted while its runs were training, so they were stopped. "
            "Launch again in its new place to resume them."
        )
    if stop:
        raise Interrupted


def _show_progress(
    events: Iterable[str | None],
    root: Path,
    tasks: list[str],
    slots: int,
    describe: Callable[[str], str],
) -> None:
    """A line for each task that ends, and at a terminal a bar. `run_pool` yields the `events`."""
    pending = dict.fromkeys(tasks)

    def amount_done() -> float:
        active = (RunFolder(root / task) for task, _ in zip(pending, range(slots), strict=False))
        reports = filter(None, (folder.read_progress() for folder in active))
        return len(tasks) - len(pending) + sum(report.step / report.steps for report in reports)

    tqdm.monitor_interval = 0  # No thread in a process that forks.
    started = spoke = expected_end = time.monotonic()
    with tqdm(total=len(tasks), disable=None, bar_format=_LAYOUT, smoothing=0) as bar:
        for task in events:
            now = time.monotonic()
            if task:
                del pending[task]
            if (done := amount_done()) > bar.n:
                bar.n = done
                expected_end = started + _total_seconds(now - started, done, len(tasks), slots)
            left = ""
            if expected_end > now + 1:
                left = f", about {timedelta(seconds=round(expected_end - now))} left"
            bar.set_description_str(left)
            if task:
                bar.write(f"{len(tasks) - len(pending)} of {len(tasks)} ended: {describe(task)}")
                sys.stdout.flush()
            elif bar.disable and now - spoke > max(_SILENCE, (now - started) / 10):
                elapsed, spoke = timedelta(seconds=round(now - started)), now
                print(f"At {done:.1f} of {len(tasks)} after {elapsed}{left}.", flush=True)


def _total_seconds(seconds: float, done: float, tasks: int, slots: int) -> float:
    """How long all tasks take at this pace. 0 until enough have run, since their kinds differ."""
    if done < min(tasks / 4, 4 * slots):
        return 0
    if done % 1:
        return seconds * tasks / done
    # Tasks that report no steps end in rounds, so the others of this round are nearly done.
    return seconds * math.ceil(tasks / slots) / math.ceil(done / slots)

"""Running a submission's tasks on this machine, and showing how far they are."""

import sys
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from pathlib import Path

import msgspec
from tqdm import tqdm

from dgfreq.errors import Interrupted, UserError
from dgfreq.runs.folder import Progress, RunFolder
from dgfreq.signals import StopFlag
from dgfreq.tasks.pool import Round, preload, run_pool
from dgfreq.tasks.slots import make_slots, visible_gpus
from dgfreq.tasks.time_left import Effort, time_left, time_left_text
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
        efforts = {task: Effort(work.groups.get(task)) for task in tasks}
        rounds = run_pool(work, submission, tasks, slots, stop)
        _show_progress(rounds, root, efforts, len(slots), describe)
    if submission.was_moved():
        raise UserError(
            f"{root} was moved or deleted while its runs were training, so they were stopped. "
            "Launch again in its new place to resume them."
        )
    if stop:
        raise Interrupted


def _updated(effort: Effort, seconds: float, folder: RunFolder) -> Effort:
    """A task's effort, now that this launch has worked on it for so many seconds."""
    report = folder.read_progress() or Progress(step=0, steps=1, seconds=0)
    share = 1 if folder.done.exists() else report.step / report.steps
    if share == effort.share and effort.shows_pace():  # Reports are rare, and this is an old one.
        return effort
    # The report also counts the time before the task resumed.
    return Effort(effort.group, max(seconds, report.seconds), share)


def _show_progress(
    rounds: Iterable[Round],
    root: Path,
    efforts: dict[str, Effort],
    slots: int,
    describe: Callable[[str], str],
) -> None:
    """A line for each task that ends, and at a terminal a bar."""
    tqdm.monitor_interval = 0  # No thread in a process that forks.
    started = spoke = time.monotonic()
    total, count = len(efforts), 0
    with tqdm(total=total, disable=None, bar_format=_LAYOUT, smoothing=0) as bar:
        for active, ended in rounds:
            for task, seconds in active.items():
                efforts[task] = _updated(efforts[task], seconds, RunFolder(root / task))
            for task in ended:
                if efforts[task].share < 1:  # It has failed, which says nothing about the others.
                    del efforts[task]
                count += 1
                bar.write(f"{count} of {total} ended: {describe(task)}")
                sys.stdout.flush()
            bar.n = count + sum(efforts[task].share for task in active if task not in ended)
            seconds, untimed = time_left(efforts, slots)
            left = f", {time_left_text(seconds, untimed)}" if seconds > 1 else ""
            bar.set_description_str(left)
            now = time.monotonic()
            if bar.disable and now - spoke > max(_SILENCE, (now - started) / 10):
                elapsed, spoke = timedelta(seconds=round(now - started)), now
                print(f"At {bar.n:.1f} of {total} after {elapsed}{left}.", flush=True)

"""The state of tasks. Completion comes from our own files, and liveness from locks and `squeue`."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dgfreq.files import is_locked
from dgfreq.runs.folder import Failure, RunFolder, State
from dgfreq.tasks import queue
from dgfreq.tasks.work import Submission, read_submissions

STATES = [state for state in State if state is not State.UNFINISHED]
# A launch takes these up. Divergence would only repeat itself.
LAUNCHABLE = (State.TODO, State.STOPPED, State.FAILED, State.DAMAGED)


@dataclass
class Survey:
    """The states of a folder's tasks at one moment.

    Attributes:
        finished_at: when each finished task left its `done`.
        failures: why each failed, damaged or diverged task is so.
        claims: each task's latest submission and job index.
        live: the submissions that still have a process or a job.
        jobs: their jobs in SLURM's queue, by submission and index.
        problem: why some states are unknown.
    """

    root: Path
    states: dict[str, State] = field(default_factory=dict)
    finished_at: dict[str, float] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)
    claims: dict[str, tuple[Submission, int]] = field(default_factory=dict)
    live: dict[str, Submission] = field(default_factory=dict)
    jobs: dict[tuple[str, int], queue.QueuedJob] = field(default_factory=dict)
    problem: str = ""

    def having(self, *states: State) -> list[str]:
        return [task for task, state in self.states.items() if state in states]

    def job_of(self, task: str) -> queue.QueuedJob | None:
        if task not in self.claims:
            return None
        submission, index = self.claims[task]
        return self.jobs.get((submission.name, index))

    def log_of(self, task: str) -> Path:
        """The task's log or, if it never started or its job is at fault, its job's."""
        log = RunFolder(self.root / task).log
        if task not in self.claims or not self.claims[task][0].is_slurm:
            return log
        submission, index = self.claims[task]
        job_failed = task in self.failures and self.failures[task].kind == "job"
        return log if log.exists() and not job_failed else submission.job_log(index)


def survey(root: Path, tasks: Iterable[str]) -> Survey:
    result, tasks = Survey(root), list(tasks)
    # Liveness is read first: a task that ends in between is then seen as done, not as stopped.
    submissions = [s for s in read_submissions(root) if s.root == str(root)]
    waiting, unknown = _liveness(result, submissions)
    started = set(os.listdir(root)) if root.is_dir() else set()
    prefix = f"{root}{os.sep}"
    for task in tasks:
        failure = None
        if task in started and (time := _finishing_time(prefix + task)) is not None:
            state, result.finished_at[task] = State.DONE, time
        elif task in started and RunFolder(root / task).is_live():
            state = State.RUNNING
        elif task in started and (failure := RunFolder(root / task).read_failure()):
            state = State.DIVERGED if failure.kind == "diverged" else State.FAILED
        elif task in waiting:
            state = State.QUEUED
        elif task in unknown:
            state = State.UNKNOWN
        elif task in result.claims and (failure := _job_failure(*result.claims[task])):
            state = State.FAILED
        else:
            state = State.STOPPED if task in started or task in result.claims else State.TODO
        result.states[task] = state
        if failure:
            result.failures[task] = failure
    return result


def _finishing_time(folder: str) -> float | None:
    try:
        return os.stat(f"{folder}{os.sep}done").st_mtime
    except OSError:
        return None


def _job_failure(submission: Submission, index: int) -> Failure | None:
    """What failed in a job before or around its tasks, with the last words of its log."""
    if not (submission.is_slurm and submission.job_failure(index).exists()):
        return None
    cause = submission.job_failure(index).read_text("utf-8", "replace").strip()
    if (log := submission.job_log(index)).is_file():
        lines = log.read_text("utf-8", "replace").splitlines()
        said = [line for line in lines if line.strip() and not line.startswith("srun: ")] or lines
        cause += f" Its log ends with: {said[-1].strip()}" if said else ""
    return Failure("job", cause)


def _liveness(result: Survey, submissions: list[Submission]) -> tuple[set[str], set[str]]:
    """The tasks that a live launch or job holds, and those of which SLURM would not say."""
    try:
        result.jobs = queue.jobs_of(s for s in submissions if s.is_slurm)
    except queue.SlurmError as error:
        result.problem = str(error)
    waiting: set[str] = set()
    unknown: set[str] = set()
    for submission in submissions:
        locked = not submission.is_slurm and is_locked(submission.folder)
        for index, job in enumerate(submission.jobs):
            result.claims.update(dict.fromkeys(job, (submission, index)))
            if locked or (submission.name, index) in result.jobs:
                waiting.update(job)
                result.live[submission.name] = submission
            elif result.problem and submission.is_slurm:
                unknown.update(job)
    return waiting, unknown

"""Submitting tasks as job arrays."""

import contextlib
import math
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from dgfreq.errors import UserError
from dgfreq.tasks import admission, queue, sbatch
from dgfreq.tasks.config import Launcher
from dgfreq.tasks.script import batch_text
from dgfreq.tasks.state import Survey
from dgfreq.tasks.work import Submission, Work, new_submission

DEFAULT_PARALLEL = 64


def check(root: Path, launcher: Launcher) -> list[str]:
    """Refuse what SLURM would refuse, never start, or fail on without a log. Returns notes."""
    if re.search(r"""[%\\\n'"]""", str(root)):
        raise UserError(
            f"SLURM cannot write logs under {root}, whose path holds %, \\, a quote or a line "
            "break. Choose another --output_dir."
        )
    notes = sbatch.check(launcher)
    if shutil.which("sbatch"):  # A dry run needs no cluster.
        admission.try_script(batch_script(root, ["trial"], launcher), launcher)
        with contextlib.suppress(queue.SlurmError):
            admission.check_time_limit(sbatch.with_clusters(launcher))
    return notes


def _jobs(tasks: Sequence[str], launcher: Launcher) -> list[list[str]]:
    size = launcher.runs_per_task or max(1, launcher.gpus) * launcher.runs_per_gpu
    return [list(tasks[start : start + size]) for start in range(0, len(tasks), size)]


def batch_script(root: Path, tasks: Sequence[str], launcher: Launcher) -> str:
    submission = new_submission(root, _jobs(tasks, launcher), sbatch.with_clusters(launcher))
    return batch_text(submission, launcher.max_parallel or DEFAULT_PARALLEL)


def _submit_array(work: Work, submission: Submission, parallel: int, after: Sequence[str]) -> None:
    # Saved first, so that the array is found by its name even if this process is killed.
    submission.save_with(work)
    script = submission.folder / "job.sh"
    script.write_text(batch_text(submission, parallel, after), "utf-8")
    try:
        answer = queue.call("sbatch", str(script), keep=sbatch.inherited(submission.launcher))
        if not (found := re.search(r"job (\d+)", answer)):
            raise queue.SlurmError(f"sbatch named no job: {answer!r}")
        submission.job_id = found[1]
    except queue.SlurmError as error:
        submission.job_id = _id_despite(error, submission)
    submission.save()


def _id_despite(error: queue.SlurmError, submission: Submission) -> str:
    """The array's id, if SLURM has taken it although `sbatch` failed."""
    with contextlib.suppress(queue.SlurmError):
        for job in queue.jobs_of([submission], ended_too=True).values():
            return job.array_id
    if queue.is_unanswered(error):
        raise queue.SlurmError(f"{error}. If it takes them later, `status` and `cancel` find them.")
    submission.remove()
    raise error


def submit(work: Work, tasks: Sequence[str], state: Survey, launcher: Launcher) -> None:
    """Submit as many arrays as the cluster's limits ask for, under one cap on parallel jobs."""
    launcher = sbatch.with_clusters(launcher)
    jobs, cap = _jobs(tasks, launcher), launcher.max_parallel or DEFAULT_PARALLEL
    clusters = sbatch.clusters(launcher)
    size, room = queue.limits(clusters)
    # The cap holds per array, so arrays run in lanes: each waits for the one before it.
    # Among several clusters none can wait for another, so each is a lane of its own.
    in_turn = queue.is_one_cluster(clusters)
    lanes = math.ceil((min(cap, len(jobs)) if in_turn else len(jobs)) / size)
    earlier = [
        job.array_id
        for (name, _), job in state.jobs.items()
        if sbatch.clusters(state.live[name].launcher) == clusters
    ]
    waits = [sorted(set(earlier)) if len(earlier) + len(jobs) > cap else []] * lanes
    sent = 0
    try:
        while jobs:
            if room < 1:
                raise queue.SlurmError("the cluster is at its MaxJobCount")
            submission = new_submission(state.root, jobs[: min(size, room)], launcher)
            count = len(submission.jobs)
            try:
                _submit_array(work, submission, max(1, cap // lanes), waits[0] if in_turn else ())
            except queue.SlurmError as error:
                if count == 1 or not re.search("MaxSubmit|submit limit", str(error)):
                    raise
                size = count // 2  # A limit refuses a whole array, but part of it may fit.
                continue
            if not sent:
                admission.check_wait(submission)
            waits = [*waits[1:], [submission.job_id]]
            jobs, room = jobs[count:], room - count
            sent += sum(map(len, submission.jobs))
            print(
                f"Submitted job {submission.job_id}: {sent} of {len(tasks)} runs so far.",
                flush=True,
            )
    except queue.SlurmError as error:
        raise UserError(
            f"SLURM took {sent} runs, and not the other {len(tasks) - sent}: {error}\n"
            "Launch again, once that is resolved, to add them."
        ) from None

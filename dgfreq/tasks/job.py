"""What one job does: work through its tasks, and requeue itself if it is evicted."""

import os
import shlex
import signal
import sys
from pathlib import Path

import msgspec

from dgfreq.errors import UserError
from dgfreq.files import read_json
from dgfreq.runs.folder import Failure, RunFolder
from dgfreq.signals import StopFlag
from dgfreq.tasks import queue
from dgfreq.tasks.pool import is_called_off, record_failure, run_pool
from dgfreq.tasks.slots import make_slots, visible_gpus
from dgfreq.tasks.work import Submission, Work

# The exit status of a job that leaves tasks undone, whose folders say why. It is EX_TEMPFAIL.
UNFINISHED = 75
# Until our handlers are in place, a warning or a cancellation must wait, not kill.
_START = (
    "import signal as s, sys; s.pthread_sigmask(s.SIG_BLOCK, {s.SIGUSR2, s.SIGTERM}); "
    "from dgfreq.tasks.job import job_main; sys.exit(job_main(sys.argv[1], int(sys.argv[2])))"
)


def command(submission: Submission) -> str:
    """The shell command of a submission's jobs, less the job's index."""
    return shlex.join([sys.executable, "-u", "-c", _START, str(submission.folder)])


def _job_id() -> str:
    # An array's last element has the array's own id, which would requeue all of them.
    if index := os.environ.get("SLURM_ARRAY_TASK_ID"):
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{index}"
    return os.environ["SLURM_JOB_ID"]


def job_main(folder: str, index: int) -> int:
    """Returns the job's exit status."""
    stop = StopFlag()
    stop.install()
    submission = read_json(Path(folder, "submission.json"), Submission)
    work = read_json(Path(folder, "work.json"), Work)
    if not (submission and work):
        raise UserError(f"{folder} was moved or deleted while this job waited.")
    root, launcher, tasks = Path(submission.root), submission.launcher, submission.jobs[index]
    folders = [RunFolder(root / task) for task in tasks]

    def remaining() -> list[str]:
        return [f.path.name for f in folders if not (f.done.exists() or f.failure.exists())]

    if submission.is_slurm and launcher.gpus and work.site.device == "auto":
        work.site = msgspec.structs.replace(work.site, device="cuda")
    slots = make_slots(work, launcher, visible_gpus(work.site.device, in_job=True), len(tasks))
    to_run = [] if stop or is_called_off(submission) else remaining()
    for _, ended in run_pool(work, submission, to_run, slots, stop):
        for task in ended:
            print(f"Ended: {root / task}", flush=True)
    if stop and submission.is_slurm and not is_called_off(submission) and remaining():
        _requeue_if_evicted(submission, remaining(), stop)
    return 0 if all(folder.done.exists() for folder in folders) else UNFINISHED


def _requeue_if_evicted(submission: Submission, tasks: list[str], stop: StopFlag) -> None:
    if not (signal.SIGUSR2 in stop.received or queue.was_evicted(_job_id())):
        return
    most = submission.launcher.max_requeues
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)) < most:
        print("Saved. Requeueing.", flush=True)
        queue.call("scontrol", "requeue", _job_id())
        return
    cause = f"Its job was requeued {most} times. Raise --timeout_min."
    for task in tasks:
        record_failure(Path(submission.root, task), Failure("crash", cause))

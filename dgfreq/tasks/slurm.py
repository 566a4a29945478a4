"""Submitting tasks as job arrays, with the scripts that submitit writes."""

import contextlib
import math
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

import submitit

from dgfreq.errors import UserError
from dgfreq.tasks import admission, job, queue, sbatch
from dgfreq.tasks.config import Launcher
from dgfreq.tasks.state import Survey
from dgfreq.tasks.work import Submission, Work, new_submission

DEFAULT_PARALLEL = 64
_INDEX = '"${SLURM_ARRAY_TASK_ID:-0}"'


def _setup_lines(submission: Submission) -> list[str]:
    """The user's lines, after a trap that leaves word of whatever fails. 128 and up are signals."""
    file = shlex.quote(str(submission.job_failure(0)).removesuffix("0")) + _INDEX
    lines = [
        "dgfreq_end() {",
        "    local status=$?",
        f"    if ((status > 0 && status < 128 && status != {job.UNFINISHED})); then",
        f'        echo "$dgfreq_step failed with status $status." >{file}',
        "    fi",
        "}",
        "trap dgfreq_end EXIT",
        f"rm -f {file}",
    ]
    for line in filter(str.strip, submission.launcher.setup):
        lines.append(f"dgfreq_step={shlex.quote(f'The setup line `{line}`')}")
        lines.append(f"eval {shlex.quote(line)} || exit")
    return [*lines, "dgfreq_step='Starting dgfreq in the job'"]


class _Executor(submitit.SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        return 2  # So that a dry run can show the script on a machine without SLURM.


def batch_text(submission: Submission, after: Sequence[str] = (), lanes: int = 1) -> str:
    """A job finds its tasks by its folder and index, so it runs even if sbatch's answer is lost.

    Args:
        after: the ids of jobs that must end first.
        lanes: how many arrays share the cap on parallel jobs.
    """
    launcher, options = submission.launcher, sbatch.options(submission.launcher)
    # After `export = "NONE"`, srun would otherwise drop what the setup lines have set.
    srun_args = ["--export=ALL"]
    if cpus := options.get("cpus-per-task"):  # Some versions of srun do not inherit it.
        srun_args.append(f"--cpus-per-task={cpus}")
    executor = _Executor(submission.folder)
    executor.parameters = {
        **dict.fromkeys(("time", "nodes", "wckey")),  # submitit has defaults for these.
        "job_name": submission.name,
        "signal_delay_s": min(120, launcher.timeout_min * 10),
        "srun_args": srun_args,
        "map_count": len(submission.jobs) if len(submission.jobs) > 1 else None,
        "array_parallelism": max(1, (launcher.max_parallel or DEFAULT_PARALLEL) // lanes),
        "dependency": "afterany:" + ":".join(after) if after else None,
        "stderr_to_stdout": True,
        "setup": _setup_lines(submission),
        "additional_parameters": options,
    }
    # No public method gives the script, hence the upper bound on submitit in pyproject.toml.
    return executor._make_submission_file_text(f"{job.command(submission)} {_INDEX}", "")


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
    return batch_text(new_submission(root, _jobs(tasks, launcher), sbatch.with_clusters(launcher)))


def _submit_array(work: Work, submission: Submission, after: Sequence[str], lanes: int) -> None:
    # Saved first, so that the array is found by its name even if this process is killed.
    submission.save_with(work)
    script = submission.folder / "job.sh"
    script.write_text(batch_text(submission, after, lanes), "utf-8")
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
        for queued in queue.jobs_of([submission], ended_too=True).values():
            return queued.array_id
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
        queued.array_id
        for (name, _), queued in state.jobs.items()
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
                _submit_array(work, submission, waits[0] if in_turn else (), lanes)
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

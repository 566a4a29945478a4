"""A submission's batch script, as submitit writes it."""

import shlex
from collections.abc import Sequence

import submitit

from dgfreq.tasks import job, sbatch
from dgfreq.tasks.work import Submission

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


def batch_text(submission: Submission, parallel: int, after: Sequence[str] = ()) -> str:
    """A job finds its tasks by its folder and index, so it runs even if sbatch's answer is lost.

    Args:
        parallel: the most jobs of the array that run at once.
        after: the ids of jobs that must end first.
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
        "array_parallelism": parallel,
        "dependency": "afterany:" + ":".join(after) if after else None,
        "stderr_to_stdout": True,
        "setup": _setup_lines(submission),
        "additional_parameters": options,
    }
    # No public method gives the script, hence the upper bound on submitit in pyproject.toml.
    return executor._make_submission_file_text(f"{job.command(submission)} {_INDEX}", "")

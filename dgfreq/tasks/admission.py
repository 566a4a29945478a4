"""Finding out at launch what the cluster will refuse, or take and never start."""

import re
import time

from dgfreq.errors import UserError
from dgfreq.tasks import queue, reasons, sbatch
from dgfreq.tasks.config import Launcher
from dgfreq.tasks.work import Submission

# Answers to a trial that say nothing against the request itself.
_PASSING = re.compile(
    "MaxSubmit|submit limit|temporarily|Required node not available|busy|configuration source"
)
# The reasons that a job has until the scheduler has looked at it, and how long we wait for that.
_PROVISIONAL, _PATIENCE = ("None", "PartitionConfig"), 3


def try_script(script: str, launcher: Launcher) -> None:
    """Raise what `sbatch` would answer to this script."""
    try:
        queue.call("sbatch", "--test-only", stdin=script, keep=sbatch.inherited(launcher))
    except queue.SlurmError as error:
        if not (_PASSING.search(str(error)) or queue.is_unanswered(error)):
            raise UserError(
                f"SLURM refuses these jobs. {error}. Check --partition, --account, --constraint, "
                "--gpus, --cpus and --mem_gb against `sinfo`, and the profile's [sbatch]."
            ) from None


def _minutes(limit: str) -> float:
    """A limit as scontrol shows it: [days-]hours:minutes:seconds, or UNLIMITED."""
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", limit):
        days, hours, minutes = (int(part or 0) for part in match.groups())
        return (days * 24 + hours) * 60 + minutes
    return float("inf")


def check_time_limit(launcher: Launcher) -> None:
    """Refuse more time than the partition allows. SLURM would keep such a job waiting for ever."""
    options, clusters = sbatch.effective_options(launcher), sbatch.clusters(launcher)
    # These can lift the limit or lower the request. `check_wait` covers them.
    lifted = {"qos", "reservation", "time-min"} & options.keys()
    if lifted or "time" not in options or not queue.is_one_cluster(clusters):
        return
    shown = queue.call("scontrol", "--all", "--oneliner", "show", "partition", clusters=clusters)
    named, limits = str(options.get("partition", "")), {}
    for line in filter(None, shown.splitlines()):
        about = dict(re.findall(r"(\w+)=(\S*)", line))
        name = about.get("PartitionName")
        if name in named.split(",") or (not named and about.get("Default") == "YES"):
            limits[name] = _minutes(about.get("MaxTime", ""))
    if limits and launcher.timeout_min > (longest := max(limits.values())):
        raise UserError(
            f"The partition {', '.join(map(str, limits))} has a time limit of {longest} minutes, "
            f"so jobs of {launcher.timeout_min} would never start. Give --timeout_min {longest}: "
            "a job that runs out of time requeues itself."
        )


def check_wait(submission: Submission) -> None:
    """Cancel a new submission, and raise, if SLURM's reason for its wait is a permanent one."""
    if "," in str(sbatch.effective_options(submission.launcher).get("partition")):
        return  # The reason is that of one of the partitions, and another may take the jobs.
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            job = queue.jobs_of([submission]).get((submission.name, 0))
        except queue.SlurmError:
            return  # `status` will give the reason.
        reason = job.waits_for if job else ""
        if reason not in _PROVISIONAL or time.monotonic() > deadline:
            break
        time.sleep(0.2)
    if remedy := reasons.never_starts(reason):
        queue.cancel(submission)
        submission.remove()
        raise UserError(f"SLURM would never start these jobs ({reason}). {remedy}")
    if advice := reasons.advice(reason):
        print(f"note: the jobs wait ({reason}). {advice}")

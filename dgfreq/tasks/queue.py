"""Asking SLURM about our jobs, and cancelling them."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from dgfreq.errors import UserError
from dgfreq.tasks import sbatch
from dgfreq.tasks.work import Submission

# By these variables an enclosing job or a shell profile would alter SLURM's commands.
_HIDDEN = re.compile("(SLURMD?|SRUN|SBATCH|SQUEUE|SCANCEL|SCONTROL|SUBMITIT)_")
# Without these, the commands may find no cluster.
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


class SlurmError(UserError):
    """A SLURM command failed."""


class QueuedJob(NamedTuple):
    """A job's id, such as "77_3", and SLURM's reason if it is pending."""

    id: str
    waits_for: str

    @property
    def array_id(self) -> str:
        return self.id.partition("_")[0]


def call(*command: str, clusters: str = "", keep: Iterable[str] = (), stdin: str = "") -> str:
    """The output of a SLURM command, which goes to `clusters` if any are named."""
    import subprocess

    name, *arguments = command
    if clusters:
        arguments.insert(0, f"--clusters={clusters}")
    kept = {*_KEPT, *keep}
    try:
        result = subprocess.run(
            [name, *arguments],
            input=stdin,
            env={k: v for k, v in os.environ.items() if k in kept or not _HIDDEN.match(k)},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=120,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"Cannot run {name}: {error}. Is this a SLURM login node?") from None
    if result.returncode:
        raise SlurmError(f"{name} failed: {' '.join(result.stderr.split())}")
    return result.stdout


def is_unanswered(error: Exception) -> bool:
    """Whether the controller's answer was lost, so that it may have done what it was asked."""
    return bool(re.search("timed out|Unable to contact|Zero Bytes|[Cc]onnection", str(error)))


def _squeue(layout: str, *filters: str, clusters: str) -> list[str]:
    flags = ("--all", "--noheader", "--array", f"--format={layout}")
    lines = call("squeue", *flags, *filters, clusters=clusters).splitlines()
    return [line for line in lines if line.strip() and not line.startswith("CLUSTER: ")]


def jobs_of(
    submissions: Iterable[Submission], ended_too: bool = False
) -> dict[tuple[str, int], QueuedJob]:
    """Each (job name, array index) that is pending, running or suspended, on its own cluster."""
    names = defaultdict(list)
    for submission in submissions:
        names[sbatch.clusters(submission.launcher)].append(submission.name)
    found = {}
    for clusters, wanted in names.items():
        filters = [f"--name={','.join(wanted)}", *(["--states=all"] if ended_too else [])]
        for line in _squeue("%j %K %i %T %r", *filters, clusters=clusters):
            name, index, job, state, *reason = line.split()
            waits_for = " ".join(reason) if state == "PENDING" else ""
            # An array of one is submitted as a plain job, whose index is "N/A".
            found[name, int(index) if index.isdecimal() else 0] = QueuedJob(job, waits_for)
    return found


def cancel(submission: Submission, jobs: Iterable[QueuedJob] = ()) -> None:
    """Cancel all of a submission's jobs, or only `jobs`."""
    clusters = sbatch.clusters(submission.launcher)
    if (ids := [job.id for job in jobs]) and not is_one_cluster(clusters):
        raise UserError("Ids repeat among clusters, so cancel the whole sweep, with no other flag.")
    # Given a name, scancel takes the whole array, whichever of its jobs are listed.
    call("scancel", *(ids or [f"--name={submission.name}"]), clusters=clusters)


def is_one_cluster(clusters: str) -> bool:
    """False if sbatch is left to choose among several."""
    return "," not in clusters and clusters != "all"


def limits(clusters: str) -> tuple[int, int]:
    """The largest array that the cluster takes, and how many more jobs it has room for."""
    if "," in clusters:  # scontrol asks one at a time.
        sizes, rooms = zip(*map(limits, clusters.split(",")), strict=True)
        return min(sizes), min(rooms)
    clusters = "" if clusters == "all" else clusters
    config = call("scontrol", "show", "config", clusters=clusters)

    def number(pattern: str, otherwise: int) -> int:
        return int(match[1]) if (match := re.search(pattern, config)) else otherwise

    size = number(r"MaxArraySize\s*=\s*(\d+)", 1001)
    size = max(1, min(size, number(r"max_array_tasks=(\d+)", size)))
    held = len(_squeue("%i", "--states=all", clusters=clusters))
    # Beyond MaxJobCount, sbatch does not refuse but waits.
    return size, number(r"MaxJobCount\s*=\s*(\d+)", 10000) - held - 1


def was_evicted(job: str) -> bool:
    """After SIGTERM: whether it was the time limit or pre-emption, rather than `scancel`."""
    return bool(re.search(r"Reason=TimeLimit|PreemptTime=\d", call("scontrol", "show", "job", job)))

"""What SLURM's reasons for a wait mean for the user. See its page on job reason codes."""

import re

# The request itself breaks a limit, so waiting does not help.
_FOR_EVER = {
    "PartitionTimeLimit|MaxWall": "Lower --timeout_min: a job that runs out of time requeues.",
    "MaxMemPerLimit|MaxMem.*Per(Job|Node)": "Lower --mem_gb.",
    "MaxCpuPer(Job|Node)": "Lower --cpus.",
    "MaxGRESPer(Job|Node)": "Lower --gpus.",
    "Max.*(MinutesPerJob|PerJob|PerNode)": "Ask for less per job.",
    "QOSMin": "This --qos has a minimum per job. Ask for more, or choose another.",
    "NotAllowed|use this partition": "Choose another --account, --qos or --partition.",
    "PartitionConfig|PartitionNodeLimit|PartitionInactive|BadConstraints": (
        "Choose another --partition, or lower --timeout_min, --mem_gb, --cpus or --gpus."
    ),
    "DependencyNeverSatisfied": "The job that it waits for is gone.",
}
# The job may yet start as it is.
_FOR_NOW = {
    # SLURM 23.11 says so for half a minute if it has no accounting database.
    "Invalid(Account|QOS)": "If that lasts for minutes, choose another --account or --qos.",
    "PartitionDown": "They start once the partition is up again.",
    "ReqNodeNotAvail|DOWN, DRAINED": "They start once the nodes are back.",
    "JobHeld|held": "They are held until `scontrol release`.",
}


def _lookup(table: dict[str, str], reason: str) -> str:
    return next((text for pattern, text in table.items() if re.search(pattern, reason)), "")


def never_starts(reason: str) -> str:
    """The remedy if a job that waits for this reason will never start, or else ""."""
    return _lookup(_FOR_EVER, reason)


def is_final(reason: str) -> bool:
    """Whether it is safe to give up on a job. "PartitionConfig" may yet turn into another."""
    return reason != "PartitionConfig" and bool(never_starts(reason))


def advice(reason: str) -> str:
    """What to know about a wait, or "" if the job only awaits its turn."""
    if remedy := never_starts(reason):
        return f"They will never start, so cancel them and launch again. {remedy}"
    return _lookup(_FOR_NOW, reason)

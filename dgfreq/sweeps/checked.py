"""What the check of a launch has found. It needs no torch, and a dry run can reuse it."""

import msgspec

from dgfreq.spec import RunSpec
from dgfreq.sweeps.config import Sweep


class CheckedRun(msgspec.Struct, array_like=True, gc=False):
    """What the check before a launch found out about one run.

    Attributes:
        spec: with the versions of its code as they are on disk.
        key: equal for two runs if they differ at most in code and precision.
        shape: equal for two runs if they can share compiled code.
    """

    spec: RunSpec
    key: str
    shape: str


class OldRun(msgspec.Struct):
    """A run of format version 1, and the experiment that its command is today."""

    folder: str
    today: CheckedRun
    started: bool
    unchanged: bool


class Checked(msgspec.Struct):
    """What the check before a launch found out about the whole sweep.

    Attributes:
        sweep: None if the launch continues the folder's runs.
        plan, data, notes: what to tell the user.
        fingerprints: for each dataset, that of each way in which it is loaded and split.
        native_precision: what `auto` means on this machine, or "auto" if the runs go elsewhere.
        files: the source of the user's code.
        memory, imports, shares: as in `Work`.
    """

    sweep: Sweep | None
    runs: list[CheckedRun]
    old_runs: list[OldRun]
    plan: str
    data: list[str]
    notes: list[str]
    fingerprints: dict[str, dict[str, str]]
    native_precision: str
    libraries: dict[str, str]
    files: dict[str, bytes]
    memory: int
    imports: list[str]
    shares: dict[str, float]

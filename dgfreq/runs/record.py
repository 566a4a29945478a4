"""A line of `results.jsonl`. The trainer and every reader share it. See docs/formats.md."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from dgfreq.errors import UserError

FORMAT_VERSION = 3
_VERSION = re.compile(rb'"format_version": ?(\d+)')
# The version of code whose source was not kept.
UNRECORDED = "unrecorded"

# Hyperparameters that came after format version 1, each with the value that changes nothing. At
# that value they are no part of an experiment, so adding one here renames no run and splits no row.
NEUTRAL: dict[str, Any] = {
    "lr_schedule": "steps",
    "warmup_steps": 0,
    "head_lr_factor": 1.0,
    "probe_steps": 0,
    "trainable": "all",
    "grad_clip": 0.0,
    "mixstyle_stages": [],
    "lora_rank": 2,
    "head_init": "random",
    "head_prompt": "a photo of a {}.",
    "shared_start": False,
    "probe_start": False,
    "sma": False,
    "sma_start": 100,
    "accumulate": 1,
    "select_by": "accuracy",
}

_WHERE_THEY_APPLY = """
    val_acc val_loss above_chance acc_metric
    band_acc band_range corruption_acc mce mce_partial swad_window parameters flops
""".split()


def check_version(version: int, path: Path | str) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this dgfreq reads up to {FORMAT_VERSION}. "
            "Upgrade dgfreq."
        )


def version_of(content: bytes, path: Path | str) -> int:
    """The format version of some JSON, which must be one that we read. DomainBed's has 0."""
    version = int(match[1]) if (match := _VERSION.search(content)) else 0
    check_version(version, path)
    return version


class Args(msgspec.Struct, gc=False):
    """The command's flags as the user gave them, under DomainBed's names."""

    dataset: str
    algorithm: str
    test_envs: tuple[int, ...]
    hparams_seed: int = 0
    trial_seed: int = 0
    seed: int = 0
    steps: int | None = None
    checkpoint_freq: int | None = None
    holdout_fraction: float = 0.2
    uda_holdout_fraction: float = 0
    hparams: str | None = None
    data_dir: str | None = None
    output_dir: str | None = None
    task: str = "domain_generalization"
    skip_model_save: bool = False
    save_model_every_checkpoint: bool = False
    # DomainBed has none of these three, and its forks may give the names other meanings.
    protocol: Any = None
    precision: Any = None
    gradient_probe: Any = None


class Record(msgspec.Struct, gc=False):
    """One evaluation, and the run that it belongs to. The defaults describe a run of DomainBed's.

    A line also has `env<i>_in_acc` and `env<i>_out_acc`, and whatever the method logs.

    Attributes:
        above_chance: balanced accuracy on the sources, scaled to be 0 at chance and 1 at best.
        selects_lowest: lower is better in the metric that selects.
        table_metric: what tables show unasked.
        acc_metric: what the keys that end in "acc" hold. Before format version 3, `class_balanced`
            made that balanced accuracy.
        run_id, row_id, searched, evaluate_every, code, derived_from: as in `ResolvedRun`.
        by_target, choice: as in `RunSpec`.
        step_mode: how the steps are taken, such as "compiled".
        fallback: why a faster way was given up for plain steps.
        start: a checksum of the weights that it started from.
        members, draws: for an average, the runs in it, and how many were considered.
        reads: a hash of each file and environment variable that the user's code read in the run.
        vouched: it was trained after an edit which, by `--same_code`, changes nothing.
        code_version: dgfreq's release, and a hash of its source.
        resumed_from: the other code under which earlier steps of the run were made.
        dataset_title: what tables call the data, such as the name of a user's folder.
        downscaled_images, downscaling: how many images were stored smaller, and in which way.
        val_envs: the validation domains, whether the command or the data named them.
        caveats: what a reader should know of the data, as one short sentence per kind of caveat.
    """

    args: Args
    hparams: dict[str, Any] = {}
    step: int = 0
    epoch: float | None = None
    step_time: float | None = None
    mem_gb: float | None = None
    seconds: float | None = None
    val_acc: float | None = None
    val_loss: float | None = None
    above_chance: float | None = None
    selects_lowest: bool = False
    table_metric: str = "accuracy"
    acc_metric: str = "accuracy"

    format_version: int = 0
    run_id: str = ""
    row_id: str = ""
    protocol: str = "domainbed"
    searched: tuple[str, ...] = ()
    by_target: tuple[str, ...] = ()
    choice: str = ""
    steps: int | None = None
    evaluate_every: int | None = None
    backbone: str = ""
    weights: str | None = None
    precision: str = "fp32"
    device: str = ""
    step_mode: str = "plain"
    fallback: str = ""
    start: str = ""
    derived_from: tuple[str, ...] = ()
    members: tuple[str, ...] = ()
    draws: int = 1
    code: dict[str, str] = {}
    reads: dict[str, str] = {}
    vouched: bool = False
    code_version: str = ""
    resumed_from: tuple[str, ...] = ()

    dataset_title: str = ""
    dataset_fingerprint: str = ""
    domains: tuple[str, ...] = ()
    val_envs: tuple[int, ...] = ()
    split: str = ""
    chance_acc: float | None = None
    downscaled_images: int = 0
    downscaling: str = "resized"
    single_source: bool = False
    partial_data: bool = False
    probe: bool = False
    caveats: dict[str, str] = {}

    # In the last record only, where they apply.
    band_acc: dict[str, float] = {}
    band_range: str = ""
    corruption_acc: dict[str, float] = {}
    mce: float | None = None
    mce_partial: bool = False
    parameters: int | None = None
    flops: int | None = None
    swad_window: list[int] = []

    @property
    def select_by(self) -> str:
        return self.hparams.get("select_by", self.acc_metric) if self.format_version else "accuracy"

    def line(self, scores: Mapping[str, Any], logged: Mapping[str, float]) -> dict[str, Any]:
        """What is written: these fields, an evaluation's scores, and what the method logged."""
        known = {name: value for name, value in scores.items() if name in self.__struct_fields__}
        fields = msgspec.to_builtins(msgspec.structs.replace(self, **known))
        left_out = set(_WHERE_THEY_APPLY) - known.keys()
        if not self.derived_from:
            left_out |= {"derived_from", "members", "draws"}
        line = {k: v for k, v in fields.items() if k not in left_out} | dict(scores)
        # A method's name for a value never hides one of ours.
        return line | {
            f"logged_{k}" if k in fields or k in line else k: v for k, v in logged.items()
        }

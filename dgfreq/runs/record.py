"""A line of `results.jsonl`. The trainer and every reader share it. See docs/formats.md."""

from collections.abc import Mapping
from typing import Any

import msgspec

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
    "sma": False,
    "sma_start": 100,
}

_WHERE_THEY_APPLY = """
    val_acc val_loss band_acc band_range corruption_acc mce mce_partial swad_window members draws
""".split()


def essential(hparams: Mapping[str, Any], weights: str | None) -> dict[str, Any]:
    """Resolved hyperparameters, in a form that is equal whenever the experiment is."""
    kept = {name: v for name, v in hparams.items() if name not in NEUTRAL or v != NEUTRAL[name]}
    kept.pop("recipe", None)  # It only supplies defaults, which are all there.
    if "backbone" in kept:
        kept["backbone"] = weights or kept["backbone"].partition(".")[0]
    return kept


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
        searched: the hyperparameters that are left to the random search. In draw 0, which takes
            the defaults, it is all that can be searched and have their default.
        by_target, choice: as in `RunSpec`.
        evaluate_every: the steps between evaluations. None means after each epoch.
        step_mode: how the steps are taken, such as "compiled".
        fallback: why a faster way was given up for plain steps.
        start: a checksum of the weights that it started from.
        members, draws: for an average, the runs in it, and how many were considered.
        code: a version for each piece of code that decides the result, such as the method.
        vouched: it was trained after an edit which, by `--same_code`, changes nothing.
        code_version: dgfreq's release, and a hash of its source.
        resumed_from: the other code under which earlier steps of the run were made.
        dataset_title: what tables call the data, such as the name of a user's folder.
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

    format_version: int = 0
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
    members: tuple[str, ...] = ()
    draws: int = 1
    code: dict[str, str] = {}
    vouched: bool = False
    code_version: str = ""
    resumed_from: tuple[str, ...] = ()

    dataset_title: str = ""
    dataset_fingerprint: str = ""
    domains: tuple[str, ...] = ()
    split: str = ""
    chance_acc: float | None = None
    downscaled_images: int = 0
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
    swad_window: list[int] = []

    def line(self, scores: Mapping[str, Any], logged: Mapping[str, float]) -> dict[str, Any]:
        """What is written: these fields, an evaluation's scores, and what the method logged."""
        own = {name: value for name, value in scores.items() if name in self.__struct_fields__}
        fields = msgspec.to_builtins(msgspec.structs.replace(self, **own))
        applies = {*own, "members", "draws"} if self.members else own
        line = {
            k: v for k, v in fields.items() if k in applies or k not in _WHERE_THEY_APPLY
        } | dict(scores)
        # A method's name for a value never hides one of ours.
        return line | {
            f"logged_{k}" if k in fields or k in line else k: v for k, v in logged.items()
        }

    def settings(self) -> dict[str, Any]:
        """What a run of dgfreq's resolved to, apart from seeds, data, code and precision."""
        # A run by epochs has a number of steps that depends on its target domain.
        steps = None if self.hparams.get("epochs") and not self.args.steps else self.steps
        lengths = {"steps": steps, "checkpoint_freq": self.evaluate_every}
        return essential(self.hparams, self.weights) | lengths

"""Reading what format version 1 stored. It did not record code, searches or frequencies."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from dgfreq.runs.record import Record

# The code of a plugin's run, whose source was not kept.
UNRECORDED = "unrecorded"

# The built-in algorithms of that release, and those of their own hyperparameters that it searched.
_SEARCHED = {
    "ERM": (),
    "AmplitudeMix": ("mix_eta",),
    "FACT": ("mix_eta", "fact_weight"),
    "PhaMa": ("mix_eta", "phama_beta"),
    "HARS": ("hars_prob",),
    "CDES": ("cdes_prob",),
    "APR": ("apr_prob",),
    "InputMixup": ("mixup_alpha",),
    "CutMix": ("cutmix_alpha", "cutmix_prob"),
    "Cutout": ("cutout_side",),
    "MixStyle": ("mixstyle_prob", "mixstyle_alpha"),
    "DSU": ("dsu_prob",),
    "PAdaIN": ("padain_prob",),
    "CORAL": ("mmd_gamma",),
}
_NEVER_SEARCHED = set(
    "backbone pretrained image_size data_augmentation augmentation normalization optimizer "
    "nesterov epochs lr_drops lr_gamma freeze_bn nonlinear_classifier class_balanced swad recipe "
    "swad_n_converge swad_n_tolerance swad_tolerance_ratio test_radii band_radii data_seed "
    "data_radius data_peak data_fit_steps".split()
)
_COMMON = ("lr", "weight_decay", "batch_size", "resnet_dropout")
# timm's families with BatchNorm1d layers, which `freeze_bn` then left live.
HALF_FROZEN = ("levit", "efficientvim")


def code_of(
    algorithm: str, dataset: str, hparams: Mapping[str, Any], fixed: Collection[str]
) -> dict[str, str]:
    """`Record.code`, for a run whose command set the hyperparameters named in `fixed`."""
    code = {algorithm: "revision 1" if algorithm in _SEARCHED else UNRECORDED}
    if (algorithm, dataset) == ("FACT", "OfficeHome") and "fact_weight" not in fixed:
        code[algorithm] = "revision 1, with PACS's weight"
    if hparams.get("swad"):
        code["swad"] = "revision 1"
    if hparams.get("freeze_bn") and hparams.get("backbone", "").startswith(HALF_FROZEN):
        code["freeze_bn"] = "revision 1"
    return code


def searched_of(
    algorithm: str, protocol: str, hparams: Mapping[str, Any], fixed: Collection[str]
) -> tuple[str, ...]:
    """`Record.searched`, likewise."""
    if protocol == "paper":
        common = ["lr", "weight_decay"]
    elif hparams.get("recipe") in ("photos", "imagenet"):
        common = list(_COMMON)
    else:
        common = ["lr", "batch_size", "resnet_dropout"]
    # A plugin may have searched any of its own.
    own = _SEARCHED.get(algorithm, hparams.keys() - _NEVER_SEARCHED - set(_COMMON))
    return tuple(sorted({*common, *own}.difference(fixed)))


def upgrade_record(record: Record, evaluated_steps: Sequence[float]) -> None:
    """Fill in what later versions record."""
    args = record.args
    fixed = json.loads(args.hparams or "{}")
    record.code = code_of(args.algorithm, args.dataset, record.hparams, fixed)
    record.searched = searched_of(args.algorithm, record.protocol, record.hparams, fixed)
    record.evaluate_every = args.checkpoint_freq
    if record.protocol != "paper" and len(evaluated_steps) > 1:
        record.evaluate_every = int(evaluated_steps[1])
    if record.evaluate_every and record.steps:
        record.evaluate_every = min(record.evaluate_every, max(1, record.steps - 1))


def upgrade_resume(contents: dict[str, Any], hparams: Mapping[str, Any]) -> None:
    """Bring the contents of a `resume.pt` up to date."""
    for group in contents["algorithm"].get("optimizer", {}).get("param_groups", ()):
        group["own_lr"] = hparams["lr"]  # The schedule then gave every group this rate.
    contents["averaging"] = {}
    if old := contents["swad"]:
        swad = {"segment": old["segment"] or [], "segment_steps": old["segment_steps"]}
        swad["recent"] = old["pending"]
        if old["window"]:
            # Its pending segments are not in the mean yet. Empty ones stand for those that are.
            gap = hparams["swad_n_tolerance"] - len(old["pending"])
            swad["recent"] = [([], old["threshold"], -1)] * gap + old["pending"]
            swad |= {name: old[name] for name in ("threshold", "mean", "window")}
            swad["optimum"] = old["window"][0]
        contents["averaging"] = swad

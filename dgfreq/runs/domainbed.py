"""What DomainBed's records leave unsaid: domain names, classes, the length and the network."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from dgfreq.runs.record import Args

# Unless `--steps` is given, DomainBed trains on every dataset for 5,001 steps.
LAST_STEP = 5000

# Domains and the number of classes.
_DATASETS = {
    "ColoredMNIST": ("+90% +80% -90%", 2),
    "RotatedMNIST": ("0 15 30 45 60 75", 10),
    "VLCS": ("C L S V", 5),
    "PACS": ("A C P S", 7),
    "OfficeHome": ("A C P R", 65),
    "TerraIncognita": ("L100 L38 L43 L46", 10),
    "DomainNet": ("clip info paint quick real sketch", 345),
}


def domain_names(dataset: str, count: int) -> tuple[str, ...]:
    names = _DATASETS.get(dataset, ("", 0))[0].split()
    return tuple(names if len(names) == count else (f"env{i}" for i in range(count)))


def chance(dataset: str) -> float | None:
    return 1 / _DATASETS[dataset][1] if dataset in _DATASETS else None


def usual_last_step(marked: Sequence[int], unmarked: Counter[int]) -> int:
    """Where a dataset's runs end by default, from the last steps of those with and without `done`.

    Forks change the length, and no record states it.
    """
    if len(set(marked)) == 1:
        return marked[0]
    if marked:  # Some were stopped early, and perhaps all.
        return max(*marked, LAST_STEP)
    furthest = max(unmarked, default=0)
    if furthest <= LAST_STEP:
        return LAST_STEP
    # One run that is ahead of all others may still be training.
    return furthest if unmarked[furthest] > 1 else furthest + 1


def ended(args: Args, steps: np.ndarray, usual_last_step: int) -> bool:
    """Whether a run with evaluations at `steps` reached its last step."""
    if args.steps:
        return steps[-1] >= args.steps - 1
    # Only the last step is evaluated out of turn.
    out_of_turn = len(steps) > 2 and steps[-1] - steps[-2] < steps[-2] - steps[-3]
    return out_of_turn or steps[-1] >= usual_last_step


def ended_nearly(args: Args, steps: np.ndarray) -> bool:
    """Whether no evaluation was due before its end. Early versions did not evaluate the end."""
    return bool(args.steps and len(steps) > 1 and 2 * steps[-1] - steps[-2] >= args.steps)


def backbone(dataset: str, hparams: dict[str, Any]) -> str:
    """The network that DomainBed's own code builds. A fork's may differ, so no table states it."""
    if hparams.get("backbone"):
        return hparams["backbone"]
    size = hparams.get("image_size", 28 if dataset.endswith(("MNIST", "28")) else 224)
    if size in (28, 32):
        return "mnist_cnn" if size == 28 else "wrn16_2"
    if hparams.get("vit"):
        return "dinov2"
    if hparams.get("resnet50_augmix"):
        return "resnet50.ram_in1k"
    return "resnet18" if hparams.get("resnet18") else "resnet50"

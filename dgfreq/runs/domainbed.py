"""The reader of DomainBed's records, and what they leave unsaid: domains, length and network."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from dgfreq.runs.record import Args, Record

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


# Forks may give dgfreq's own flags other meanings.
_FLAGS = set(Args.__struct_fields__) - {"protocol", "precision", "gradient_probe"}


class SwadFormat(Exception):
    """The file comes from SWAD's or MIRO's code, which does not record the averaged model."""


class _Line(msgspec.Struct, gc=False):
    """What we read of a record. A fork may log anything under our other names."""

    args: dict[str, Any]
    hparams: dict[str, Any] = {}
    step_time: Any = None
    mem_gb: Any = None


_decode = msgspec.json.Decoder(_Line).decode


def read_record(text: bytes) -> Record:
    """One line of a `results.jsonl`. The flags that a fork has added join the hyperparameters."""
    line = _decode(text)
    if "real_test_envs" in line.args:
        raise SwadFormat
    flags, added = {}, {}
    for name, value in line.args.items():
        if name not in _FLAGS:
            added[name] = value
        elif value is not None:
            flags[name] = value
    if isinstance(flags.get("hparams"), dict):
        flags["hparams"] = json.dumps(flags["hparams"])
    if isinstance(flags.get("test_envs"), int):
        flags["test_envs"] = [flags["test_envs"]]
    record = Record(msgspec.convert(flags, Args, strict=False), added | line.hparams)
    record.step_time = line.step_time if isinstance(line.step_time, int | float) else None
    record.mem_gb = line.mem_gb if isinstance(line.mem_gb, int | float) else None
    return record


def domain_names(dataset: str, count: int) -> tuple[str, ...]:
    names = _DATASETS.get(dataset, ("", 0))[0].split()
    return tuple(names if len(names) == count else (f"env{i}" for i in range(count)))


def domain_count(dataset: str) -> int:
    return len(_DATASETS.get(dataset, ("", 0))[0].split())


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

"""Tiny runs of a method, and the lines of its code that a finding is about."""

import dataclasses
import inspect
import re
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from dgfreq.algorithms import Algorithm
from dgfreq.datasets import Data
from dgfreq.errors import UserError
from dgfreq.hparams import resolve
from dgfreq.protocols.common import COMMON
from dgfreq.registry import ALGORITHMS
from dgfreq.spec import RunSpec, Site
from dgfreq.training.experiment import Experiment
from dgfreq.training.isolation import isolated, seeded
from dgfreq.training.settings import Settings

CLASSES = 10
_DOMAINS, _IMAGES = 4, 100
# A trial takes a few steps of a run of the usual length, so that its stages are as in earnest.
_RUN_LENGTH = 5001
_SMALL = {
    "backbone": "resnet20",
    "pretrained": False,
    "image_size": 16,
    "batch_size": 4,
    "data_augmentation": False,
    "head_init": "random",
}
_LIBRARIES = (
    Path(__file__).parents[1],
    Path(torch.__file__).parents[1],
    Path(re.__file__).parents[1],
)


def _patterns(size: int) -> Data:
    """Noisy images whose low and high frequencies both tell the class. A tint is a domain."""
    rng, labels = np.random.default_rng(0), np.arange(_IMAGES) % CLASSES
    quarters = rng.normal(0, 30, (CLASSES, 2, 2, 3))
    half = (np.arange(size) >= size / 2).astype(int)
    classes = quarters[:, half][:, :, half] + rng.normal(0, 22, (CLASSES, size, size, 3))
    domains = []
    for tint in rng.normal(128, 8, (_DOMAINS, 3)):
        images = tint + classes[labels] + rng.normal(0, 4, (_IMAGES, size, size, 3))
        domains.append((images.clip(0, 255).astype(np.uint8), labels))
    return Data.from_arrays(domains, list(map(str, range(CLASSES))))


class Unsound(Exception):
    """A check has found a fault. The message names its cause."""


class Trial:
    """A method with a small network, unless it or `hparams` names another.

    Attributes:
        declared: the hyperparameters that the method adds to the common ones.
        quick: look only for faults that have changed the model within three steps.
    """

    def __init__(self, name: str, hparams: Mapping[str, Any], quick: bool = False) -> None:
        self.name, self.method, self.quick = name, ALGORITHMS.get(name), quick
        if not issubclass(self.method, Algorithm):
            raise UserError(f"{name} must derive from dgfreq.algorithms.Algorithm.")
        declared = {k: v for k, v in self.method.HPARAMS.items() if v is not COMMON.get(k)}
        self.declared = {k: v for k, v in declared.items() if k not in COMMON}
        small = dict(_SMALL)
        if "backbone" in declared or "backbone" in hparams:
            default = self.method.HPARAMS["backbone"].default
            small |= {"backbone": default, "image_size": 32}
        values = resolve(self.method.HPARAMS, hparams)
        common = small | {k: v for k, v in hparams.items() if k in COMMON}
        protocol = self.method.PROTOCOLS[0]
        spec = RunSpec("MiniDigits", "ERM", (0,), protocol, common, steps=_RUN_LENGTH)
        settings = Settings.of(spec, Site())
        self.hparams = settings.hparams | {k: values[k] for k in declared if k not in common}
        self.settings = dataclasses.replace(settings, algorithm=self.method)
        self.data = _patterns(self.hparams["image_size"])

    def start(self, changes: Mapping[str, Any] = {}) -> Experiment:
        spec = msgspec.structs.replace(self.settings.spec, algorithm=self.name)
        run = self.settings.run.replace(spec=spec, hparams=self.hparams | dict(changes))
        settings = dataclasses.replace(self.settings, run=run)
        return Experiment(settings, self.data, torch.device("cpu"), "fp32")

    def lines_with(self, pattern: str) -> list[str]:
        """The places in the user's classes that match, each in brackets after a space."""
        places = []
        for cls in self.method.__mro__:
            try:
                file, (lines, first) = inspect.getfile(cls), inspect.getsourcelines(cls)
            except (OSError, TypeError):
                continue
            numbers = (n for n, line in enumerate(lines, first) if re.search(pattern, line))
            places += [_place(file, number) for number in numbers if _is_users(file)]
        return places or [""]

    def attribute(self, path: str) -> str:
        """The attribute as the user writes it, with the last line that sets or extends it."""
        first = re.split(r"[.[]", path)[0]
        writes = rf"\.{first}(\[.*\])? *[-+*/]?=[^=]|\.{first}\.(append|extend|\w+_)\("
        return f"`self.{path}`{self.lines_with(writes)[-1] or self.lines_with(first)[0]}"


def logits(model: Any, images: Tensor, earlier: Tensor | None = None) -> Tensor:
    """As evaluation computes them, perhaps after the model has seen `earlier` images."""
    forward = getattr(model, "predict", model)
    with isolated(model), torch.no_grad():
        if earlier is not None:
            forward(earlier)
        with seeded(0):
            getattr(model, "reseed", lambda seed: None)(0)
            return forward(images).detach()


def first_images(run: Experiment) -> Tensor:
    return torch.cat([images for images, _ in run.minibatches(0)])


def take(run: Experiment, steps: Iterable[int]) -> list[dict[str, float]]:
    return [{name: float(value) for name, value in run.step(step).items()} for step in steps]


def _is_users(file: str) -> bool:
    return not any(Path(file).is_relative_to(folder) for folder in _LIBRARIES)


def _place(file: str, line: int | None) -> str:
    return f" ({file}:{line})"


def origin(error: BaseException) -> str:
    """The last of the user's lines that led to `error`."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [_place(f.filename, f.lineno) for f in frames if _is_users(f.filename)]
    return places[-1] if places else ""

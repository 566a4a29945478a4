"""DomainBed's algorithms as ours: our data, backbone and resume around their `update`."""

import contextlib
import copy
import dataclasses
import functools
import re
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

from torch import Tensor, nn

from dgfreq.algorithms import Algorithm
from dgfreq.algorithms.base import Minibatches
from dgfreq.bridge import checkout, state
from dgfreq.datasets import Dataset
from dgfreq.errors import UserError
from dgfreq.hparams import Fixed, HParam, Space, seed_hash
from dgfreq.networks import Featurizer
from dgfreq.networks.network import Normalize, normalization_of
from dgfreq.protocols import PROTOCOLS as ALL_PROTOCOLS
from dgfreq.protocols.common import COMMON
from dgfreq.sources import file_version
from dgfreq.spec import RunSpec

_REFUSED = {
    "ERMPlusPlus": "takes its schedule from its own train_autolr.py",
    "TRM": "hard-codes CUDA",
    "RDM": "hard-codes CUDA",
    "Fishr": "needs an old backpack",
}
# IGA differentiates through the backbone's gradients, which bfloat16 rounds too coarsely.
_FLOAT32 = {"IGA"}
_BATCH_DEPENDENT = {"ARM", "MTL"}
# Our `backbone` takes the place of these.
_NETWORK_SWITCHES = ("resnet18", "resnet50_augmix", "vit", "dinov2", "vit_attn_tune", "vit_dropout")
# The method has its own optimisers, which we cannot swap, schedule or average over.
_LOCKED = """
    optimizer lr_drops lr_schedule warmup_steps head_lr_factor probe_steps grad_clip head_init swad
    accumulate
""".split()
# `file_version` of networks.py at b93c22a.
_KNOWN_NETWORKS = "6055f4c1"
_USE_THEIR_LOOP = (
    "dgfreq does not run the checkout's scripts/train.py. If that switches the method on or hands "
    "it a value, run it with `python -m dgfreq.bridge train`."
)


def _in_their_loop(pattern: str) -> set[str]:
    """The matches in the checkout's training script."""
    scripts = Path(str(checkout.locate())).glob("domainbed/scripts/train.py")
    texts = (script.read_text(errors="replace") for script in scripts)
    return {match for text in texts for match in re.findall(pattern, text)}


def size_class(dataset: Dataset) -> str:
    """A dataset name for which DomainBed draws the ranges that suit this dataset."""
    return dataset.name if dataset.family == "photos" else "RotatedMNIST"


def _drawn(
    algorithm: str, dataset: str, hparams_seed: int = 0, trial_seed: int = 0
) -> dict[str, Any]:
    pairs = checkout.module("hparams_registry")._hparams(
        algorithm, dataset, seed_hash(hparams_seed, trial_seed)
    )
    values = {name: pair[bool(hparams_seed)] for name, pair in pairs.items()}
    return {
        k: v.item() if hasattr(v, "item") else v
        for k, v in values.items()
        if k not in _NETWORK_SWITCHES
    }


@functools.cache
def _searched(algorithm: str, dataset: str) -> set[str]:
    """The names whose values differ between draws, which the registry does not say."""
    draws = [_drawn(algorithm, dataset, seed) for seed in range(20)]
    return {name for name in draws[0] if any(draw[name] != draws[0][name] for draw in draws)}


class _Number(Fixed):
    """DomainBed does not say which of its numbers must be whole."""

    def check(self, name: str, value: Any) -> Any:
        Fixed(default=0.0).check(name, value)
        return value


class _Drawn(HParam):
    """A value that DomainBed's registry has drawn already."""

    def check(self, name: str, value: Any) -> Any:
        return _declare(name, self.default).check(name, value)


def _declare(name: str, value: Any) -> Fixed:
    if name in COMMON:
        old = COMMON[name]
        return Fixed(default=type(old.default)(value), limits=old.limits, positive=old.positive)
    return (_Number if type(value) in (int, float) else Fixed)(default=value, doc="DomainBed's.")


class _Featurizer(Featurizer):
    """Takes normalised images, as DomainBed's do. URM replaces `activation`."""

    def __init__(self, input_shape: Any, hparams: Mapping[str, Any]) -> None:
        super().__init__(input_shape, {**hparams, "normalization": "none"})
        self.activation: nn.Module = nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        return self.activation(super().forward(images))


class Upstream(Algorithm):
    PROTOCOLS = tuple(name for name, protocol in ALL_PROTOCOLS.items() if not protocol.by_epochs)
    NAME: ClassVar[str]
    # The checkout's class, whose source is this method's code.
    UPSTREAM: ClassVar[Any]
    NOTES: ClassVar[list[str]]
    IF_IT_DOES_NOT_TRAIN = _USE_THEIR_LOOP

    @classmethod
    def upstream_space(cls, spec: RunSpec, dataset: Dataset) -> Space:
        """This run's draws from DomainBed's registry, where they differ from those of ERM."""
        drawn, plain = (
            _drawn(name, size_class(dataset), spec.hparams_seed, spec.trial_seed)
            for name in (cls.NAME, "ERM")
        )
        handed = _in_their_loop(r"""hparams\[['"](\w+)['"]\] *=[^=]""") - {*drawn, *COMMON}
        if asked := sorted(handed & spec.hparams.keys()):
            raise UserError(f"Unknown hyperparameter {asked[0]!r}. {_USE_THEIR_LOOP}")
        changed = {k: v for k, v in drawn.items() if k not in COMMON or v != plain[k]}
        locked = {
            name: dataclasses.replace(COMMON[name], allowed=(COMMON[name].default,))
            for name in _LOCKED
        }
        space: Space = {name: _declare(name, value) for name, value in changed.items()}
        for name in changed.keys() & _searched(cls.NAME, size_class(dataset)):
            space[name] = _Drawn(default=space[name].default)
        return space | locked

    @contextlib.contextmanager
    def _their_code(self, featurizer: Any) -> Iterator[None]:
        """A block in which DomainBed's networks are built by `featurizer`."""
        networks = checkout.module("networks")
        try:
            # URM checks that the featurizer's type is one of DomainBed's, hence ResNet.
            with mock.patch.multiple(networks, Featurizer=featurizer, ResNet=_Featurizer):
                yield
        except (KeyError, AttributeError) as error:
            line = traceback.extract_tb(error.__traceback__)[-1]
            raise UserError(
                f"{self.NAME} fails with {error!r} in {line.filename}, line {line.lineno}. "
                f"{_USE_THEIR_LOOP}"
            ) from None

    def build(self) -> None:
        self.normalize = Normalize(normalization_of(self.hparams), self.input_shape[0])
        with self._their_code(_Featurizer):
            self.method = self.UPSTREAM(
                self.input_shape, self.num_classes, self.num_domains, self.hparams
            )

    def _copy_of_featurizer(self, *_: Any) -> nn.Module:
        """A cheap copy for Fish, which builds a network in each step and overwrites its weights."""
        return copy.deepcopy(next(m for m in self.modules() if isinstance(m, _Featurizer)))

    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, Any]:
        # Without unlabelled images, which some forks' `update` does not take.
        with self._their_code(self._copy_of_featurizer):
            return self.method.update([(self.normalize(x), y) for x, y in minibatches])

    def predict(self, images: Tensor) -> Tensor:
        return self.method.predict(self.normalize(images))

    def training_state(self) -> dict[str, Any]:
        return state.capture(self.method)

    def load_training_state(self, saved: dict[str, Any]) -> None:
        state.restore(self.method, saved)

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        state.load_weights(self.method, {k.removeprefix("method."): v for k, v in weights.items()})


def _notes(name: str) -> list[str]:
    networks = checkout.module("networks")
    if file_version(networks.__file__) == _KNOWN_NETWORKS:
        return []
    return [
        f"{networks.__file__} is not that of DomainBed b93c22a, and its featurizers are not used: "
        f"{name} gets dgfreq's backbone. If the method lives there, run it with "
        "`python -m dgfreq.bridge train`."
    ]


def _notes_on_their_loop() -> list[str]:
    used = _in_their_loop(r"(?<![\w.])algorithm\.(\w+)") - {"update", "predict", *dir(nn.Module)}
    names = ", ".join(f"algorithm.{name}" for name in sorted(used))
    return [f"The checkout's training script uses {names}. {_USE_THEIR_LOOP}"] if used else []


def adapt(name: str) -> type[Upstream]:
    if name in _REFUSED:
        script = "train_autolr" if name == "ERMPlusPlus" else "train"
        raise UserError(
            f"DomainBed's {name} {_REFUSED[name]}, so dgfreq cannot run it rightly. Run it with "
            f"`python -m dgfreq.bridge {script}`; the leaderboard reads those runs too."
        )
    declared = {k: _declare(k, v) for k, v in _drawn(name, "PACS").items() if k not in COMMON}
    attributes = {
        "NAME": name,
        "UPSTREAM": getattr(checkout.module("algorithms"), name),
        "NOTES": _notes(name) + _notes_on_their_loop(),
        "HPARAMS": COMMON | declared,
        "BF16": name not in _FLOAT32,
        "EVAL_BATCH": 64 if name in _BATCH_DEPENDENT else None,
    }
    return type(name, (Upstream,), attributes)

"""Our algorithms as DomainBed's: they get its normalised images back as pixels."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from dgfreq.algorithms.base import Minibatches
from dgfreq.algorithms.optimization import Optimization
from dgfreq.errors import UserError
from dgfreq.networks import BUILT_IN_BACKBONES
from dgfreq.networks.network import Normalize
from dgfreq.protocols.inputs import NORMALIZATIONS
from dgfreq.runs.domainbed import backbone
from dgfreq.runs.record import NEUTRAL

# DomainBed's loop does not tell an algorithm how long an epoch is. PACS has 42 steps.
STEPS_PER_EPOCH = 50


def input_normalization(input_shape: Sequence[int], hparams: dict[str, Any]) -> str:
    """What the dataset did: DomainBed normalises its large images, and not its MNIST."""
    return hparams.get("input_normalization", "imagenet" if input_shape[1] > 32 else "none")


class AlgorithmInDomainBed(nn.Module):
    DGFREQ: ClassVar[Any]

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        num_domains: int,
        hparams: dict[str, Any],
    ) -> None:
        super().__init__()
        space, supplied = self.DGFREQ.HPARAMS, input_normalization(input_shape, hparams)
        for name in (
            "swad",
            "sma",
            "head_init",
            "lr_drops",
            "lr_schedule",
            "warmup_steps",
            "probe_steps",
            "epochs",
            "vit",
        ):
            if hparams.get(name) and hparams[name] != NEUTRAL.get(name):
                raise UserError(f"{name} does not work with our algorithms in DomainBed's loop.")
        # The network that DomainBed would build. These are set in place, to appear in its records.
        hparams["image_size"] = input_shape[1]
        hparams["backbone"] = backbone("", hparams)
        hparams.setdefault("pretrained", hparams["backbone"] not in BUILT_IN_BACKBONES)
        hparams.setdefault("normalization", "auto" if hparams["pretrained"] else supplied)
        plain = {k: v.item() if hasattr(v, "item") else v for k, v in hparams.items() if k in space}
        checked = {name: space[name].check(name, value) for name, value in plain.items()}
        self.hparams = hparams
        self.supplied = Normalize(NORMALIZATIONS[supplied], input_shape[0])
        self.method = self.DGFREQ(input_shape, num_classes, num_domains, checked)
        self.method.steps_per_epoch = hparams.get("steps_per_epoch", STEPS_PER_EPOCH)

    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, float]:
        pixels = [(self.supplied.invert(x), y) for x, y in minibatches]
        with self._optimization.at(self.method.steps):
            return self.method.update(pixels, unlabeled)

    @functools.cached_property
    def _optimization(self) -> Optimization:
        """Made at the first update, when the weights are on their device. It has no schedule."""
        return Optimization(self.method, sys.maxsize, {})

    def predict(self, x: Tensor) -> Tensor:
        return self.method.predict(self.supplied.invert(x))


def wrap(name: str, algorithm: Any) -> type:
    return type(name, (AlgorithmInDomainBed,), {"DGFREQ": algorithm, "__doc__": algorithm.__doc__})

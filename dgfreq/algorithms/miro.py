import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dgfreq.algorithms.base import Algorithm
from dgfreq.hparams import Choice, Fixed
from dgfreq.networks import Featurizer
from dgfreq.networks.backbone import outputs_of
from dgfreq.registry import ALGORITHMS

_FIRST_VARIANCE, _LEAST_VARIANCE = 0.1, 1e-5


def _features_and_layers(featurizer: Featurizer, images: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The features, and each layer's output with channels last and any class token kept."""
    backbone = featurizer.backbone
    with outputs_of(backbone.landmarks()) as outputs:
        features = featurizer(images)
    return features, [
        raw if getattr(raw, "ndim", 0) == 3 else backbone.as_map(raw).permute(0, 2, 3, 1)
        for raw in outputs
    ]


@ALGORITHMS.register
class MIRO(Algorithm):
    """Mutual information with the pretrained network (Cha et al., 2022).

    The features of the stem and of four depths should stay near the pretrained ones, as far as a
    variance that each channel learns allows.
    """

    HPARAMS = Algorithm.HPARAMS | {
        "miro_lambda": Choice(
            (1.0, 0.1, 0.01, 0.001),
            default=0.1,
            defaults={"PACS": 0.01, "VLCS": 0.01},
            doc="Weight of the penalty.",
        ),
        "miro_lr_factor": Fixed(default=10.0, doc="The variances' rate, relative to `lr`."),
    }

    def build(self) -> None:
        super().build()
        self.reference = self.freeze(copy.deepcopy(self.network.featurizer))
        layers = _features_and_layers(self.reference, torch.zeros(1, *self.input_shape))[1]
        start = math.log(math.expm1(_FIRST_VARIANCE - _LEAST_VARIANCE))  # The inverse of softplus.
        self.spreads = nn.ParameterList(torch.full(layer.shape[-1:], start) for layer in layers)

    def parameter_groups(self) -> list[dict[str, Any]]:
        rate = self.hparams["lr"] * self.hparams["miro_lr_factor"]
        return [{"params": self.spreads.parameters(), "lr": rate}]

    def losses(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        targets = _features_and_layers(self.reference, images)[1]
        features, layers = _features_and_layers(self.network.featurizer, images)
        class_loss = F.cross_entropy(self.network.classifier(features), labels)
        penalty = torch.zeros_like(class_loss)
        for layer, target, spread in zip(layers, targets, self.spreads, strict=True):
            variance = F.softplus(spread) + _LEAST_VARIANCE
            error = (layer - target).to(variance.dtype).square().mean(tuple(range(layer.ndim - 1)))
            penalty = penalty + (error / variance + variance.log()).mean() / 2
        loss = class_loss + self.hparams["miro_lambda"] * penalty
        return {"loss": loss, "class_loss": class_loss, "penalty": penalty}

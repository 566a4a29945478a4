import copy
import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dgfreq.algorithms.amplitude_mix import AmplitudeMix
from dgfreq.algorithms.base import Minibatches
from dgfreq.algorithms.teacher import ramp
from dgfreq.hparams import Fixed, LogUniform
from dgfreq.protocols.common import COMMON, UNIT
from dgfreq.registry import ALGORITHMS


def factorization_loss(first: Tensor, second: Tensor) -> Tensor:
    """How far the cross-correlation of two views' (B, D) features is from the identity."""
    first, second = ((x - x.mean(0)) / (x.std(0) + 1e-6) for x in (first, second))
    correlation = first.T @ second / len(first)
    diagonal, width = correlation.diagonal(), len(correlation)
    others = (correlation.square().sum() - diagonal.square().sum()) / (width * (width - 1))
    return (diagonal - 1).square().mean() + 0.005 * others


class Masker(nn.Module):
    """From (B, D) features to soft masks: the maximum of a chain of `draws` Gumbel softmaxes."""

    def __init__(self, width: int, draws: int) -> None:
        super().__init__()
        self.draws, self.scores = draws, nn.Sequential()
        for inputs in (width, 4 * width):
            hidden = nn.Linear(inputs, 4 * width), nn.BatchNorm1d(4 * width), nn.ReLU()
            self.scores.extend([nn.Dropout(0.5), *hidden])
        self.scores.extend([nn.Linear(4 * width, width), nn.BatchNorm1d(width, affine=False)])

    def forward(self, features: Tensor) -> Tensor:
        draw, mask = self.scores(features), torch.zeros_like(features)
        for _ in range(self.draws):
            draw = F.gumbel_softmax(draw, tau=0.5)
            mask = torch.maximum(mask, draw)
        return mask


@ALGORITHMS.register
class CIRL(AmplitudeMix):
    """Causality-inspired representation learning (Lv et al., 2022).

    The features of an image and of its amplitude mix must agree and be uncorrelated. A masker seeks
    the features that classify worst, and a second head makes those learn too. The authors' code
    keeps the checkpoint that is best on the target. Ours is selected as every method's is.
    """

    REVISION = 2
    TRAINING_ONLY = ("masker", "second_head")
    HPARAMS = AmplitudeMix.HPARAMS | {
        "head_lr_factor": dataclasses.replace(COMMON["head_lr_factor"], default=10.0),
        "cirl_weight": LogUniform(0, 1, default=5.0, doc="Weight of the factorization loss."),
        "cirl_mask_share": Fixed(
            default=0.6, limits=UNIT, doc="The masker's draws, as a share of the features."
        ),
        "ramp_epochs": Fixed(default=5, doc="Epochs over which the added loss ramps up."),
    }

    def build(self) -> None:
        super().build()
        width = self.network.featurizer.n_outputs
        # An even number, which gives the authors' 308 for ResNet-18 and 1,228 for ResNet-50.
        self.masker = Masker(width, 2 * max(1, round(self.hparams["cirl_mask_share"] * width / 2)))
        self.second_head = copy.deepcopy(self.network.classifier)
        if self.hparams["head_init"] == "random":
            for layer in (m for m in self.second_head.modules() if isinstance(m, nn.Linear)):
                layer.reset_parameters()

    def parameter_groups(self) -> list[dict[str, Any]]:
        rate = self.hparams["lr"] * self.hparams["head_lr_factor"]
        parts = self.masker, self.second_head
        return [{"params": part.parameters(), "lr": rate} for part in parts]

    def _epoch(self) -> int:
        """The epoch, counted faster if the ramp would otherwise take over half of the run."""
        longest = self.steps_per_run / 2 / (self.hparams["ramp_epochs"] + 1)
        return int(self.steps // min(self.steps_per_epoch, longest))

    def _head_losses(self, features: Tensor, labels: Tensor, mask: Tensor | None) -> list[Tensor]:
        """The head's loss on the masked features, and the second head's loss on the others."""
        parts = (features, features) if mask is None else (features * mask, features * (1 - mask))
        heads = self.network.classifier, self.second_head
        return [F.cross_entropy(head(x), labels) for head, x in zip(heads, parts, strict=True)]

    def _model_losses(self, views: Tensor, labels: Tensor) -> dict[str, Tensor]:
        features, length = self.network.featurizer(views), self.hparams["ramp_epochs"]
        epoch, mask = self._epoch(), None
        if epoch > length or not length:  # Until then the masker only learns.
            with torch.no_grad():
                mask = self.masker(features)
        first, second = self._head_losses(features, labels, mask)
        factorization = factorization_loss(*features.chunk(2))
        weight = self.hparams["cirl_weight"] * ramp(epoch, length)
        return {
            "loss": (first + second) / 2 + weight * factorization,
            "class_loss": first,
            "factorization_loss": factorization,
        }

    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, Any]:
        views, labels = self.both_views(*map(torch.cat, zip(*minibatches, strict=True)))
        losses = self._model_losses(views, labels)
        losses["loss"].backward()
        self.optimizer.step()  # It passes over the masker, which has no gradient yet.
        self.optimizer.zero_grad()

        with torch.no_grad():
            features = self.network.featurizer(views)
        first, second = self._head_losses(features, labels, self.masker(features))
        ((first - second) / 2).backward(inputs=list(self.masker.parameters()))
        self.finish_update()
        return self.to_log(losses)

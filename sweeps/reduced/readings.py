"""Other ways to read PhaMa's paper, each as a method. docs/results.md compares them with ours."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dgfreq.algorithms import PhaMa
from dgfreq.fourier import mix_amplitude
from dgfreq.registry import ALGORITHMS


@ALGORITHMS.register
class MutualPairs(PhaMa):
    """As in FACT's code: two images lend to each other at one share, and mixes have 8 bits."""

    def both_views(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        first, second = self.permutation(len(images)).chunk(2)
        images, labels = images[torch.cat([first, second])], labels[torch.cat([first, second])]
        share = torch.rand(len(first), generator=self.rng, device=images.device).repeat(2)
        mixed = mix_amplitude(images, images.roll(len(first), 0), self.hparams["mix_eta"] * share)
        return torch.cat([images, (mixed.clamp(0, 1) * 255).floor() / 255]), labels.repeat(2)


@ALGORITHMS.register
class NegatedPhase(PhaMa):
    """The paper prints exp(-i phase), which turns the mixed image by 180 degrees."""

    def both_views(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        views, labels = super().both_views(images, labels)
        originals, mixed = views.chunk(2)
        return torch.cat([originals, mixed.flip(2, 3).roll((1, 1), (2, 3))]), labels


@ALGORITHMS.register
class SumOfPositions(PhaMa):
    """The paper prints a sum over positions, where we take the mean."""

    def _match(self, queries: Tensor, keys: Tensor) -> Tensor:
        return queries.shape[1] * super()._match(queries, keys)


@ALGORITHMS.register
class PositiveTwice(PhaMa):
    """The paper's denominator, read to the letter, counts the matching position twice."""

    def _match(self, queries: Tensor, keys: Tensor) -> Tensor:
        scores = queries @ keys.mT / self.hparams["phama_temperature"]
        matching = scores.diagonal(dim1=1, dim2=2)
        return (torch.logaddexp(scores.logsumexp(2), matching) - matching).mean()


@ALGORITHMS.register
class CoarsePositions(PhaMa):
    """The shallower map is shrunk to the deeper one's size, where we enlarge the deeper."""

    def _embed(self, featurizer: Any, head: Any, views: Tensor) -> tuple[Tensor, Tensor]:
        features, maps = featurizer.with_stages(views)
        shallow, deep = (maps[stage] for stage in self.stages)
        with featurizer.autocast(views):
            return features, head(F.adaptive_avg_pool2d(shallow, deep.shape[2:]), deep)

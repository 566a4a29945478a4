import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from dgfreq.algorithms.base import Algorithm, Minibatches
from dgfreq.hparams import LogUniform
from dgfreq.registry import ALGORITHMS


def _moments(features: Tensor) -> tuple[Tensor, Tensor]:
    mean = features.mean(0)
    centred = features - mean
    return mean, centred.T @ centred / (len(features) - 1)


@ALGORITHMS.register
class CORAL(Algorithm):
    """Match the domains' feature means and covariances (Sun and Saenko, 2016), as DomainBed does.

    The logged `loss` includes the penalty; DomainBed's is our `class_loss`. A domain with a single
    image in a pooled batch has no covariance, and is left out of the penalty.
    """

    HPARAMS = Algorithm.HPARAMS | {
        "mmd_gamma": LogUniform(-1, 1, default=1.0, doc="Weight of the penalty."),
    }

    def domain_losses(self, minibatches: Minibatches) -> dict[str, Tensor]:
        minibatches = [(images, labels) for images, labels in minibatches if len(labels)]
        # A pass per domain, so that each has its own batch-norm statistics.
        features = [self.network.featurizer(images) for images, _ in minibatches]
        class_loss = torch.stack(
            [
                F.cross_entropy(self.network.classifier(part), labels)
                for part, (_, labels) in zip(features, minibatches, strict=True)
            ]
        ).mean()
        moments = [_moments(part) for part in features if len(part) > 1]
        gaps = [
            F.mse_loss(a[0], b[0]) + F.mse_loss(a[1], b[1])
            for a, b in itertools.combinations(moments, 2)
        ]
        penalty = torch.stack(gaps).mean() if gaps else torch.zeros_like(class_loss)
        loss = class_loss + self.hparams["mmd_gamma"] * penalty
        return {"loss": loss, "class_loss": class_loss, "penalty": penalty}

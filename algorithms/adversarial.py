"""The adversarial example of docs/adding-a-method.md. Name it with --plugin."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from dgfreq.algorithms import Algorithm
from dgfreq.algorithms.base import Minibatches
from dgfreq.hparams import LogUniform
from dgfreq.registry import ALGORITHMS


@ALGORITHMS.register
class Adversarial(Algorithm):
    """Features from which a discriminator cannot tell the domain (after Ganin et al., 2016)."""

    TRAINING_ONLY = ("discriminator",)
    HPARAMS = Algorithm.HPARAMS | {
        "adversary_weight": LogUniform(-2, 0, default=0.1, doc="Its weight after the ramp."),
        "adversary_lr": LogUniform(-4, -2, default=1e-3, doc="The discriminator's rate."),
    }

    def build(self) -> None:
        super().build()
        width = self.network.featurizer.n_outputs
        self.discriminator = nn.Sequential(
            nn.Linear(width, 256), nn.ReLU(), nn.Linear(256, self.num_domains)
        )
        # Its parameters now have an optimiser, so `self.optimizer` leaves them out.
        self.discriminator_optimizer = torch.optim.Adam(
            self.discriminator.parameters(), lr=self.hparams["adversary_lr"]
        )

    def ramp(self) -> float:
        return 2 / (1 + math.exp(-10 * self.steps / self.steps_per_run)) - 1

    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, Any]:
        images, labels = map(torch.cat, zip(*minibatches, strict=True))
        domains = torch.cat([torch.full_like(y, i) for i, (_, y) in enumerate(minibatches)])
        features = self.network.featurizer(images)

        self.discriminator_optimizer.zero_grad()
        F.cross_entropy(self.discriminator(features.detach()), domains).backward()
        self.discriminator_optimizer.step()

        class_loss = F.cross_entropy(self.network.classifier(features), labels)
        domain_loss = F.cross_entropy(self.discriminator(features), domains)
        self.optimizer.zero_grad()
        (class_loss - self.hparams["adversary_weight"] * self.ramp() * domain_loss).backward()
        self.optimizer.step()
        return {"loss": class_loss, "domain_loss": domain_loss, "ramp": self.ramp()}

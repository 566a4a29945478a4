import torch
import torch.nn.functional as F
from torch import Tensor

from dgfreq.algorithms.erm import ERM
from dgfreq.hparams import LogUniform
from dgfreq.registry import ALGORITHMS


def mixed_loss(logits: Tensor, labels: Tensor, other: Tensor, share: Tensor | float) -> Tensor:
    """Cross-entropy against two sets of labels; `share` is the weight of the first."""
    return share * F.cross_entropy(logits, labels) + (1 - share) * F.cross_entropy(logits, other)


@ALGORITHMS.register
class InputMixup(ERM):
    """Mixup (Zhang et al., 2018) over the whole batch. DomainBed's `Mixup` mixes across domains."""

    HPARAMS = ERM.HPARAMS | {
        "mixup_alpha": LogUniform(
            -1, 1, default=1.0, positive=True, doc="The share is Beta(alpha, alpha)."
        ),
    }

    def losses(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        share = self.host_rng.beta(self.hparams["mixup_alpha"], self.hparams["mixup_alpha"])
        order = self.permutation(len(images))
        logits = self.predict(torch.lerp(images.index_select(0, order), images, share))
        return {"loss": mixed_loss(logits, labels, labels[order], share)}

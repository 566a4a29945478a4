"""Your own algorithm, in one file. Copy it, and name it with --plugin."""

import torch
from torch import Tensor

from dgfreq.algorithms import ERM
from dgfreq.fourier import low_pass
from dgfreq.hparams import Uniform
from dgfreq.registry import ALGORITHMS


@ALGORITHMS.register
class RandomBlur(ERM):
    """ERM on images that keep a random share of their high frequencies."""

    HPARAMS = ERM.HPARAMS | {
        "blur_cutoff": Uniform(0.1, 0.4, default=0.25, doc="The radius as a share of the side."),
    }

    def losses(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        low = low_pass(images, self.hparams["blur_cutoff"] * images.shape[2])
        kept = torch.rand(len(images), 1, 1, 1, generator=self.rng, device=images.device)
        return super().losses(torch.lerp(low, images, kept).clamp(0, 1), labels)

import torch
from torch import Tensor

from dgfreq.algorithms.erm import ERM
from dgfreq.fourier import scale_amplitude
from dgfreq.hparams import Fixed, Uniform
from dgfreq.registry import ALGORITHMS


def _cycles(count: int, like: Tensor) -> Tensor:
    """Each cell's frequency as the authors' code has it, which is up to one cycle off."""
    centred = torch.arange(count, device=like.device, dtype=like.dtype) - (count - 1) / 2
    return centred.trunc().roll(count // 2)


@ALGORITHMS.register
class PASTA(ERM):
    """Proportional amplitude spectrum augmentation (Chattopadhyay et al., 2023).

    Each amplitude is scaled by a normal draw around 1, which spreads more at higher frequencies.
    It acts after the protocol's augmentation, because an algorithm receives augmented batches.
    The defaults are those that the authors use for recognition.
    """

    REPLAYABLE = True
    HPARAMS = ERM.HPARAMS | {
        "pasta_alpha": Uniform(1, 10, default=10.0, doc="How the spread grows with frequency."),
        "pasta_beta": Uniform(0, 0.5, default=0.5, doc="The spread at the lowest frequency."),
        "pasta_k": Fixed(default=1.0, doc="The exponent of that growth."),
    }

    def perturbed(self, images: Tensor, normal: Tensor) -> Tensor:
        """`normal` holds a standard normal draw for each value of `images`."""
        down, across = (_cycles(count, images) for count in images.shape[2:])
        radius = torch.hypot(down[:, None], across)
        growth = (self.hparams["pasta_alpha"] * radius / radius.max()) ** self.hparams["pasta_k"]
        gains = 1 + (growth + self.hparams["pasta_beta"]) * normal
        return scale_amplitude(images, gains).clamp_(0, 1)

    def losses(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        normal = torch.randn(images.shape, generator=self.rng, device=images.device)
        return super().losses(self.perturbed(images, normal), labels)

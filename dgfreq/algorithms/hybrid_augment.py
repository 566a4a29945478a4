import torch
import torch.nn.functional as F
from torch import Tensor

from dgfreq.algorithms.erm import ERM
from dgfreq.fourier import mix_amplitude
from dgfreq.hparams import Fixed, Uniform
from dgfreq.protocols.common import UNIT
from dgfreq.registry import ALGORITHMS


def _blurred(images: Tensor, sigma: float) -> Tensor:
    """Blur with a 3 x 3 Gaussian. Using torchvision's function would slow every run's start."""
    offsets = torch.arange(-1, 2, device=images.device, dtype=images.dtype)
    weights = (-0.5 * (offsets / sigma) ** 2).softmax(0)
    kernel = (weights[:, None] * weights).expand(images.shape[1], 1, 3, 3)
    return F.conv2d(F.pad(images, (1, 1, 1, 1), "reflect"), kernel, groups=images.shape[1])


@ALGORITHMS.register
class HybridAugment(ERM):
    """The paired HybridAugment++ (Yucel et al., 2023). The label follows the low band's phase.

    An image keeps its blurred part, perhaps with a second image's amplitude, and takes the rest
    from a third. The authors' single-image variant is not included.
    """

    HPARAMS = ERM.HPARAMS | {
        "hybrid_prob": Uniform(0.2, 1, default=0.6, limits=UNIT, doc="Chance per batch of mixing."),
        "hybrid_apr_prob": Fixed(
            default=0.6,
            defaults={"photos": 0.5},
            limits=UNIT,
            doc="Chance that the amplitude is then swapped too. 0 gives plain HybridAugment.",
        ),
        "hybrid_sigma": Fixed(
            default=0.5, defaults={"photos": 1.0}, positive=True, doc="Of the 3 x 3 Gaussian blur."
        ),
    }

    def mixed(self, images: Tensor) -> Tensor:
        if self.host_rng.random() >= self.hparams["hybrid_prob"]:
            return images
        low = _blurred(images, self.hparams["hybrid_sigma"])
        high = (images - low).index_select(0, self.permutation(len(images)))
        if self.host_rng.random() < self.hparams["hybrid_apr_prob"]:
            donors = low.index_select(0, self.permutation(len(images)))
            low = mix_amplitude(low, donors, 1.0, across_channels=True)
        return low + high

    def losses(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        both = torch.cat([images, self.mixed(images)])
        # The two cross-entropies are added.
        return {"loss": 2 * super().losses(both, labels.repeat(2))["loss"]}

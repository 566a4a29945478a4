import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dgfreq.algorithms.erm import ERM
from dgfreq.fourier import plane_waves
from dgfreq.hparams import Uniform
from dgfreq.networks.network import BatchNorm
from dgfreq.registry import ALGORITHMS

_ANGLES = 448


def with_waves(images: Tensor, cycles: Tensor, angles: Tensor, strengths: Tensor) -> Tensor:
    """Add a plane wave to each channel of each image. The other three arguments are (B, C)."""
    size = images.shape[-1]
    norms = (strengths * size / 32)[:, :, None, None]
    return (images + norms * plane_waves(size, cycles, angles)).clamp_(0, 1)


@ALGORITHMS.register
class AFA(ERM):
    """Auxiliary Fourier-basis augmentation (Vaish et al., 2024).

    A second view of each image has a random plane wave in each channel. It goes through batch-norm
    layers of its own, which testing never uses. A backbone without batch norm shares everything.
    """

    TRAINING_ONLY = ("auxiliary",)
    HPARAMS = ERM.HPARAMS | {
        "afa_strength": Uniform(
            2, 20, default=10.0, doc="The waves' mean L2 norm at 32 px. It grows with the side."
        ),
    }

    def build(self) -> None:
        super().build()
        self._norms = {k: m for k, m in self.network.named_modules() if isinstance(m, BatchNorm)}
        self.auxiliary = nn.ModuleList(map(copy.deepcopy, self._norms.values()))

    def perturbed(self, images: Tensor) -> Tensor:
        shape, device = (3, *images.shape[:2]), images.device
        for_cycles, for_angle, for_strength = torch.rand(shape, generator=self.rng, device=device)
        cycles = (for_cycles * images.shape[-1]).floor() + 1
        angles = -math.pi * (for_angle * _ANGLES).floor() / (_ANGLES - 1)
        exponential = -torch.log1p(-for_strength)
        return with_waves(images, cycles, angles, self.hparams["afa_strength"] * exponential)

    def _auxiliary_logits(self, images: Tensor) -> Tensor:
        """The network is called with other tensors, so none of its modules is replaced."""
        tensors = {}
        for (name, norm), other in zip(self._norms.items(), self.auxiliary, strict=True):
            for key, original in norm.state_dict(keep_vars=True).items():
                if "." not in key:
                    tensor = getattr(other, key)
                    trains = original.requires_grad
                    tensors[f"{name}.{key}"] = tensor if trains else tensor.detach()
        return torch.func.functional_call(self.network, tensors, (images,))

    def losses(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        clean = F.cross_entropy(self.predict(images), labels)
        perturbed = F.cross_entropy(self._auxiliary_logits(self.perturbed(images)), labels)
        return {"loss": (clean + perturbed) / 2, "clean_loss": clean, "wave_loss": perturbed}

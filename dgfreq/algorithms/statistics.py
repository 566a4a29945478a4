"""What MixStyle, DSU and pAdaIN share: layers that give feature maps new channel statistics."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from dgfreq.algorithms.erm import ERM
from dgfreq.errors import UserError
from dgfreq.networks import Backbone


class FeatureStatistics(ERM):
    """Changes feature statistics at several layers, each with the chance named `PROBABILITY`."""

    PROBABILITY: ClassVar[str]
    EPSILON: ClassVar[float] = 1e-6

    def places(self, backbone: Backbone) -> list[nn.Module]:
        """The modules whose outputs are restyled."""
        raise NotImplementedError

    def restyle(self, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        """Given the maps' (B, C, 1, 1) statistics, return the scale and shift to apply to them."""
        raise NotImplementedError

    def build(self) -> None:
        super().build()
        backbone = self.network.featurizer.backbone
        if not backbone.has_plain_maps:
            raise UserError(f"{type(self).__name__} needs a convolutional backbone.")
        for module in self.places(backbone):
            module.register_forward_hook(self._hook)

    def _hook(self, module: nn.Module, inputs: object, maps: Tensor) -> Tensor:
        if not module.training or len(maps) == 1 or maps.shape[2:].numel() == 1:
            return maps
        if self.host_rng.random() >= self.hparams[self.PROBABILITY]:
            return maps
        return self.apply_layer(maps)

    def apply_layer(self, maps: Tensor) -> Tensor:
        wide = maps.to(torch.promote_types(maps.dtype, torch.float32))
        mean = wide.mean((2, 3), keepdim=True)
        # Several times faster than `var`, which has no fast path for channels-last maps.
        variance = (wide - mean).square().sum((2, 3), keepdim=True) / (maps.shape[2:].numel() - 1)
        scale, shift = self.restyle(mean, (variance + self.EPSILON).sqrt())
        return (wide * scale + shift).to(maps.dtype)

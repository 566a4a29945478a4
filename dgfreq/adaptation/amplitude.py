"""Adapters that move an amplitude spectrum towards the sources' mean, and keep the phase.

The mean is kept as the image that has this amplitude and zero phase, which serves as a donor.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dgfreq.adaptation.base import Adapter
from dgfreq.errors import UserError
from dgfreq.fourier import amplitude_only, mix_amplitude, swap_low_amplitude
from dgfreq.networks.backbone import Backbone, outputs_of
from dgfreq.registry import ADAPTERS


@ADAPTERS.register
class Amplitude(Adapter):
    """On pixels: the sources get the `share` of each amplitude up to `beta` cycles per pixel."""

    NAME, SEES_TARGET = "amplitude", False
    SETTINGS = ({"beta": 0.01, "share": 1.0}, *({"beta": 0.5, "share": s} for s in (0.25, 0.5)))
    donor: Tensor

    def maps_of(self, images: Tensor) -> Tensor:
        return images

    def source_statistics(self, batches: Iterator[Tensor]) -> dict[str, Tensor]:
        parts = [(amplitude_only(self.maps_of(images)).sum(0), len(images)) for images in batches]
        sums, counts = zip(*parts, strict=True)
        return {"donor": torch.stack(sums).sum(0) / sum(counts)}

    def predict(self, images: Tensor) -> Tensor:
        cycles = int(self.settings["beta"] * min(images.shape[2:]))
        swapped = swap_low_amplitude(images, self.donor.expand_as(images), cycles)
        return self.model(images.lerp(swapped, self.settings["share"]))


@ADAPTERS.register
class FeatureAmplitude(Amplitude):
    """TAF-Cal's calibration (Zhao et al., 2022), on the second stage or halfway through a ViT.

    That paper also trains with it. Here the model is any finished run's, and the mean is its own.
    """

    NAME = "feature_amplitude"
    SETTINGS = ({"share": 0.5}, {"share": 0.25})

    def _stage(self) -> tuple[Backbone, nn.Module]:
        if not (found := [part for part in self.model.modules() if isinstance(part, Backbone)]):
            raise UserError("feature_amplitude needs a model with one of dgfreq's backbones.")
        return found[0], found[0].landmarks()[-4:][1]

    def maps_of(self, images: Tensor) -> Tensor:
        backbone, stage = self._stage()
        with outputs_of([stage]) as outputs:
            self.model(images)
        return backbone.as_map(outputs[0])

    def predict(self, images: Tensor) -> Tensor:
        backbone, stage = self._stage()

        def calibrate(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            maps, changed = backbone.as_map(output), output.clone()
            mixed = mix_amplitude(maps, self.donor.expand_as(maps), self.settings["share"])
            backbone.as_map(changed).copy_(mixed)  # A view, without a transformer's class token.
            return changed

        with stage.register_forward_hook(calibrate):
            return self.model(images)

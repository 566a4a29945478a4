from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dgfreq.algorithms.erm import ERM
from dgfreq.augment import cdes
from dgfreq.augment.transfer import to_device
from dgfreq.errors import UserError
from dgfreq.hparams import Fixed, Uniform
from dgfreq.protocols.common import AT_LEAST_ONE, UNIT
from dgfreq.registry import ALGORITHMS

# A fitting step sees at most as many pixels as the paper's batch, whatever the image size.
_FIT_PIXELS = cdes.FIT_BATCH * 32 * 32


@ALGORITHMS.register
class CDES(ERM):
    """ERM with a learnt high-frequency peak as an augmentation (Lin et al., 2022).

    The paper builds datasets (`CIFAR10-WCR`, `CIFAR10-SCR`); this is our adaptation. The filters
    are fitted on the first batches while the classifier trains on plain images, and then frozen.
    Prediction takes the image unchanged, so no label reaches a test image.
    """

    HPARAMS = ERM.HPARAMS | {
        "cdes_variant": Fixed(
            default="wcr", allowed=("wcr", "scr"), doc="One filter, or one per class."
        ),
        "cdes_prob": Uniform(0.1, 1, default=0.5, limits=UNIT, doc="Share of images transformed."),
        "cdes_fit_steps": Fixed(
            default=cdes.FIT_STEPS, limits=AT_LEAST_ONE, doc="Steps spent fitting the filters."
        ),
        "cdes_peak": Fixed(default=1.0, doc="Height of the target's high-frequency peak."),
        "cdes_cutoff": Fixed(
            default=10 / 32, limits=UNIT, doc="The radius as a share of the side: 10 at 32 px."
        ),
    }

    def build(self) -> None:
        super().build()
        count = self.num_classes if self.hparams["cdes_variant"] == "scr" else 1
        peak = self.hparams["cdes_peak"]
        self.filters = nn.ModuleList(
            cdes.SpectralFilter(self.input_shape, self.rng, peak) for _ in range(count)
        )

    def check_length(self, steps: int) -> None:
        if steps <= self.hparams["cdes_fit_steps"]:
            raise UserError(
                f"CDES fits its filters for {self.hparams['cdes_fit_steps']} steps, so a run of "
                f"{steps} would be plain ERM. Lower the hyperparameter cdes_fit_steps."
            )

    def _by_filter(self, chosen: np.ndarray, labels: Tensor) -> Iterator[tuple[Any, Tensor]]:
        """Pair each filter with the `chosen` images that it applies to. Only SCR needs labels."""
        owners = labels.cpu().numpy()[chosen] if len(self.filters) > 1 else np.zeros_like(chosen)
        for owner in np.unique(owners):
            yield self.filters[int(owner)], to_device(chosen[owners == owner], labels.device)

    def augment(self, images: Tensor, labels: Tensor) -> Tensor:
        count, _, height, width = images.shape
        if self.steps < self.hparams["cdes_fit_steps"]:
            for spectral_filter, rows in self._by_filter(self.host_rng.permutation(count), labels):
                rows = rows[: max(1, _FIT_PIXELS // (height * width))]
                spectral_filter.fit_step(images[rows], self.rng)
            return images
        chosen = np.flatnonzero(self.host_rng.random(count) < self.hparams["cdes_prob"])
        radius, result = round(self.hparams["cdes_cutoff"] * height), images.clone()
        with torch.no_grad():
            for spectral_filter, rows in self._by_filter(chosen, labels):
                result[rows] = spectral_filter.transform(images[rows], radius, self.rng)
        return result

    def losses(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return super().losses(self.augment(images, labels), labels)

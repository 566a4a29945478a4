"""The spectra of the data itself. No model is needed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dgfreq.analysis.inputs import Images, batches
from dgfreq.fourier import luma, radius_grid, ring_numbers, spectral_density
from dgfreq.fourier.basics import in_chunks, widen


def _per_image(
    function: Callable[[Tensor], Tensor], images: Images, batch_size: int | None
) -> Tensor:
    parts = (
        in_chunks(function, widen(batch)).cpu() for _, batch in batches(images, None, batch_size)
    )
    return torch.cat(list(parts))


def _amplitude(images: Tensor) -> Tensor:
    return torch.fft.fftshift(torch.fft.fft2(luma(images)).abs(), dim=(1, 2))


def dataset_density(
    images: Images, groups: Any = None, preset: str = "image", batch_size: int | None = None
) -> pd.DataFrame:
    """Spectral density over all images, or for each of (N,) `groups`: group, ring, mean, std."""
    curves = _per_image(lambda x: spectral_density(x, preset), images, batch_size).double().numpy()
    groups = np.full(len(curves), "all") if groups is None else np.asarray(groups)
    rings = ring_numbers(images.shape[-2], images.shape[-1], preset)
    parts = ((group, curves[groups == group]) for group in np.unique(groups))
    frames = (
        pd.DataFrame({"group": group, "ring": rings, "mean": own.mean(0), "std": own.std(0)})
        for group, own in parts
    )
    return pd.concat(frames, ignore_index=True)


def amplitude_statistics(
    images: Images, mode: str = "amplitude", batch_size: int | None = None
) -> pd.DataFrame:
    """Each image's power-weighted centroid and spread.

    "amplitude" takes them of the amplitude itself, as Hu et al. print it, so DC dominates.
    "radial" takes them of the frequency in cycles per image, without DC.
    """
    if mode not in ("amplitude", "radial"):
        raise ValueError(f"The mode must be 'amplitude' or 'radial', not {mode!r}.")
    radius = radius_grid(*images.shape[-2:]).flatten()

    def moments(batch: Tensor) -> Tensor:
        amplitude = _amplitude(batch.double()).flatten(1)
        value, power = amplitude, amplitude.square()
        floor = 1e-20 * power.sum(1, keepdim=True)  # Below this is round-off.
        if mode == "radial":
            value = radius.to(batch.device)
            power = power * (value > 0)
        total = power.sum(1, keepdim=True)
        weight = torch.where(total > floor, power / total, 0)
        centroid = (weight * value).sum(1, keepdim=True)
        return torch.cat(
            [centroid, (weight * (value - centroid) ** 2).sum(1, keepdim=True).sqrt()], 1
        )

    return pd.DataFrame(
        _per_image(moments, images, batch_size).numpy(), columns=["centroid", "spread"]
    )


def low_frequency_features(images: Images, batch_size: int | None = None) -> Tensor:
    """(N, D): the log amplitude of the luma, up to a quarter of the height in cycles."""
    low = radius_grid(*images.shape[-2:]) <= images.shape[-2] / 4
    return _per_image(lambda x: _amplitude(x)[:, low.to(x.device)].log1p(), images, batch_size)

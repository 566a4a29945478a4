"""Spectral density: the mean of a per-cell value over each ring of the spectrum."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from dgfreq.fourier.basics import in_chunks, luma, radius_grid, widen

PRESETS = ("power", "image", "gradient")


def _ring_of_cell(height: int, width: int, preset: str) -> Tensor:
    if preset not in PRESETS:
        raise ValueError(f"The preset must be one of {PRESETS}, not {preset!r}.")
    if preset == "power":
        return radius_grid(height, width).long()
    # Lin et al. measure from the middle of the array, half a cell from DC at even sizes.
    rows, columns = (torch.arange(n, dtype=torch.float64) - (n - 1) / 2 for n in (height, width))
    return (rows[:, None] ** 2 + columns**2).sqrt().long()


def ring_numbers(height: int, width: int, preset: str) -> range:
    """The ring behind each output of `spectral_density`: about its cycles per image."""
    last = int(_ring_of_cell(height, width, preset).max())
    return range(last + 1) if preset == "power" else range(1, last)


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)
def _ring_members(height: int, width: int, preset: str, device: str) -> tuple[Tensor, Tensor]:
    """The rings' cells as positions in the half spectrum, and where each ring starts among them."""
    ring = torch.fft.ifftshift(_ring_of_cell(height, width, preset)).flatten()
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    mirrored = columns > width // 2
    rows = torch.where(mirrored, -rows % height, rows)
    columns = torch.where(mirrored, width - columns, columns)
    cells = (rows * (width // 2 + 1) + columns).flatten()[ring.argsort(stable=True)]
    counts = ring.bincount()
    return cells.to(device), (counts.cumsum(0) - counts).to(device)


def spectral_density(images: Tensor, preset: str = "power") -> Tensor:
    """(B, C, H, W) to (B, rings). Differentiable.

    "power" is the mean squared amplitude, over all rings around DC. "image" (log amplitude of
    luma) and "gradient" (amplitude of the channel sum) are those of Lin et al. (2022): without
    the innermost and outermost ring, and each curve stretched to [0, 1]. A flat one gives zeros.
    """
    height, width = images.shape[-2:]
    cells, starts = _ring_members(height, width, preset, str(images.device))
    if preset != "power" and len(starts) < 4:
        raise ValueError(f"{height}x{width} images are too small for the {preset!r} density.")

    def ring_means(part: Tensor) -> Tensor:
        if preset == "power":
            values = torch.fft.rfft2(part).abs().square().mean(1)
        elif preset == "image":
            values = torch.fft.rfft2(luma(part)).abs().log1p() * 20
        else:
            values = torch.fft.rfft2(part.sum(1)).abs()
        return F.embedding_bag(cells, values.flatten(1).T.contiguous(), starts, mode="mean").T

    curves = in_chunks(ring_means, widen(images))
    if preset == "power":
        return curves
    curves = curves[:, 1:-1]
    low, high = curves.amin(1, keepdim=True), curves.amax(1, keepdim=True)
    flat = high - low <= 1e-6 * high
    return ((curves - low) / (high - low).masked_fill(flat, 1)).masked_fill(flat, 0)

"""Radial filters. They return raw values; `to_range` is the separate range step."""

import functools

import torch
from torch import Tensor

from dgfreq.fourier.basics import in_chunks, radius_grid, widen

RANGE_MODES = ("minmax", "clip", "none")


def low_mask(height: int, width: int, radius: float, strict: bool = False) -> Tensor:
    """An (H, W) mask with DC at its centre, true up to `radius`, or below it if `strict`."""
    if not radius >= 0:
        raise ValueError(f"A radius must be at least 0, not {radius}.")
    distance = radius_grid(height, width)
    return distance < radius if strict else distance <= radius


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _half_mask(height: int, width: int, radius: float, strict: bool, device: str) -> Tensor:
    mask = torch.fft.ifftshift(low_mask(height, width, radius, strict))
    return mask[:, : width // 2 + 1].to(device, torch.complex64)


def low_pass(images: Tensor, radius: float, strict: bool = False) -> Tensor:
    """The part of (B, C, H, W) `images` up to `radius` cycles per image, DC included."""
    height, width = images.shape[-2:]
    mask = _half_mask(height, width, radius, strict, str(images.device))
    return in_chunks(
        lambda part: torch.fft.irfft2(torch.fft.rfft2(part) * mask, s=(height, width)),
        widen(images),
    )


def high_pass(images: Tensor, radius: float, strict: bool = False) -> Tensor:
    """What `low_pass` leaves out."""
    return widen(images) - low_pass(images, radius, strict)


def band_pass(images: Tensor, inner: float | None, outer: float | None) -> Tensor:
    """Keep the frequencies above `inner` and up to `outer`. None leaves that side open."""
    below = widen(images) if outer is None else low_pass(images, outer)
    return below if inner is None else below - low_pass(images, inner)


def to_range(images: Tensor, mode: str = "minmax") -> Tensor:
    """Bring filtered images to [0, 1]. "minmax" stretches each channel of each image."""
    if mode not in RANGE_MODES:
        raise ValueError(f"The range mode must be one of {RANGE_MODES}, not {mode!r}.")
    if mode != "minmax":
        return images.clamp(0, 1) if mode == "clip" else images
    low = images.amin((-2, -1), keepdim=True)
    span = images.amax((-2, -1), keepdim=True) - low
    flat = span < 1e-6  # Stretching round-off would turn a plain channel into noise.
    return (images - low.masked_fill(flat, 0)).div_(span.masked_fill(flat, 1)).clamp_(0, 1)


def recombine(low: Tensor, high: Tensor, radius: float, mode: str = "minmax") -> Tensor:
    """The low frequencies of `low` plus the high frequencies of `high`, through `to_range`."""
    return in_chunks(
        lambda a, b: to_range(low_pass(a - b, radius).add_(b), mode), widen(low), widen(high)
    )

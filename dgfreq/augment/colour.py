"""Colour jitter as torchvision defines it, each image with its own factors and order."""

import numpy as np
import torch
from torch import Tensor

from dgfreq.augment.transfer import to_device
from dgfreq.fourier.basics import luma

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)


def draw_jitter(
    count: int, strength: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """(B, 4) factors, indexed by operation, and the (B, 4) order of the operations."""
    factors = rng.uniform(-strength, strength, (count, 4)) + [1, 1, 1, 0]
    return factors.astype(np.float32), rng.random((count, 4)).argsort(1)


def shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate the hue of (B, 3, H, W) images by (B,) `turns` of the colour circle."""
    red, green, blue = images.split(1, dim=1)
    low, high = images.amin(1, keepdim=True), images.amax(1, keepdim=True)
    chroma = high - low
    # Without branches: the way round the colour hexagon from red, signed by the side it is on.
    way = (high - red).add_(green - low).add_(blue - low).div_(chroma.clamp_min(1e-20).mul_(6))
    hue = way.copysign_(green - blue)
    primaries = torch.arange(3, device=images.device) / 3
    gap = hue + (turns[:, None] - primaries)[:, :, None, None]
    gap = gap.sub_(gap.round()).abs_()
    return gap.mul_(-6).add_(2).clamp_(0, 1).mul_(chroma).add_(low)


def jitter(images: Tensor, factors: np.ndarray, order: np.ndarray, grey: np.ndarray) -> Tensor:
    """Jitter (B, C, H, W) images in place, then turn those marked in (B,) `grey` to greyscale."""
    count, device, coloured = len(images), images.device, images.shape[1] == 3
    # Brightness, contrast and saturation all blend the image with something: black, its mean
    # luma, or its luma. So one pass serves the images whose next operation is any of the three.
    blends = order[order != HUE].reshape(count, 3)
    own = np.take_along_axis(factors, blends, axis=1)
    shares = np.stack([own, (1 - own) * (blends == CONTRAST), (1 - own) * (blends == SATURATION)])
    weights = to_device(shares, device)[..., None, None, None]
    for slot in range(4):
        chosen = np.flatnonzero(order[:, slot] == HUE)
        if coloured and len(chosen):
            rows = to_device(chosen, device)
            turns = to_device(factors[chosen, HUE], device)
            images.index_copy_(0, rows, shift_hue(images.index_select(0, rows), turns))
        if slot < 3:
            keep, of_mean, of_luma = weights[:, :, slot]
            plane = luma(images)[:, None]
            mean = plane.mean((2, 3), keepdim=True)
            images.mul_(keep).add_(plane.mul_(of_luma).add_(mean * of_mean)).clamp_(0, 1)
    if grey.any():
        rows = to_device(np.flatnonzero(grey), device)
        images[rows] = luma(images[rows])[:, None]
    return images

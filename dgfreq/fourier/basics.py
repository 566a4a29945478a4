"""Conventions that the transforms share: precision, luma, the frequency grid and chunking."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

LUMA = (0.2989, 0.5870, 0.1140)
_CHUNK_ELEMENTS = 400_000


def widen(images: Tensor) -> Tensor:
    """`images` in float32, or in float64 if they are so already."""
    if not images.is_floating_point():
        raise ValueError(f"Images must be floats in [0, 1], not {images.dtype}. Divide by 255.")
    return images.to(torch.promote_types(images.dtype, torch.float32))


def luma(images: Tensor) -> Tensor:
    """(B, C, H, W) to (B, H, W). Images that are not RGB give the mean of their channels."""
    if images.shape[1] != 3:
        return images.mean(1)
    red, green, blue = images.unbind(1)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def radius_grid(height: int, width: int) -> Tensor:
    """(H, W), float64: each cell's distance from DC in cycles per image, in the centred layout."""
    rows, columns = (torch.arange(n, dtype=torch.float64) - n // 2 for n in (height, width))
    return (rows[:, None] ** 2 + columns**2).sqrt()


def plane_waves(size: int, cycles: Tensor, angles: Tensor) -> Tensor:
    """(..., size, size) waves of unit L2 norm, for `cycles` per image and `angles` of one shape.

    As in AFA, the pixels span the whole width, and the centre lags by an eighth of a cycle.
    """
    place = torch.linspace(-0.5, 0.5, size, device=cycles.device, dtype=cycles.dtype)
    down, across = ((cycles * part)[..., None] * place for part in (angles.cos(), angles.sin()))
    waves = torch.sin(2 * math.pi * (down[..., :, None] + across[..., None, :]) - math.pi / 4)
    return waves / waves.norm(dim=(-2, -1), keepdim=True)


def chunk_size(images: Tensor) -> int:
    """How many images to process at once: what a CPU's cache holds, and all of them on a GPU."""
    if images.device.type != "cpu":
        return max(1, len(images))
    return max(1, _CHUNK_ELEMENTS // max(1, images.shape[1:].numel()))


def in_chunks(function: Callable[..., Tensor], images: Tensor, *others: Tensor) -> Tensor:
    """`function(images, *others)` for a per-image function, a cache-sized chunk at a time."""
    size = chunk_size(images)
    if size >= len(images):
        return function(images, *others)
    result = None
    for start in range(0, len(images), size):
        part = function(*(tensor[start : start + size] for tensor in (images, *others)))
        if result is None:
            result = part.new_empty(len(images), *part.shape[1:])
        result[start : start + size] = part
    assert result is not None
    return result

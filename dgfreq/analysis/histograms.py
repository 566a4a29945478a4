"""Histograms of oriented gradients (Dalal and Triggs, 2005), with the usual settings."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dgfreq.fourier.basics import in_chunks, luma, widen

_CELL, _BINS = 8, 9


def _unit(blocks: Tensor) -> Tensor:
    return blocks / (blocks.square().sum(-1, keepdim=True) + 1e-10).sqrt()


def _hog(images: Tensor) -> Tensor:
    grey = luma(images)
    count, rows, columns = len(grey), grey.shape[1] // _CELL, grey.shape[2] // _CELL
    covered = (..., slice(rows * _CELL), slice(columns * _CELL))
    down = F.pad(grey[:, 2:] - grey[:, :-2], (0, 0, 1, 1))[covered]
    across = F.pad(grey[:, :, 2:] - grey[:, :, :-2], (1, 1))[covered]
    degrees = torch.atan2(down, across).rad2deg() % 180
    orientation = (degrees * (_BINS / 180)).long().clamp_max(_BINS - 1)
    y, x = (torch.arange(n * _CELL, device=grey.device) // _CELL for n in (rows, columns))
    place = (y[:, None] * columns + x) * _BINS + orientation
    cells = grey.new_zeros(count, rows * columns * _BINS)
    cells.scatter_add_(1, place.flatten(1), torch.hypot(down, across).flatten(1) / _CELL**2)
    blocks = cells.view(count, rows, columns, _BINS).unfold(1, 2, 1).unfold(2, 2, 1)
    return _unit(_unit(blocks.movedim(3, 5).flatten(3)).clamp_max(0.2)).flatten(1)


def hog(images: Tensor) -> Tensor:
    """(B, C, H, W) to (B, D) descriptors of the luma: 324 values at 32 px."""
    if min(images.shape[2:]) < 2 * _CELL:
        raise ValueError("HOG needs images of at least 16 px.")
    return in_chunks(_hog, widen(torch.as_tensor(images)))

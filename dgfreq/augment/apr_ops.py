"""The nine image operations of APR-S (Chen et al., 2021), each image with its own level."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dgfreq.augment.transfer import to_device
from dgfreq.fourier import to_range
from dgfreq.fourier.basics import in_chunks

TONAL = ("autocontrast", "equalize", "posterize", "solarize")
OPERATIONS = (*TONAL, "rotate", "shear_x", "shear_y", "translate_x", "translate_y")


def _equalize(levels: Tensor) -> Tensor:
    """Pillow's histogram equalisation of each channel, on whole levels from 0 to 255."""
    index = levels.flatten(2).long()
    counts = index.new_zeros(*index.shape[:2], 256).scatter_add_(2, index, torch.ones_like(index))
    step = (index.shape[2] - counts.gather(2, index.amax(2, keepdim=True))) // 255
    table = ((counts.cumsum(2) - counts + step // 2) // step.clamp_min(1)).clamp_max(255)
    table = torch.where(step > 0, table, torch.arange(256, device=levels.device))
    return table.to(levels.dtype).gather(2, index).view(levels.shape)


def _matrices(name: str, level: np.ndarray, height: int, width: int) -> np.ndarray:
    """(B, 2, 3) maps from output to input pixel coordinates, as Pillow takes them."""
    matrix = np.tile(np.eye(2, 3), (len(level), 1, 1))
    axis = int(name.endswith("_y"))
    if name == "rotate":
        angle = np.radians(np.trunc(3 * level))
        cos, sin = np.cos(angle), np.sin(angle)
        matrix[:, :, :2] = np.stack([cos, -sin, sin, cos], axis=1).reshape(-1, 2, 2)
        centre = np.array([width, height]) / 2
        matrix[:, :, 2] = centre - matrix[:, :, :2] @ centre
    elif name.startswith("shear"):
        matrix[:, axis, 1 - axis] = 0.03 * level
    else:
        matrix[:, axis, 2] = np.trunc(level * height / 30)
    return matrix


def _warp(images: Tensor, matrix: Tensor) -> Tensor:
    height, width = images.shape[2:]
    x, y = (torch.arange(n, device=images.device) + 0.5 for n in (width, height))
    m = matrix[:, :, :, None, None]
    grid = m[:, :, 0] * x + (m[:, :, 1] * y[:, None] + m[:, :, 2])
    return F.grid_sample(images, grid.permute(0, 2, 3, 1), align_corners=False)


def apply(name: str, images: Tensor, level: np.ndarray) -> Tensor:
    """One operation on (B, C, H, W) images. The (B,) levels are signed, and at most 3 in size."""
    if name == "autocontrast":
        return to_range(images)
    if name not in TONAL:
        height, width = images.shape[2:]
        matrix = _matrices(name, level, height, width) * np.array([[2 / width], [2 / height]])
        matrix[:, :, 2] -= 1  # grid_sample's coordinates run from -1 to 1.
        return in_chunks(_warp, images, to_device(matrix.astype(np.float32), images.device))
    levels = (images * 255).round_().clamp_(0, 255)
    size = to_device(np.abs(level).astype(np.float32), images.device)[:, None, None, None]
    if name == "equalize":
        levels = in_chunks(_equalize, levels)
    elif name == "posterize":
        quantum = 2 ** (4 + (0.4 * size).floor())
        levels = levels.div_(quantum).floor_().mul_(quantum)
    else:
        levels = torch.where(levels < 256 - (25.6 * size).floor(), levels, 255 - levels)
    return levels.div_(255)


def random_operation(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Give each image one of the operations, drawn uniformly."""
    count, result = len(images), torch.empty_like(images)
    drawn = rng.integers(len(OPERATIONS), size=count)
    level = rng.uniform(0.1, 3, count) * rng.choice([-1, 1], count)
    for number in np.unique(drawn):
        chosen = np.flatnonzero(drawn == number)
        rows = to_device(chosen, images.device)
        part = apply(OPERATIONS[number], images.index_select(0, rows), level[chosen])
        result.index_copy_(0, rows, part)
    return result

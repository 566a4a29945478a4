"""Crops, resizing and flips, each image with its own box."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dgfreq.augment.transfer import to_device


def whole_boxes(sizes: np.ndarray) -> np.ndarray:
    """(B, 2) heights and widths to (B, 4) boxes: top, left, height, width."""
    return np.concatenate([np.zeros_like(sizes), sizes], axis=1)


def draw_boxes(sizes: np.ndarray, least_area: float, rng: np.random.Generator) -> np.ndarray:
    """(B, 4) boxes with the distribution of torchvision's `RandomResizedCrop`."""
    count, widest = len(sizes), 4 / 3
    area = sizes.prod(1)[:, None] * rng.uniform(least_area, 1, (count, 10))
    aspect = np.exp(rng.uniform(-math.log(widest), math.log(widest), (count, 10)))
    tries = np.rint(np.sqrt(np.stack([area / aspect, area * aspect], axis=2))).astype(np.int64)
    fits = ((tries > 0) & (tries <= sizes[:, None])).all(2)
    found = fits.any(1)[:, None]
    # If none of ten tries fits: the largest central box with an allowed aspect.
    central = np.minimum(sizes, np.rint(sizes[:, ::-1] * widest).astype(np.int64))
    extent = np.where(found, tries[np.arange(count), fits.argmax(1)], central)
    corner = np.where(found, rng.integers(0, sizes - extent + 1), (sizes - extent) // 2)
    return np.concatenate([corner, extent], axis=1)


def _taps(start: np.ndarray, length: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Source positions and weights, both (B, size, K), of Pillow's antialiased bilinear filter."""
    scale = (length / size)[:, None]
    support = np.maximum(scale, 1)
    centre = (np.arange(size) + 0.5) * scale
    # The taps come first while computing, since NumPy is slow over a short last axis.
    position = (
        np.floor(centre - support + 0.5) + np.arange(math.ceil(2 * support.max()))[:, None, None]
    )
    inside = np.clip(position, 0, length[:, None] - 1)
    weight = np.maximum(1 - np.abs(position + 0.5 - centre) / support, 0) * (inside == position)
    weight /= weight.sum(0)
    index = (inside + start[:, None]).astype(np.int32)
    return np.moveaxis(index, 0, 2), np.moveaxis(weight.astype(np.float32), 0, 2)


def _blend_rows(table: Tensor, index: np.ndarray, weight: np.ndarray) -> Tensor:
    """Weighted sums of a table's rows: a sparse product that every device does fast."""
    taps = index.shape[-1]
    return F.embedding_bag(
        to_device(index.reshape(-1, taps), table.device),
        table,
        per_sample_weights=to_device(weight.reshape(-1, taps), table.device),
        mode="sum",
    )


def resized_crop(pixels: Tensor, boxes: np.ndarray, flips: np.ndarray, size: int) -> Tensor:
    """Cut a box out of each uint8 (B, H, W, C) image, resize it, and mirror it where `flips`.

    Returns (B, C, size, size) in [0, 1], as a view with the last two axes transposed.
    """
    count, height, width, channels = pixels.shape
    image = np.arange(count, dtype=np.int32)[:, None, None]
    index, weight = _taps(boxes[:, 0], boxes[:, 2], size)
    table = pixels.reshape(count * height, width * channels).float()
    rows = _blend_rows(table, index + image * height, weight / 255)

    index, weight = _taps(boxes[:, 1], boxes[:, 3], size)
    index[flips], weight[flips] = index[flips, ::-1], weight[flips, ::-1]
    # Listing the columns channel by channel also separates the colour planes.
    planes = np.arange(channels, dtype=np.int32)[:, None, None]
    index = ((index + image * width) * channels)[:, None] + planes
    table = rows.view(count, size, width * channels).transpose(1, 2).reshape(-1, size)
    columns = _blend_rows(table.contiguous(), index, np.broadcast_to(weight[:, None], index.shape))
    return columns.view(count, channels, size, size).clamp_(0, 1).transpose(2, 3)


def padded_crop(images: Tensor, corners: np.ndarray, padding: int, reflect: bool) -> Tensor:
    """Pad with grey or by reflection, then cut out the original size at (B, 2) `corners`."""
    sides = (padding,) * 4
    padded = F.pad(images, sides, "reflect") if reflect else F.pad(images, sides, value=128 / 255)
    windows = padded.unfold(2, images.shape[2], 1).unfold(3, images.shape[3], 1)
    top, left = to_device(corners.T, images.device)
    return windows[torch.arange(len(images), device=images.device), :, top, left]

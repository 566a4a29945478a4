"""Crops, resizing and flips, each image with its own box."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_TRIES, _WIDEST = 10, 4 / 3
# An area and an aspect for each try, and then the corner.
BOX_DRAWS = 2 * _TRIES + 2
Taps = tuple[Tensor, Tensor]


def whole_boxes(sizes: Tensor) -> Tensor:
    """(B, 2) heights and widths to (B, 4) boxes: top, left, height, width."""
    return torch.cat([torch.zeros_like(sizes), sizes], dim=1)


def whole_numbers(uniform: Tensor, most: Tensor | int) -> Tensor:
    """Draws in [0, 1) to whole numbers from 0 to `most`."""
    return (uniform * (most + 1)).long().clamp_max(most)


def random_boxes(sizes: Tensor, least_area: float, uniform: Tensor) -> Tensor:
    """(B, 4) boxes with the distribution of torchvision's `RandomResizedCrop`.

    Args:
        uniform: (B, BOX_DRAWS), in [0, 1).
    """
    for_area, for_aspect, for_corner = uniform.split([_TRIES, _TRIES, 2], dim=1)
    area = (sizes[:, :1] * sizes[:, 1:]) * (least_area + (1 - least_area) * for_area)
    aspect = _WIDEST ** (2 * for_aspect - 1)
    tries = torch.stack([area / aspect, area * aspect], dim=2).sqrt().round().long()
    fits = ((tries > 0) & (tries <= sizes[:, None])).all(2, keepdim=True)
    first, found = fits & (fits.cumsum(1) == 1), fits.any(1)
    # If none of the tries fits: the largest central box with an allowed aspect.
    central = torch.minimum(sizes, (sizes.flip(1) * _WIDEST).round().long())
    extent = torch.where(found, (tries * first).sum(1), central)
    corner = torch.where(found, whole_numbers(for_corner, sizes - extent), (sizes - extent) // 2)
    return torch.cat([corner, extent], dim=1)


def _taps(start: Tensor, length: Tensor, longest: int, size: int) -> Taps:
    """Source positions and weights, both (B, size, K), of Pillow's antialiased bilinear filter.

    K follows from `longest`, which no length exceeds, so that no shape depends on the draws.
    """
    start, length = start[:, None], length[:, None]
    scale = length / size
    support = scale.clamp_min(1)
    centre = (torch.arange(size, device=length.device) + 0.5) * scale
    # The taps come first while computing, since a CPU is slow over a short last axis.
    taps = torch.arange(math.ceil(2 * max(1, longest / size)), device=length.device)
    position = (centre - support + 0.5).floor() + taps[:, None, None]
    inside = position.clamp_min(0).minimum(length - 1)
    weight = (1 - (position + 0.5 - centre).abs() / support).clamp_min(0) * (inside == position)
    return (inside + start).int().permute(1, 2, 0), (weight / weight.sum(0)).permute(1, 2, 0)


def _blend_rows(table: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """Weighted sums of a table's rows: a sparse product that every device does fast."""
    taps = index.shape[-1]
    index, weight = (part.reshape(-1, taps).contiguous() for part in (index, weight))
    return F.embedding_bag(index, table, per_sample_weights=weight, mode="sum")


def _resample(images: Tensor, axis: int, index: Tensor, weight: Tensor) -> Tensor:
    """Along axis 2 or 3 of (B, C, H, W) images. A compiler never stores the K gathered copies."""
    index, weight = (part[:, None].unsqueeze(5 - axis) for part in (index.long(), weight))
    shape = [*images.shape, index.shape[4]]
    copies, shape[axis] = images[..., None].expand(shape), index.shape[axis]
    return (copies.gather(axis, index.expand(shape)) * weight).sum(4)


def resized_crop(
    pixels: Tensor, boxes: Tensor, flips: Tensor, size: int, longest: int | None = None
) -> Tensor:
    """Cut a box out of each uint8 (B, H, W, C) image, resize it, and mirror it where `flips`.

    Returns (B, C, size, size) in [0, 1].

    Args:
        longest: a bound on H and W. With it, compiled code does not depend on them.
    """
    down = _taps(boxes[:, 0], boxes[:, 2], longest or pixels.shape[1], size)
    across = _taps(boxes[:, 1], boxes[:, 3], longest or pixels.shape[2], size)
    index, weight = (torch.where(flips[:, None, None], part.flip(1), part) for part in across)
    if not torch.compiler.is_compiling():
        return _resample_in_two_products(pixels, down, (index, weight), size)
    rows = _resample(pixels.permute(0, 3, 1, 2), 2, down[0], down[1] / 255)
    return _resample(rows, 3, index, weight).clamp(0, 1)


def _resample_in_two_products(pixels: Tensor, down: Taps, across: Taps, size: int) -> Tensor:
    """Uncompiled, this is far faster than gathering. The result lies transposed in memory."""
    count, height, width, channels = pixels.shape
    image, planes = (
        torch.arange(number, dtype=torch.int32, device=pixels.device)[:, None, None]
        for number in (count, channels)
    )
    index, weight = down
    table = pixels.reshape(count * height, width * channels).float()
    rows = _blend_rows(table, index + image * height, weight / 255)

    index, weight = across
    # Listing the columns channel by channel also separates the colour planes.
    index = ((index + image * width) * channels)[:, None] + planes
    table = rows.view(count, size, width * channels).transpose(1, 2).reshape(-1, size)
    columns = _blend_rows(table.contiguous(), index, weight[:, None].expand(index.shape))
    return columns.view(count, channels, size, size).clamp_(0, 1).transpose(2, 3)


def resized(pixels: Tensor, size: int) -> Tensor:
    """`resized_crop` of whole images of one size, in few operations, as suits a GPU."""
    images = pixels.permute(0, 3, 1, 2) / 255
    return F.interpolate(images, (size, size), mode="bilinear", antialias=True).clamp_(0, 1)


def padded_crop(images: Tensor, corners: Tensor, padding: int, reflect: bool) -> Tensor:
    """Pad with grey or by reflection, then cut out the original size at (B, 2) `corners`."""
    sides = (padding,) * 4
    padded = F.pad(images, sides, "reflect") if reflect else F.pad(images, sides, value=128 / 255)
    windows = padded.unfold(2, images.shape[2], 1).unfold(3, images.shape[3], 1)
    top, left = corners.unbind(1)
    return windows[torch.arange(len(images), device=images.device), :, top, left]

"""Colour jitter as torchvision defines it, each image with its own factors and order."""

import torch
from torch import Tensor

from dgfreq.fourier.basics import luma

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
JITTER_DRAWS = 8


def random_jitter(strength: float, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """From (B, JITTER_DRAWS) draws: each operation's (B, 4) amount, and its turn from 0 to 3.

    An amount is the hue's rotation, or the other factors less 1, so 0 always changes nothing.
    """
    for_amount, keys = uniform.split(4, dim=1)
    # Equal keys go by their place, so that no two operations share a turn.
    place = torch.arange(4, device=uniform.device)
    key, other = keys[:, :, None], keys[:, None, :]
    earlier = (other < key) | ((other == key) & (place < place[:, None]))
    return strength * (2 * for_amount - 1), earlier.sum(2)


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


def jitter(images: Tensor, amounts: Tensor, turns: Tensor, grey: Tensor) -> Tensor:
    """Jitter (B, C, H, W) images, then turn those marked in (B,) `grey` to greyscale.

    `images` is overwritten. Brightness, contrast and saturation all blend an image with something:
    black, its mean luma, or its luma. So one pass serves whichever of them is an image's next.
    Three such passes come before the hue and three after, and those that are not needed do nothing.
    """
    hue_turn = turns[:, HUE:]
    passes = torch.arange(6, device=images.device)[:, None, None]
    its_pass = torch.where(turns < hue_turn, turns, turns + 2)[:, :HUE]
    blends = (amounts[:, :HUE] * (its_pass == passes))[..., None, None, None]
    keep, of_mean, of_luma = 1 + blends.sum(2), -blends[:, :, CONTRAST], -blends[:, :, SATURATION]
    for number in range(6):
        if number == 3 and images.shape[1] == 3:
            images = shift_hue(images, amounts[:, HUE])
        plane = luma(images)[:, None]
        mean = plane.mean((2, 3), keepdim=True)
        other = plane.mul_(of_luma[number]).add_(mean * of_mean[number])
        images = images.mul_(keep[number]).add_(other).clamp_(0, 1)
    return images.lerp_(luma(images)[:, None], grey[:, None, None, None].float())

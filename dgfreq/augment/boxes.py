"""The random boxes of CutMix and Cutout."""

import torch
from torch import Tensor


def box_masks(
    count: int, shape: torch.Size, sides: tuple[int, int], rng: torch.Generator
) -> Tensor:
    """(count, 1, H, W), bool: boxes around uniformly drawn pixels, cut off at the border."""
    spans = []
    for size, side in zip(shape, sides, strict=True):
        centre = torch.randint(size, (count, 1), generator=rng, device=rng.device)
        offset = torch.arange(size, device=rng.device) - centre
        spans.append((offset >= -(side // 2)) & (offset < side // 2))
    return spans[0][:, None, :, None] & spans[1][:, None, None, :]

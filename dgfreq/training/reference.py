"""A model's output on four fixed images, by which a reloaded model is known to be the same."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dgfreq.networks.modes import evaluating, in_float32
from dgfreq.training.isolation import is_stateless, isolated

# Relative to the logits' size. Devices and library versions differ by far less in float32.
_TOLERANCE = 2e-3


def _images(shape: Sequence[int]) -> Tensor:
    """Rings that get ever finer, so that all frequencies occur. Never change them."""
    channels, height, width = shape
    y, x = (torch.arange(length, dtype=torch.float64) / length for length in (height, width))
    radius = (y[:, None] ** 2 + 0.7 * x**2)[None, None]
    rings = torch.tensor([0.02, 0.1, 0.3, 1.0]).view(4, 1, 1, 1) * height * math.pi / 2
    shift = torch.arange(4.0 * channels).view(4, channels, 1, 1)
    return (0.5 + 0.5 * torch.sin(rings * radius + shift) * torch.cos(3 * x + shift / 2)).float()


def _logits(model: nn.Module, shape: Sequence[int], seed: int) -> Tensor:
    device = next(model.parameters(), torch.empty(0)).device
    # Not `cudnn.flags`, which raises once anybody has used this newer switch.
    convolutions: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        with isolated(model, seed), in_float32(model), torch.no_grad():
            return model(_images(shape).to(device)).detach().float().cpu()
    finally:
        convolutions.fp32_precision = before


def _agree(first: Tensor, second: Tensor) -> bool:
    gap = (first - second).norm() if first.shape == second.shape else math.inf
    return bool(gap <= _TOLERANCE * first.norm())


def output_of(model: nn.Module, shape: Sequence[int]) -> Tensor | None:
    """(4, classes) logits, or None if the model's predictions are random."""
    first = _logits(model, shape, 0)
    with evaluating(model):
        is_repeatable = is_stateless(model) or _agree(first, _logits(model, shape, 1))
    return first if is_repeatable else None


def reproduces(model: nn.Module, shape: Sequence[int], expected: Tensor) -> bool:
    return _agree(expected, _logits(model, shape, 0))

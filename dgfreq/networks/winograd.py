"""3x3 convolutions by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), for CPUs with only AVX2.

It needs a quarter of the multiplications, and agrees with the direct sum to a few parts in a
million. cuDNN does the same on GPUs; oneDNN has no such kernel for these CPUs.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_input, conv2d_weight


def _on_both_axes(*rows: list[int], divisor: int = 1) -> Tensor:
    """A transform of one axis as that of a flattened tile."""
    matrix = torch.tensor(rows, dtype=torch.float64) / divisor
    return torch.kron(matrix, matrix).float()


_INPUT = _on_both_axes(
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
)
_KERNEL = _on_both_axes(
    [6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24], divisor=24
)
_OUTPUT = _on_both_axes(
    [1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]
)
_CHUNK_TILES = 200
_LEAST_CHANNELS = 64
# Where it was measured to pay. Wider vector units make the direct sum cheaper.
PAYS = torch.backends.cpu.get_cpu_capability() == "AVX2"


def _each(matrix: Tensor, tiles: Tensor) -> Tensor:
    # As a batch, since BLAS does not share one thin product between threads.
    return torch.bmm(matrix.expand(len(tiles), -1, -1), tiles)


def _tiles(maps: Tensor, images: int, border: int, transform: Tensor) -> Iterator[Tensor]:
    """(36, tiles, C) for `images` at a time: the transforms of 4x4 tiles with their `border`."""
    count, channels, height, width = maps.shape
    sides = (n + -n % 4 + 2 * border for n in (height, width))
    padded, side = maps.new_zeros(min(images, count), *sides, channels), 4 + 2 * border
    for part in maps.permute(0, 2, 3, 1).split(images):
        padded[: len(part), border : border + height, border : border + width] = part
        tiles = padded[: len(part)].unfold(1, side, 4).unfold(2, side, 4).movedim(3, 5)
        yield _each(transform, tiles.reshape(-1, side**2, channels)).transpose(0, 1)


def _convolve(maps: Tensor, kernels: Tensor, upstream: Tensor | None = None) -> tuple[Tensor, Any]:
    """With (3, 3, C, K) `kernels`: the output, and the kernels' gradient for that `upstream`."""
    (count, _, height, width), outputs = maps.shape, kernels.shape[3]
    down, across = -(-height // 4), -(-width // 4)
    images = max(1, _CHUNK_TILES // (down * across))
    spread = _each(_KERNEL, kernels.flatten(0, 1).transpose(0, 1).contiguous()).transpose(0, 1)
    result, gradient = maps.new_empty(count, down, 4, across, 4, outputs), None
    others = None if upstream is None else _tiles(upstream, images, 0, _OUTPUT.T)
    for out, tiles in zip(result.split(images), _tiles(maps, images, 1, _INPUT), strict=True):
        summed = _each(_OUTPUT, torch.bmm(tiles, spread).transpose(0, 1))
        out.copy_(summed.view(-1, down, across, 4, 4, outputs).transpose(2, 3))
        if others and gradient is None:
            gradient = torch.bmm(tiles.mT, next(others))
        elif others and gradient is not None:
            gradient.baddbmm_(tiles.mT, next(others))
    pixels = result.view(count, 4 * down, 4 * across, outputs)[:, :height, :width].contiguous()
    if gradient is not None:
        gradient = _each(_KERNEL.T, gradient.transpose(0, 1)).transpose(0, 1).unflatten(0, (3, 3))
    # Detached, since autograd forbids in-place changes to a view that a function returns.
    return pixels.permute(0, 3, 1, 2).detach(), gradient


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(maps, weight)
        return _convolve(maps, weight.permute(2, 3, 1, 0))[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
        maps, weight = ctx.saved_tensors
        if torch.is_grad_enabled():  # The gradient will itself be differentiated.
            return (
                conv2d_input(maps.shape, weight, upstream, padding=1),
                conv2d_weight(maps, weight.shape, upstream, padding=1),
            )
        # The input's gradient is a convolution with the mirrored kernels, and the weight's is that
        # convolution's own, so both share one transform of `upstream`.
        mirrored = weight.flip(2, 3).permute(2, 3, 0, 1)
        for_maps, gradient = _convolve(
            upstream, mirrored, maps if ctx.needs_input_grad[1] else None
        )
        return for_maps, None if gradient is None else gradient.flip(0, 1).permute(2, 3, 0, 1)


class WinogradConv2d(nn.Conv2d):
    def forward(self, maps: Tensor) -> Tensor:
        plain = maps.is_cpu and maps.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        # In smaller maps, most of each tile would be padding.
        if not (PAYS and plain) or min(maps.shape[2:]) in (1, 2, 3, 5):
            return super().forward(maps)
        result = _Convolution.apply(maps, self.weight)
        return result if self.bias is None else result.add_(self.bias[:, None, None])


def use_winograd(model: nn.Module) -> None:
    """Switch the convolutions of `model` that suit it. Their weights and names stay as they are."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and min(layer.weight.shape[:2]) >= _LEAST_CHANNELS:
            shape = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups
            if shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and layer.padding_mode == "zeros":
                layer.__class__ = WinogradConv2d

"""A ResNet's first batch norm and max-pool as one layer, which saves memory on a CPU.

Apart, they keep the normalised maps and 64-bit indices, a fifth of ResNet-18's activations, and
their backward passes make two tensors as large as those maps.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_CHUNK_VALUES = 2**20
_WINDOW = 3, 2, 1  # Size, stride and padding.


def _chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """A few images of each at a time: few enough for the cache, but one for every thread."""
    images = max(torch.get_num_threads(), _CHUNK_VALUES // tensors[0][0].numel())
    return zip(*(tensor.split(images) for tensor in tensors), strict=True)


class _NormPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:
        running = norm.running_mean, norm.running_var
        mean, variance = torch.batch_norm_update_stats(maps, *running, norm.momentum)
        norm.num_batches_tracked += 1
        pooled = torch.empty_like(maps[:, :, ::2, ::2], memory_format=torch.channels_last)
        kind = torch.int16 if maps[0, 0].numel() <= 2**15 else torch.int32
        sources = torch.empty_like(pooled, dtype=kind)
        for part, out, where in _chunks(maps, pooled, sources):
            normal = F.batch_norm(part, mean, variance, weight, bias, eps=norm.eps)
            out[:], where[:] = F.max_pool2d(normal, *_WINDOW, return_indices=True)
        ctx.save_for_backward(maps, weight, bias, sources, mean, variance)
        ctx.eps = norm.eps
        return pooled

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        maps, weight, bias, sources, mean, variance = ctx.saved_tensors
        if torch.is_grad_enabled():  # The gradient will itself be differentiated.
            normal = F.batch_norm(maps, None, None, weight, bias, training=True, eps=ctx.eps)
            pooled, inputs = F.max_pool2d(normal, *_WINDOW), (maps, weight, bias)
            return *torch.autograd.grad(pooled, inputs, upstream, create_graph=True), None
        for_maps, sums = torch.empty_like(maps), mean.new_zeros(2, len(mean))
        wanted = [False, True, True]  # The gradients of the weight and the bias.
        for part, gradient, where, out in _chunks(maps, upstream, sources, for_maps):
            torch.ops.aten.max_pool2d_with_indices_backward(
                gradient, part, *_WINDOW, 1, False, where.long(), grad_input=out
            )
            own = torch.ops.aten.native_batch_norm_backward(
                out, part, weight, mean, variance, None, None, False, ctx.eps, wanted
            )
            sums += torch.stack(own[1:])
        # With those sums, batch norm's gradient is linear in the upstream one and in the maps.
        inverse = (variance + ctx.eps).rsqrt()
        scale, (spread, drift) = weight * inverse, sums / maps[:, 0].numel()
        slope = -scale * inverse * spread
        factors = torch.stack([scale, slope, -scale * drift - slope * mean])
        scale, slope, offset = factors[..., None, None]
        for part, out in _chunks(maps, for_maps):
            out[:] = torch.addcmul(offset, part.to(mean), slope).addcmul_(out.to(mean), scale)
        return for_maps, *sums, None


class PooledBatchNorm2d(nn.BatchNorm2d):
    """Batch norm, then `pool`."""

    pool: nn.MaxPool2d

    def forward(self, maps: Tensor) -> Tensor:
        learning = self.training and all(t.requires_grad for t in (maps, self.weight, self.bias))
        if learning and maps.is_cpu and self.momentum is not None and maps.numel() > _CHUNK_VALUES:
            return _NormPool.apply(maps, self.weight, self.bias, self)
        return self.pool(super().forward(maps))


def streamline(resnet: Any) -> None:
    """Rearrange a timm ResNet's usual stem. Its function, weights and their names stay."""
    norm, relu, pool = resnet.bn1, resnet.act1, resnet.maxpool
    if tuple(map(type, (norm, relu, pool))) == (nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d):
        norm.__class__, norm.pool = PooledBatchNorm2d, pool
        # ReLU commutes with pooling, and after it has a quarter of the work.
        resnet.act1, resnet.maxpool = nn.Identity(), relu

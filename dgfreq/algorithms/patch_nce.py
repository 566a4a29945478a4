"""Patch embeddings, and the contrastive loss between them (Park et al., 2020)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_WIDTH = 256
_CHUNK_LOGITS = {"cpu": 2**20, "cuda": 2**27}


class PatchHead(nn.Module):
    """Two stages' maps to (B, P, 256) unit vectors, one per position of the shallower."""

    def __init__(self, shallow_channels: int, deep_channels: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(shallow_channels + deep_channels, _WIDTH)
        self.output = nn.Linear(_WIDTH, _WIDTH)

    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        # Bilinear resizing commutes with a linear layer, so the deep map is narrowed while small.
        for_shallow, for_deep = self.hidden.weight.split([shallow.shape[1], deep.shape[1]], dim=1)
        narrowed = F.linear(deep.permute(0, 2, 3, 1), for_deep).permute(0, 3, 1, 2)
        resized = F.interpolate(narrowed, shallow.shape[2:], mode="bilinear", align_corners=False)
        hidden = F.linear(shallow.permute(0, 2, 3, 1), for_shallow, self.hidden.bias)
        patches = self.output((hidden + resized.permute(0, 2, 3, 1)).relu_()).flatten(1, 2)
        return F.normalize(patches.to(self.output.weight.dtype), dim=2)


class _PatchNCE(torch.autograd.Function):
    """Computes the gradient beside the loss, a few images at a time, so no P x P matrix is kept."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
        count, positions, _ = queries.shape
        gradient = torch.empty_like(queries, memory_format=torch.contiguous_format)
        total = queries.new_zeros(())
        size = max(1, _CHUNK_LOGITS.get(queries.device.type, 2**20) // positions**2)
        for q, k, out in zip(
            queries.split(size), keys.split(size), gradient.split(size), strict=True
        ):
            log_p = torch.bmm(q / temperature, k.mT).log_softmax(2)
            total -= log_p.diagonal(dim1=1, dim2=2).sum()
            torch.baddbmm(k, log_p.exp_(), k, beta=-1, out=out)
        ctx.save_for_backward(gradient.div_(temperature * count * positions))
        return total / (count * positions)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return ctx.saved_tensors[0] * upstream, None, None


def patch_nce(queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
    """The mean loss of telling each position's key from the other keys of the same image.

    Both are (B, P, D). The keys get no gradient.
    """
    return _PatchNCE.apply(queries, keys.detach(), temperature)

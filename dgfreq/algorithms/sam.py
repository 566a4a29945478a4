import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dgfreq.algorithms.base import Minibatches
from dgfreq.algorithms.erm import ERM
from dgfreq.hparams import Choice
from dgfreq.networks.network import BatchNorm
from dgfreq.registry import ALGORITHMS


@contextlib.contextmanager
def _keeping_statistics(model: nn.Module) -> Iterator[None]:
    momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, BatchNorm)}
    try:
        for norm in momenta:
            norm.momentum = 0.0
        yield
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum


@ALGORITHMS.register
class SAM(ERM):
    """Sharpness-aware minimisation (Foret et al., 2021): use the gradient of a point uphill."""

    HPARAMS = ERM.HPARAMS | {
        "sam_rho": Choice((0.01, 0.02, 0.05, 0.1), default=0.05, doc="The distance uphill."),
    }

    def stride(self, norm: Tensor) -> Tensor:
        """The multiple of the gradient, which has this norm, that leads to the second point."""
        return self.hparams["sam_rho"] / (norm + 1e-12)

    def first_share(self) -> float:
        """The share of the first gradient in the step. The second one has the rest."""
        return 0.0

    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, Any]:
        losses = self.backward(minibatches)
        gradients = {p: p.grad for p in self.parameters() if p.grad is not None}
        with torch.no_grad():
            weights: list[Tensor] = list(gradients)
            origin, first = [weight.clone() for weight in weights], list(gradients.values())
            stride = self.stride(nn.utils.get_total_norm(first))
            torch._foreach_add_(weights, torch._foreach_mul(first, stride))
        self.zero_grad()
        with _keeping_statistics(self):
            self.backward(minibatches)
        with torch.no_grad():
            torch._foreach_copy_(weights, origin)
            if share := self.first_share():
                second: Any = [weight.grad for weight in weights]
                torch._foreach_lerp_(second, first, share)
        self.finish_update()
        return self.to_log(losses)

"""Adapters that change a network's normalisation layers."""

import torch
from torch import Tensor, nn

from dgfreq.adaptation.base import Adapter, entropy
from dgfreq.errors import UserError
from dgfreq.networks.network import BatchNorm
from dgfreq.registry import ADAPTERS


def _by_batch_statistics(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    # A last batch of one image may have one value per channel. It takes the stored statistics.
    norm.training = inputs[0][:, 0].numel() > 1


def use_batch_statistics(model: nn.Module) -> bool:
    """Make its batch norms use each batch's statistics. Returns whether it has any."""
    norms = [module for module in model.modules() if isinstance(module, BatchNorm)]
    for norm in norms:
        norm.track_running_stats = False
        norm.register_forward_pre_hook(_by_batch_statistics)
    return bool(norms)


@ADAPTERS.register
class AdaBN(Adapter):
    """Batch norms use the statistics of each target batch (Li et al., 2018), as in Tent's code."""

    NAME = "adabn"

    def build(self) -> None:
        if not use_batch_statistics(self.model):
            raise UserError("AdaBN needs batch norms, and this model has none. Tent takes others.")


@ADAPTERS.register
class Tent(Adapter):
    """AdaBN, and an Adam step per batch on the entropy (Wang et al., 2021).

    Unlike the authors' code, it also trains layer and group norms, and dropout stays off.
    """

    NAME = "tent"
    SETTINGS = tuple({"lr": rate} for rate in (1e-3, 1e-4, 1e-5))

    def build(self) -> None:
        use_batch_statistics(self.model.requires_grad_(False))
        kinds = BatchNorm, nn.LayerNorm, nn.GroupNorm
        norms = [module for module in self.model.modules() if isinstance(module, kinds)]
        weights = [p.requires_grad_() for norm in norms for p in norm.parameters(recurse=False)]
        if not weights:
            raise UserError("Tent needs batch, layer or group norms, and this model has none.")
        self.optimizer = torch.optim.Adam(weights, self.settings["lr"])

    @torch.enable_grad()
    def predict(self, images: Tensor) -> Tensor:
        logits = self.model(images)
        if images.requires_grad:  # A diagnostic wants the gradient of the model as it is now.
            return logits
        entropy(logits).mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return logits.detach()

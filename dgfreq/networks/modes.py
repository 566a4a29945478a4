"""Switching a model's mode, its precision and what trains, without touching its modules."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from dgfreq.errors import UserError
from dgfreq.networks.network import BatchNorm, Featurizer


def set_precision(model: nn.Module, precision: str) -> None:
    """Run every featurizer in `model` in "bf16" or "fp32"."""
    for module in model.modules():
        if isinstance(module, Featurizer):
            module.bf16 = precision == "bf16"


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode for the block, after which every module has the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        # Through `train` first, since a module may do more there than set its flag.
        model.train(modes[model])
        for module, training in modes.items():
            module.training = training


@contextlib.contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    reduced = [m for m in model.modules() if isinstance(m, Featurizer) and m.bf16]
    device = next(model.parameters(), torch.empty(0)).device
    try:
        for featurizer in reduced:
            featurizer.bf16 = False
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for featurizer in reduced:
            featurizer.bf16 = True


def trained_featurizers(model: nn.Module, setting: str) -> list[Featurizer]:
    found = [
        module
        for module in model.modules()
        if isinstance(module, Featurizer) and any(p.requires_grad for p in module.parameters())
    ]
    if not found:
        raise UserError(f"{setting} needs a dgfreq featurizer that trains, and there is none.")
    return found


def restrict_training(model: nn.Module, trainable: str) -> None:
    """Freeze what the hyperparameter `trainable` leaves out, batch-norm statistics included."""
    # The featurizer adds LoRA itself, since a checkpoint must be built with it too.
    if trainable in ("all", "lora"):
        return
    for featurizer in trained_featurizers(model, "trainable"):
        kept = featurizer.backbone.attention_modules() if trainable == "attention" else []
        if trainable == "attention" and not kept:
            raise UserError(
                f"The backbone {featurizer.backbone.name!r} has no attention to train. Choose a "
                'transformer, or set "trainable" to "all" or "head".'
            )
        trained = {parameter for module in kept for parameter in module.parameters()}
        for parameter in featurizer.parameters():
            parameter.requires_grad_(parameter.requires_grad and parameter in trained)
        featurizer.freeze_bn = True
        featurizer.train()


@contextlib.contextmanager
def held_still(featurizers: list[Featurizer]) -> Iterator[None]:
    """A block in which neither their parameters nor their batch-norm statistics change."""
    parameters = [p for part in featurizers for p in part.parameters() if p.requires_grad]
    modules = [module for part in featurizers for module in part.modules()]
    norms = [module for module in modules if isinstance(module, BatchNorm) and module.training]

    def set_live(live: bool) -> None:
        for parameter in parameters:
            parameter.requires_grad_(live)
        for norm in norms:
            norm.training = live

    set_live(False)
    try:
        yield
    finally:
        set_live(True)

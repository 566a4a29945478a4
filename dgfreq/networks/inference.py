"""Evaluation mode, made faster by folding batch norm into the convolutions."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from dgfreq.networks.backbone import Backbone
from dgfreq.networks.network import Featurizer
from dgfreq.networks.stem import PooledBatchNorm2d
from dgfreq.networks.winograd import WinogradConv2d

_CONVOLUTIONS = nn.Conv2d, WinogradConv2d
_NORMS = nn.BatchNorm2d, PooledBatchNorm2d


def _candidates(parent: nn.Module) -> Iterator[tuple[str, str]]:
    """Names of children of which the second takes the first one's output, and nothing else does."""
    if isinstance(parent, nn.Sequential):
        yield from itertools.pairwise(parent._modules)
    elif type(parent).__module__ == "timm.models.resnet":
        yield from ((f"conv{n}", f"bn{n}") for n in (1, 2, 3))


def _fold(backbone: Backbone, bf16: bool) -> Backbone:
    # Hooks are training-time layers such as MixStyle: share them, not what they belong to.
    hooks = {id(hook): hook for m in backbone.modules() for hook in m._forward_hooks.values()}
    folded = copy.deepcopy(backbone, hooks).eval().requires_grad_(False)
    for parent in list(folded.modules()):
        for first, second in list(_candidates(parent)):
            conv: Any = getattr(parent, first, None)
            norm: Any = getattr(parent, second, None)
            if type(conv) in _CONVOLUTIONS and type(norm) in _NORMS:
                setattr(parent, first, fuse_conv_bn_eval(conv, norm))
                setattr(parent, second, getattr(norm, "pool", nn.Identity()))
    for module in folded.modules():
        if bf16 and isinstance(module, nn.Conv2d):
            module.to(torch.bfloat16)  # Once, instead of in every batch.
    return folded


@contextlib.contextmanager
def evaluating(model: nn.Module, fold: bool = True) -> Iterator[None]:
    """Evaluation mode for the block, after which every module is as it was."""
    modes = {module: module.training for module in model.modules()}
    originals = {m: m.backbone for m in modes if fold and isinstance(m, Featurizer)}
    try:
        for featurizer, backbone in originals.items():
            featurizer.backbone = _fold(backbone, featurizer.bf16)
        model.eval()
        yield
    finally:
        for featurizer, backbone in originals.items():
            featurizer.backbone = backbone
        for module, training in modes.items():
            module.training = training

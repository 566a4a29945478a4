"""Compiling a backbone block by block, for the training steps of any algorithm.

Repeated blocks share their compiled code, which makes compiling quick, and all that lies between
them stays Python, so hooks on blocks and stages keep working.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from dgfreq.networks import Backbone

_LISTS = nn.Sequential, nn.ModuleList
# A worker meets every block at every batch size of a search.
_MOST_VARIANTS = 4096


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile for fixed shapes, which is faster, and keep the plain function's random draws."""
    torch._dynamo.config.recompile_limit = _MOST_VARIANTS
    torch._dynamo.config.accumulated_recompile_limit = _MOST_VARIANTS
    return torch.compile(function, dynamic=False, options={"fallback_random": True})


def _is_composite(module: nn.Module) -> bool:
    return bool(list(module.children()) and list(module.parameters()))


def blocks_of(module: nn.Module, listed: bool = False) -> list[nn.Module]:
    """The outermost members of lists that hold layers, and no further list of blocks."""
    inner_lists = (part for part in module.modules() if isinstance(part, _LISTS))
    repeats = any(sum(map(_is_composite, own)) > 1 for own in inner_lists)
    if listed and _is_composite(module) and not repeats and not isinstance(module, nn.ModuleList):
        return [module]
    is_list = isinstance(module, _LISTS)
    return [block for child in module.children() for block in blocks_of(child, is_list)]


def _forward(block: nn.Module, *inputs: Any, **options: Any) -> Any:
    return type(block).forward(block, *inputs, **options)


class _CompiledForward:
    """Stands in for a block's `forward`. A copy of the block gets one that calls the copy."""

    def __init__(self, block: nn.Module) -> None:
        self.block, self.parts = block, list(block.modules())[1:]

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        # Compiled code would not notice a hook that comes or goes inside the block.
        hooked = any(
            part._forward_hooks
            or part._forward_pre_hooks
            or part._backward_hooks
            or part._backward_pre_hooks
            for part in self.parts
        )
        return (_forward if hooked else compiled(_forward))(self.block, *inputs, **options)


class CompiledBlocks:
    def __init__(self, algorithm: nn.Module) -> None:
        backbones = [module for module in algorithm.modules() if isinstance(module, Backbone)]
        blocks = dict.fromkeys(block for own in backbones for block in blocks_of(own.body))
        self.forwards = [_CompiledForward(b) for b in blocks if "forward" not in vars(b)]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Outside this block the model is untouched, so it is scored and saved as it was built."""
        for forward in self.forwards:
            vars(forward.block)["forward"] = forward
        try:
            yield
        finally:
            for forward in self.forwards:
                del vars(forward.block)["forward"]

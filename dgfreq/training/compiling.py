"""Compiling a backbone block by block, for the training steps of any algorithm.

Repeated blocks share their compiled code, which makes compiling quick, and all that lies between
them stays Python, so hooks on blocks and stages keep working.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from dgfreq.networks import Backbone

_LISTS = nn.Sequential, nn.ModuleList
# A worker meets every block at every batch size of a search.
_MOST_VARIANTS = 4096
# Of the length of a block's output. In bfloat16, rounding alone makes about 0.01.
_TOLERANCE = 0.05


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile for fixed shapes, unless marked otherwise, and keep the function's random draws."""
    torch._dynamo.config.recompile_limit = _MOST_VARIANTS
    torch._dynamo.config.accumulated_recompile_limit = _MOST_VARIANTS
    return torch.compile(function, dynamic=False, options={"fallback_random": True})


def _is_composite(module: nn.Module) -> bool:
    return bool(list(module.children()) and list(module.parameters()))


def blocks_of(module: nn.Module, listed: bool = False) -> list[nn.Module]:
    """The outermost members of lists that hold layers, and no further list of blocks."""
    inner_lists = (part for part in module.modules() if isinstance(part, _LISTS))
    repeats = any(sum(map(_is_composite, members)) > 1 for members in inner_lists)
    if listed and _is_composite(module) and not repeats and not isinstance(module, nn.ModuleList):
        return [module]
    is_list = isinstance(module, _LISTS)
    return [block for child in module.children() for block in blocks_of(child, is_list)]


def _forward(block: nn.Module, *inputs: Any, **options: Any) -> Any:
    return type(block).forward(block, *inputs, **options)


def _values(output: Any) -> Tensor:
    tensors = (leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])


def _checked_forward(block: nn.Module, *inputs: Any, **options: Any) -> Any:
    """The compiled output, which must be that of a plain copy under the same draws."""
    device = next(block.parameters()).device
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        copies = tree_map_only(Tensor, torch.clone, inputs)
        expected = _values(_forward(copy.deepcopy(block), *copies, **options))
    output = compiled(_forward)(block, *inputs, **options)
    gap = float((_values(output) - expected).norm() / (expected.norm() + 1e-6))
    if expected.isfinite().all() and not gap <= _TOLERANCE:
        raise ArithmeticError(f"a compiled {type(block).__name__} is off by {gap:.0%}")
    return output


class _CompiledForward:
    """Stands in for a block's `forward`. A copy of the block gets one that calls the copy."""

    def __init__(self, block: nn.Module) -> None:
        self.block, self.parts = block, list(block.modules())[1:]
        self.has_run = False

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        # Compiled code would not notice a hook that comes or goes inside the block.
        hooked = any(
            part._forward_hooks
            or part._forward_pre_hooks
            or part._backward_hooks
            or part._backward_pre_hooks
            for part in self.parts
        )
        if hooked:
            return _forward(self.block, *inputs, **options)
        forward, self.has_run = compiled(_forward) if self.has_run else _checked_forward, True
        return forward(self.block, *inputs, **options)


class CompiledBlocks:
    def __init__(self, algorithm: nn.Module) -> None:
        backbones = [module for module in algorithm.modules() if isinstance(module, Backbone)]
        blocks = dict.fromkeys(block for net in backbones for block in blocks_of(net.body))
        self.forwards = [_CompiledForward(b) for b in blocks if "forward" not in vars(b)]

    @property
    def has_run(self) -> bool:
        return any(forward.has_run for forward in self.forwards)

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

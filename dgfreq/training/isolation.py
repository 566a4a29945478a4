"""Running a model so that nothing which it does to itself lasts."""

import contextlib
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dgfreq.networks.modes import evaluating

_CPU = torch.device("cpu")
Undo = Callable[[], Any]
# The layers and hooks of these modules change nothing in evaluation mode.
_STATELESS = ("torch.nn.", "timm.", "dgfreq.networks.", "dgfreq.algorithms.statistics")


def seed_globals(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """A block with seeded global generators, after which they are as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            seed_globals(seed, device)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def isolated(model: Any, seed: int = 0) -> Iterator[None]:
    """A block in evaluation mode with fixed seeds, after which the model is as it was.

    A method may adapt in `predict`. Its weights, gradients, optimisers and other attributes are
    put back in place, since optimisers and CUDA graphs refer to them.
    """
    device = next(model.parameters(), torch.empty(0)).device
    with evaluating(model), seeded(seed, device):
        undo: list[Undo] = []
        if not is_stateless(model):
            # With the class's attributes, since `self.bank.append` may reach a list there.
            _remember([model, *vars(type(model)).values()], undo, {})
        try:
            if hasattr(model, "reseed"):
                model.reseed(seed)
            yield
        finally:
            for step in undo:
                step()


def is_stateless(model: Any) -> bool:
    """Whether only plain layers run, which spares the time and memory of a copy."""
    is_method = hasattr(model, "predictor") and "predict" not in vars(model)
    predictor = model.predictor() if is_method else model
    for module in predictor.modules():
        hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
        code = module, module.forward, *hooks
        homes = [getattr(part, "__module__", None) or "" for part in code]
        if module.training or not all(home.startswith(_STATELESS) for home in homes):
            return False
    return True


def _remember(value: Any, undo: list[Undo], seen: dict[int, Any]) -> None:
    """Add the steps that put back `value`, and all that it holds."""
    if id(value) in seen:
        return
    seen[id(value)] = value  # Kept alive, so that no other object gets its id.
    parts: Any = ()
    match value:
        case Tensor():
            undo.append(_tensor_undo(value))
            parts = [value.grad] if value.is_leaf else ()
        case np.ndarray() if value.flags.writeable:
            undo.append(functools.partial(np.copyto, value, value.copy()))
        case torch.Generator() | np.random.RandomState():
            undo.append(functools.partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        case np.random.Generator():
            bits = value.bit_generator
            undo.append(functools.partial(setattr, bits, "state", bits.state))
        case random.Random():
            undo.append(functools.partial(value.setstate, value.getstate()))
        case dict():
            undo += value.clear, functools.partial(_refill, value, dict(value))
            parts = value.values()
        case set():
            undo += value.clear, functools.partial(value.update, set(value))
        case list() | deque():
            undo += value.clear, functools.partial(value.extend, list(value))
            parts = value
        case tuple():
            parts = value
        case _ if _holds_state(value):
            parts = [vars(value)]
    for part in parts:
        _remember(part, undo, seen)


def _refill(mapping: dict[Any, Any], items: dict[Any, Any]) -> None:
    for key, item in items.items():  # A Counter's `update` would add.
        mapping[key] = item


def _holds_state(value: Any) -> bool:
    """True of modules, optimisers and the method's objects, but not of files, threads or code."""
    is_pythons = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    is_object = isinstance(getattr(value, "__dict__", None), dict) and not is_pythons
    return is_object or isinstance(value, types.SimpleNamespace)


def _tensor_undo(tensor: Tensor) -> Undo:
    data, requires_grad = tensor.data, tensor.requires_grad
    grad = tensor.grad if tensor.is_leaf else None
    # An expanded tensor cannot be written to, by the method or by us.
    is_writable = not (data.is_sparse or data.is_inference() or 0 in data.stride())
    values = data.clone() if is_writable else None

    def undo() -> None:
        if values is not None:
            tensor.data = data.copy_(values)
        if tensor.is_leaf:
            tensor.requires_grad, tensor.grad = requires_grad, grad

    return undo

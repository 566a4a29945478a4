"""Finding, on a CPU, the operations that would fail on a GPU."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from dgfreq.algorithms.attributes import attributes

# What a tensor on the host gives as its `device`. Torch treats it as the CPU.
_HOST = torch.device("cpu", 0)
# These accept tensors from the host beside those on a GPU.
_ACROSS_DEVICES = {"__getitem__", "__setitem__", "copy_", "index_put_", "expand_as", "view_as"}


class WouldFailOnGPU(Exception):
    """Raised at the operation, so that the traceback leads to its line."""


def _on_host(tensor: Tensor) -> bool:
    return getattr(tensor, "_on_host", False)


def _marked(result: Any, on_host: bool) -> Any:
    for value in tree_leaves(result):
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            value._on_host = on_host  # type: ignore[attr-defined]
    return result


class PretendGPU(TorchFunctionMode):
    """Marks the tensors that would stay on the host if the model were on a GPU."""

    model: Any = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        from_numpy = torch.from_numpy  # It does not come through this mode.
        with self, mock.patch("torch.from_numpy", lambda array: _marked(from_numpy(array), True)):
            yield

    def watch(self, model: nn.Module) -> None:
        """From now on the model is on the GPU, but for the tensors in its plain attributes."""
        moved = {*model.parameters(), *model.buffers()}
        for _, value in attributes(model):
            if isinstance(value, Tensor) and value not in moved and not hasattr(value, "_on_host"):
                _marked(value, True)
        self.model = model

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        if func == Tensor.device.__get__ and _on_host(args[0]):  # type: ignore[attr-defined]
            return _HOST
        result, places = func(*args, **kwargs), [kwargs.get("device")]
        if name in ("to", "type_as", "cpu"):
            places += [_HOST] if name == "cpu" else args[1:]
        places = [place for place in places if isinstance(place, str | torch.device | Tensor)]
        if places:
            on_host = _on_host(places[0]) if isinstance(places[0], Tensor) else places[0] == _HOST
            if tensors and result is tensors[0] and on_host != _on_host(result):
                result = result.clone()
            return _marked(result, on_host)
        on_host = all(map(_on_host, tensors))
        if self.model is not None:
            self._refuse(name, tensors, kwargs.get("generator"))
        return _marked(result, True) if on_host else result

    def _refuse(self, name: str, tensors: list[Tensor], generator: Any) -> None:
        # A single number on the host is allowed anywhere.
        places = {_on_host(t) for t in tensors if t.ndim or not _on_host(t)}
        if len(places) > 1 and name not in _ACROSS_DEVICES:
            raise WouldFailOnGPU(
                f"`{name}` gets a tensor that stayed on the host. Make it with "
                "`device=images.device`, or in `build` with `register_buffer`"
            )
        if generator is not None and generator is self.model._rng and False not in places:
            raise WouldFailOnGPU(f"`{name}` draws from `self.rng` without `device=images.device`")
        if name in ("numpy", "__array__") and False in places:
            raise WouldFailOnGPU("NumPy cannot read a tensor there. Call `.cpu()` first")

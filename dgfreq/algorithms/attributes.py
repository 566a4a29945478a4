"""What a method keeps in its attributes, however deep."""

import collections
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def _parts(value: Any) -> dict[str, Any]:
    if isinstance(value, Tensor | torch.optim.Optimizer | type) or inspect.ismodule(value):
        return {}
    if isinstance(value, Mapping):
        # Other keys have no name that is the same in the next process.
        keys = (key if isinstance(key, str | int) else n for n, key in enumerate(value))
        return {f"[{key!r}]": part for key, part in zip(keys, value.values(), strict=True)}
    if isinstance(value, list | tuple | collections.deque):
        return {f"[{index}]": part for index, part in enumerate(value)}
    named = getattr(value, "__dict__", {})
    if isinstance(value, nn.Module):
        named = {name: part for name, part in named.items() if name not in _OF_EVERY_MODULE}
        named |= value._modules | value._buffers
    return {f".{name}": part for name, part in named.items()}


def attributes(method: object) -> Iterator[tuple[str, Any]]:
    """Each value with its path, such as `critics[0].optimizer`. Short paths come first."""
    visited, queue = {id(method)}, collections.deque([("", method)])
    while queue:
        path, value = queue.popleft()
        for name, part in _parts(value).items():
            yield (path + name).removeprefix("."), part
            if id(part) not in visited:
                visited.add(id(part))
                queue.append((path + name, part))

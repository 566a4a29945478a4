"""DomainBed's names, for the registries."""

import functools
from collections.abc import Callable
from typing import Any

from dgfreq.bridge import checkout
from dgfreq.errors import UserError, suggest

_BASES = {"algorithm": "Algorithm", "dataset": "MultipleDomainDataset"}


def names(kind: str) -> list[str]:
    """The names that the checkout lists. `find` also finds classes that are not listed."""
    if not checkout.locate():
        return []
    module = checkout.module(f"{kind}s")
    listed = getattr(module, f"{kind.upper()}S", [])
    return [name for name in listed if _is_theirs(kind, name)]


def _is_theirs(kind: str, name: str) -> bool:
    module = checkout.module(f"{kind}s")
    cls, base = getattr(module, name, None), getattr(module, _BASES[kind], object)
    if not isinstance(cls, type) or hasattr(cls, "DGFREQ"):
        return False
    is_listed = name in getattr(module, f"{kind.upper()}S", [])
    return is_listed or (issubclass(cls, base) and cls is not base)


def find(kind: str, name: str) -> Any:
    """Our class for DomainBed's algorithm or dataset of that name, or None."""
    return _adapted(kind, name) if checkout.locate() and _is_theirs(kind, name) else None


def command_launcher(name: str) -> Callable[[list[str]], Any]:
    """The function of that name in the checkout's `command_launchers.REGISTRY`."""
    known = checkout.module("command_launchers").REGISTRY if checkout.locate() else {}
    if name not in known:
        hint = suggest(name, {"local", "multi_gpu", "slurm", *known})
        raise UserError(f"Unknown --command_launcher {name!r}. {hint}{checkout.hint()}")
    return known[name]


@functools.cache
def _adapted(kind: str, name: str) -> Any:
    if kind == "algorithm":
        from dgfreq.bridge.their_algorithms import adapt
    else:
        from dgfreq.bridge.their_datasets import adapt  # type: ignore[assignment]
    return adapt(name)

"""DomainBed's names, for the registries."""

import functools
from typing import Any

from dgfreq.bridge import checkout


def names(kind: str) -> list[str]:
    if not checkout.locate():
        return []
    module = checkout.module(f"{kind}s")
    listed = getattr(module, f"{kind.upper()}S")
    return [name for name in listed if not hasattr(getattr(module, name, None), "DGFREQ")]


def find(kind: str, name: str) -> Any:
    """Our class for DomainBed's algorithm or dataset of that name, or None."""
    return _adapted(kind, name) if name in names(kind) else None


@functools.cache
def _adapted(kind: str, name: str) -> Any:
    if kind == "algorithm":
        from dgfreq.bridge.their_algorithms import adapt
    else:
        from dgfreq.bridge.their_datasets import adapt  # type: ignore[assignment]
    return adapt(name)

"""Fast, resumable domain-generalization experiments with frequency-domain methods."""

import importlib
from typing import Any

__version__ = "0.3.0"

_PACKAGES = ("algorithms", "analysis", "bridge", "datasets", "fourier", "metrics", "reporting")


def __getattr__(name: str) -> Any:
    # On demand, so that commands which need no torch start without it.
    if name == "load":
        return importlib.import_module("dgfreq.training.checkpoints").load
    if name == "fit":
        return importlib.import_module("dgfreq.notebook").fit
    if name == "predictions":
        return importlib.import_module("dgfreq.runs.predictions").predictions
    if name in _PACKAGES:
        return importlib.import_module(f"dgfreq.{name}")
    raise AttributeError(f"module 'dgfreq' has no attribute {name!r}")

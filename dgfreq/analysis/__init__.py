"""Frequency-bias diagnostics. See docs/diagnostics.md.

Models are any `nn.Module` from (B, C, H, W) images in [0, 1] to logits. They run in evaluation
mode on their own device, and are left as they were found.
"""

import importlib
from typing import Any

_HOMES = {
    "amplitude_statistics": "spectra",
    "analyze": "report",
    "band_accuracy": "bands",
    "band_variance": "bands",
    "change_rate": "gradients",
    "corruption_error": "robustness",
    "dataset_density": "spectra",
    "fourier_heatmap": "robustness",
    "grad_cam": "features",
    "gradient_spectra": "gradients",
    "hog": "histograms",
    "indicators": "reliance",
    "interclass_variance": "kde",
    "kde_curves": "kde",
    "low_frequency_features": "spectra",
    "part_predictions": "reliance",
    "penultimate_features": "features",
    "phase_reliance": "reliance",
    "rank_correlation": "correlation",
    "tsne": "features",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    # On demand, so that `analyze --help` needs neither torch nor pandas.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

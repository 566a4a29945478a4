"""Frequency-bias diagnostics. See docs/diagnostics.md.

Models are any `nn.Module` from (B, C, H, W) images in [0, 1] to logits. They run in evaluation
mode on their own device, and are left as they were found.
"""

import importlib
from typing import Any

_NAMES_BY_MODULE = {
    "base": "Diagnostic Measure",
    "bench": "Bench benches",
    "catalogue": "Options",
    "diagnostics.bands": "band_accuracy",
    "diagnostics.confusion": "confusion_counts",
    "diagnostics.corruption": "corruption_error",
    "diagnostics.critical_band": "critical_band",
    "diagnostics.density": "amplitude_statistics dataset_density",
    "diagnostics.gradcam": "grad_cam",
    "diagnostics.gradients": "change_rate gradient_spectra",
    "diagnostics.heatmap": "fourier_heatmap",
    "diagnostics.indicators": "indicators rank_correlation",
    "diagnostics.reliance": "part_predictions phase_reliance",
    "diagnostics.shortcuts": "frequency_shortcuts keep_frequencies",
    "diagnostics.suppression": "suppressed_accuracy",
    "diagnostics.tsne": "low_frequency_features tsne",
    "diagnostics.variance": "band_variance hog",
    "kde": "interclass_variance kde_curves",
    "output": "figure",
    "passes": "penultimate_features",
    "report": "analyze",
}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    # On demand, so that `analyze --help` needs neither torch nor pandas.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

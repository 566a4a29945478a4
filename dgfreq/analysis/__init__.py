"""Frequency-bias diagnostics. See docs/diagnostics.md.

Models are any `nn.Module` from (B, C, H, W) images in [0, 1] to logits. They run in evaluation
mode on their own device, and are left as they were found.
"""

import importlib
from typing import Any

_HOMES = {
    "Bench": "bench",
    "Diagnostic": "base",
    "Measure": "base",
    "Options": "catalogue",
    "amplitude_statistics": "diagnostics.amplitude",
    "analyze": "report",
    "band_accuracy": "diagnostics.bands",
    "band_variance": "diagnostics.variance",
    "benches": "bench",
    "change_rate": "diagnostics.change_rate",
    "confusion_counts": "diagnostics.confusion",
    "corruption_error": "diagnostics.corruption",
    "critical_band": "diagnostics.critical_band",
    "dataset_density": "diagnostics.density",
    "figure": "output",
    "fourier_heatmap": "diagnostics.heatmap",
    "frequency_shortcuts": "diagnostics.shortcuts",
    "grad_cam": "diagnostics.gradcam",
    "gradient_spectra": "diagnostics.gradients",
    "hog": "histograms",
    "indicators": "diagnostics.indicators",
    "interclass_variance": "kde",
    "kde_curves": "kde",
    "keep_frequencies": "diagnostics.shortcuts",
    "low_frequency_features": "diagnostics.spectra_tsne",
    "part_predictions": "diagnostics.parts",
    "penultimate_features": "passes",
    "phase_reliance": "diagnostics.reliance",
    "rank_correlation": "diagnostics.indicators",
    "tsne": "diagnostics.tsne",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    # On demand, so that `analyze --help` needs neither torch nor pandas.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

"""Whether a model's frequency bias goes with its accuracy on the unseen domain."""

import math
from typing import Any

import pandas as pd

from dgfreq.reporting.diagnostics import INDICATORS

MIN_MODELS = 5


def rank_correlation(x: Any, y: Any) -> tuple[float, float, float]:
    """Spearman's rho, and the ends of its 95% interval (Bonett and Wright, 2000).

    The interval is NaN for fewer than five points, and so is rho if either side is constant.
    """
    ranks = pd.DataFrame({"x": list(x), "y": list(y)}).dropna().rank()
    count, rho = len(ranks), float(ranks.corr().iloc[0, 1])
    if count < MIN_MODELS or math.isnan(rho):
        return rho if count > 2 else math.nan, math.nan, math.nan
    # A perfect order would give an interval of no width, so use that of one swap from it.
    near = math.copysign(min(abs(rho), 1 - 12 / (count**3 - count)), rho)
    half = 1.96 * math.sqrt((1 + near**2 / 2) / (count - 3))
    low, high = (math.tanh(math.atanh(near) + side * half) for side in (-1, 1))
    return rho, min(low, rho), max(high, rho)


def correlations(models: pd.DataFrame) -> pd.DataFrame:
    """From `indicators.csv`, within each target, since domains differ far more than models."""
    rows = [
        (*key, name, own[name].count(), *rank_correlation(own[name], own["target_accuracy"]))
        for key, own in models.groupby(["dataset", "target"], sort=False)
        for name in INDICATORS
    ]
    return pd.DataFrame(
        rows, columns=["dataset", "target", "indicator", "models", "rho", "low", "high"]
    )

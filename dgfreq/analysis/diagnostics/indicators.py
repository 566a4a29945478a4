"""Four numbers that describe a model, against its accuracy on the target."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic
from dgfreq.analysis.bench import Bench
from dgfreq.analysis.diagnostics.bands import band_accuracy
from dgfreq.analysis.diagnostics.gradients import gradient_spectra
from dgfreq.analysis.diagnostics.reliance import phase_reliance
from dgfreq.analysis.inputs import (
    Images,
)
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting import style
from dgfreq.reporting.diagnostics import INDICATOR_TERMS, INDICATORS
from dgfreq.reporting.sheet import Sheet

MIN_MODELS = 5


def indicators(
    model: nn.Module, images: Images, labels: Any, batch_size: int | None = None
) -> dict[str, float]:
    """Four numbers that describe a model.

    `low_reliance` and `high_reliance` are the band's accuracy, averaged over the default radii,
    and `phase_reliance` the accuracy with another class's amplitude; each as a share of the clean
    accuracy. `gradient_centroid` is the gradient spectrum's mean frequency, in cycles per pixel.
    """
    clean, swapped = phase_reliance(model, images, labels, (0, 1), batch_size=batch_size)["phase"]
    bands = (
        band_accuracy(model, images, labels, batch_size=batch_size)
        .groupby("band")["accuracy"]
        .mean()
    )
    spectrum = gradient_spectra(model, images, labels, batch_size)
    centroid = (spectrum["ring"] * spectrum["mean"]).sum() / (spectrum["mean"].sum() or math.nan)
    clean = clean or math.nan
    return {
        "low_reliance": bands["low"] / clean,
        "high_reliance": bands["high"] / clean,
        "gradient_centroid": centroid / images.shape[-2],
        "phase_reliance": swapped / clean,
    }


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
    """Correlate indicators with accuracy within each target, since targets differ so much."""
    rows = [
        (*key, name, own[name].count(), *rank_correlation(own[name], own["target_accuracy"]))
        for key, own in models.groupby(["dataset", "target"], sort=False)
        for name in INDICATORS
    ]
    return pd.DataFrame(
        rows, columns=["dataset", "target", "indicator", "models", "rho", "low", "high"]
    )


@DIAGNOSTICS.register
class BiasIndicators(Diagnostic):
    NAME, TITLE = "indicators", "Frequency bias against target accuracy"
    NEEDS = "runs, so give --input_dir, and validation images of two classes or more"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        if not bench.subject.run or len((own := bench.sources()).labels.unique()) < 2:
            return None
        return pd.DataFrame([indicators(bench.model, own, own.labels)]).assign(images=len(own))

    def other_tables(self, table: pd.DataFrame) -> Mapping[str, pd.DataFrame]:
        return {"correlations": correlations(table)}

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet | str:
        models = table.groupby("target")["run"].transform("size")
        if models.max() < MIN_MODELS:
            return (
                f"A correlation with accuracy needs {MIN_MODELS} models on one target, and there "
                f"{'is' if models.max() == 1 else 'are'} {models.max()}. The first table has their "
                "indicators."
            )
        sheet, table = Sheet(), table[models >= MIN_MODELS]
        for target, own in table.groupby("target", sort=False):
            for key, name in INDICATORS.items():
                rho, low, high = rank_correlation(own[key], own["target_accuracy"])
                title = (
                    "no correlation can be computed"
                    if np.isnan(low)
                    else f"ρ = {rho:.2f} [{low:.2f}, {high:.2f}]"
                )
                panel = sheet.panel(f"target {target}\n{title}", name, "Target accuracy (%)")
                for label, row in own.groupby("algorithm", sort=False):
                    look = {
                        "color": colours[str(label)],
                        "marker": style.marker(str(label), colours),
                    }
                    panel.scatter(row[key], 100 * row["target_accuracy"], 16, **look)
                panel.locator_params(axis="x", nbins=3)
        sheet.name_colours(table["algorithm"], colours)
        panels.note_sample(sheet, table, "each")
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        terms = " ".join(f"{name} is {INDICATOR_TERMS[name]}." for name in INDICATORS.values())
        return (
            "Each point is a model, described on source validation images and scored on its "
            "target. ρ is Spearman's correlation, with a 95% interval: one that spans 0 shows no "
            f"relation. {terms}"
        )

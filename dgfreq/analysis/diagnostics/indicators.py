"""Four numbers that describe a model, against its accuracy on the target."""

import math
from collections.abc import Iterator, Mapping
from statistics import NormalDist
from typing import Any

import pandas as pd
from torch import nn

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic, Measure, share_of_clean, without_guessers
from dgfreq.analysis.bench import Bench
from dgfreq.analysis.diagnostics.bands import band_accuracy
from dgfreq.analysis.diagnostics.gradients import gradient_spectra
from dgfreq.analysis.diagnostics.reliance import phase_reliance
from dgfreq.analysis.passes import Images
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting import style
from dgfreq.reporting.diagnostics import INDICATORS
from dgfreq.reporting.marks import listed
from dgfreq.reporting.sheet import Sheet
from dgfreq.reporting.significance import RISK

MIN_MODELS = 5
_KEEPS = "{model} keeps {value} of its accuracy "
_PHRASES = {
    "low_reliance": _KEEPS + "with only the low frequencies",
    "high_reliance": _KEEPS + "with only the high frequencies",
    "phase_reliance": _KEEPS + "when images keep their phase and take another class's amplitude",
}


def indicators(
    model: nn.Module, images: Images, labels: Any, batch_size: int | None = None
) -> dict[str, float]:
    """Four numbers that describe a model.

    `low_reliance` and `high_reliance` are the band's accuracy, averaged over the default radii,
    and `phase_reliance` the accuracy with another class's amplitude; each as a share of the clean
    accuracy. `gradient_centroid` is the gradient spectrum's mean frequency, in cycles per pixel.
    """
    clean, swapped = phase_reliance(model, images, labels, (0, 1), batch_size=batch_size)["phase"]
    bands = band_accuracy(model, images, labels, batch_size=batch_size).groupby("band")["accuracy"]
    spectrum = gradient_spectra(model, images, labels, batch_size)
    centroid = (spectrum["ring"] * spectrum["mean"]).sum() / (spectrum["mean"].sum() or math.nan)
    clean = clean or math.nan
    return {
        "low_reliance": bands.mean()["low"] / clean,
        "high_reliance": bands.mean()["high"] / clean,
        "gradient_centroid": centroid / images.shape[-2],
        "phase_reliance": swapped / clean,
    }


def rank_correlation(x: Any, y: Any, comparisons: int = 1) -> tuple[float, float, float]:
    """Spearman's rho, and the ends of its 95% interval (Bonett and Wright, 2000).

    The interval is NaN for fewer than five points, and so is rho if either side is constant. It
    is widened to allow for that many `comparisons`.
    """
    ranks = pd.DataFrame({"x": list(x), "y": list(y)}).dropna().rank()
    count, rho = len(ranks), float(ranks.corr().iloc[0, 1])
    if count < MIN_MODELS or math.isnan(rho):
        return rho if count > 2 else math.nan, math.nan, math.nan
    # Half a swap nearer to 0, as a correction for continuity. A perfect order then has a width.
    near = math.copysign(max(0, abs(rho) - 6 / (count**3 - count)), rho)
    errors = NormalDist().inv_cdf(1 - RISK / 2 / comparisons)
    half = errors * math.sqrt((1 + near**2 / 2) / (count - 3))
    low, high = (math.tanh(math.atanh(near) + side * half) for side in (-1, 1))
    return rho, min(low, rho), max(high, rho)


def _over_targets(models: pd.DataFrame) -> pd.DataFrame:
    """A row for each seed of each algorithm, as in the table of accuracy.

    Targets differ so much that each one's mean is taken out first, in case a seed lacks some.
    """
    values = models[[*INDICATORS, "target_accuracy"]]
    values = values - values.groupby(models["target"]).transform("mean") + values.mean()
    draw = models.groupby(["algorithm", "trial", "target"]).cumcount()  # With --runs all.
    seeds = values.groupby([models["algorithm"], models["trial"], draw], sort=False)
    return seeds.mean().round(12).reset_index()


def correlations(models: pd.DataFrame) -> pd.DataFrame:
    """Each indicator against accuracy: over all targets, which the report tests, and in each."""
    rows = []
    for dataset, table in models.groupby("dataset", sort=False):
        for target, points in [("all", _over_targets(table)), *table.groupby("target", sort=False)]:
            for name in INDICATORS:
                found = rank_correlation(points[name], points["target_accuracy"], len(INDICATORS))
                rows.append((dataset, target, name, points[name].count(), *found))
    columns = ["dataset", "target", "indicator", "models", "rho", "low", "high"]
    return pd.DataFrame(rows, columns=columns)


def _tested(models: pd.DataFrame) -> pd.DataFrame:
    """The correlations over all targets that have an interval. A given model has no target."""
    if "target_accuracy" not in models:
        return pd.DataFrame()
    return correlations(models.assign(dataset=""))[: len(INDICATORS)].dropna(subset="low")


def _interval(row: Any) -> str:
    return f"ρ = {row.rho:.2f} [{row.low:.2f}, {row.high:.2f}]"


@DIAGNOSTICS.register
class BiasIndicators(Diagnostic):
    NAME, TITLE = "indicators", "Frequency bias against accuracy"
    NEEDS = "checkpoints, and validation images of two classes or more"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        if len((images := bench.sources()).labels.unique()) < 2:
            return None
        values = indicators(bench.model, images, images.labels)
        return pd.DataFrame([values | images.clean_and_chance() | {"images": len(images)}])

    def other_tables(self, table: pd.DataFrame) -> Mapping[str, pd.DataFrame]:
        return {"correlations": correlations(table)} if "target_accuracy" in table else {}

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet | str:
        if not len(tested := _tested(table)):
            return (
                "Does frequency bias go with accuracy on unseen domains? To tell needs "
                f"{MIN_MODELS} models that differ in both, such as three seeds of two algorithms."
            )
        sheet, points = Sheet(), _over_targets(table)
        for row in tested.itertuples():
            name = INDICATORS[key := str(row.indicator)]
            name, scale = (f"{name} (%)", 100) if key in _PHRASES else (name, 1)
            panel = sheet.panel(_interval(row), name, "Target accuracy (%)")
            for label, seeds in points.groupby("algorithm", sort=False):
                look = style.look(label, colours)
                panel.scatter(scale * seeds[key], 100 * seeds["target_accuracy"], 16, **look)
            panel.locator_params(axis="x", nbins=3)
        sheet.name_colours(table["algorithm"], colours)
        panels.note_sample(sheet, table, "each")
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "Does frequency bias go with accuracy on unseen domains? Each point is one seed of an "
            "algorithm, averaged over the targets. Its bias is measured on source validation "
            "images. ρ is the rank correlation, from -1 to 1, with its interval: a relation is "
            "clear only if that excludes 0."
        )

    def summary(self, table: pd.DataFrame) -> Iterator[Measure | str]:
        models = without_guessers(table)
        if guessers := sorted(set(table["algorithm"]) - set(models["algorithm"])):
            yield f"{listed(guessers, ', ')}: not clearly above chance, and so not compared."
        for key, phrase in _PHRASES.items():
            shares = share_of_clean(models, models[key] * models["clean_accuracy"])
            yield Measure(phrase, shares, INDICATORS[key])
        phrase = "The frequencies to which {model} responds average {value} cycles per pixel"
        centroids = models.assign(value=models["gradient_centroid"], variance=math.nan)
        yield Measure(phrase, centroids, INDICATORS["gradient_centroid"], is_share=False)

        if guessers or not len(tested := _tested(table)):
            return
        among = f"among the {tested['models'].max()} seeds of all algorithms"
        for row in (clear := tested.query("low > 0 or high < 0")).itertuples():
            yield (
                f"{INDICATORS[str(row.indicator)]} goes with accuracy on the target, {among}: "
                f"{_interval(row)}. That need not be its cause."
            )
        if not len(clear):
            yield f"No measure of frequency bias clearly goes with accuracy, {among}."

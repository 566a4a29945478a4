"""The band of frequencies in which noise harms a model most."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic
from dgfreq.analysis.bench import Bench
from dgfreq.analysis.passes import Images, as_labels, clean_predictions, outputs_of, share
from dgfreq.fourier import band_pass
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet

# The noise's standard deviations, in an image's range of 0 to 1. Each is twice the one before.
STRENGTHS = (0.02, 0.04, 0.08, 0.16, 0.32)
_FULL_WIDTH = 2 * math.sqrt(2 * math.log(2))
# Below these, a model is guessing, and two octaves harm it alike.
_LEAST_KAPPA, _LEAST_GAP = 0.1, 0.25


def _kappa(predicted: Tensor, labels: Tensor) -> float:
    """Cohen's kappa: 1 if all are right, and 0 for a model that guesses or names one class."""
    size = int(max(predicted.max(), labels.max())) + 1
    agreeing = int(predicted.bincount(minlength=size) @ labels.bincount(minlength=size))
    chance = agreeing / len(labels) ** 2
    return (share(predicted == labels) - chance) / (1 - chance) if chance < 1 else 0.0


def _band(frequencies: np.ndarray, sensitivities: np.ndarray, gap: float) -> dict[str, Any]:
    """Where the peak lies. Octaves within `gap` of it cannot be told from it."""
    from scipy.optimize import least_squares

    band = {"peak": "none", "centre": math.nan, "width": math.nan}
    best, is_lower = sensitivities.argmax(), sensitivities < sensitivities.max() - gap
    if best == 0 and is_lower[-1]:
        return band | {"peak": "lowest"}
    if best == len(frequencies) - 1 and is_lower[0]:
        return band | {"peak": "highest"}
    if not (is_lower[0] and is_lower[-1]):
        return band
    octaves = np.log2(frequencies)

    def misfit(guess: np.ndarray) -> np.ndarray:
        height, centre, width = guess
        curve = height * np.exp(-0.5 * ((octaves - centre) * _FULL_WIDTH / width) ** 2)
        return curve - sensitivities

    # Noise that is an octave wide cannot show a narrower band.
    bounds = (0, octaves[0], 1), (np.inf, octaves[-1], 2 * len(octaves))
    fit = least_squares(misfit, (sensitivities.max(), octaves[best], 2), bounds=bounds).x
    # A value at its bound says only that the fit has stopped there.
    _, centre, width = np.where(np.isclose(fit, bounds, atol=0.01).any(0), math.nan, fit)
    return band if math.isnan(centre) else {"peak": "inside", "centre": 2**centre, "width": width}


def critical_band(
    model: nn.Module, images: Images, labels: Any, seed: int = 0, batch_size: int | None = None
) -> pd.DataFrame:
    """Add grey noise of one octave at a time, at five strengths (Subramanian et al., 2023).

    Returns a row per octave: low, high, frequency (its middle, which at 224 px is the authors'
    1.75 to 112) and sensitivity. That is the share of the accuracy above chance that is lost,
    summed over the strengths: so 1 more for each halving of the noise that breaks the model.

    `peak` is "lowest", "inside" or "highest" among the octaves, or "none" if no octave stands out
    or the model is guessing. Only a peak inside has a `centre` (cycles per image) and, if it is
    over an octave wide, a `width` (octaves). They are of the Gaussian through the sensitivities.
    """
    labels, size = as_labels(labels, images), images.shape[-2]
    middles = size / 2 ** np.arange(min(7, int(math.log2(size / 1.75))), 0, -1)
    table = pd.DataFrame({"low": middles / 2**0.5, "high": middles * 2**0.5, "frequency": middles})

    def noisy(middle: float, strength: float, index: np.ndarray, batch: Tensor) -> Tensor:
        # A generator for each image, so that the batch size changes nothing.
        draws = (np.random.default_rng([seed, number]) for number in index)
        white = np.stack([rng.standard_normal((1, *batch.shape[2:]), np.float32) for rng in draws])
        noise = band_pass(torch.from_numpy(white).to(batch), middle / 2**0.5, middle * 2**0.5)
        return batch + strength * noise / noise.std((1, 2, 3), keepdim=True)

    def lost(middle: float, strength: float) -> float:
        view = functools.partial(noisy, middle, strength)
        predicted = outputs_of(model, images, view, None, batch_size).predicted
        return 1 - _kappa(predicted, labels) / clean

    clean = _kappa(clean_predictions(model, images, batch_size), labels)
    # Three standard errors of a share. On few images, a model that guesses can be lucky.
    luck = 1.5 / math.sqrt(len(labels))
    if clean < max(_LEAST_KAPPA, luck):
        return table.assign(sensitivity=math.nan, peak="none", centre=math.nan, width=math.nan)
    losses = np.array([[lost(middle, strength) for strength in STRENGTHS] for middle in middles])
    sensitivities = losses.sum(1).clip(0, len(STRENGTHS))
    band = _band(middles, sensitivities, max(_LEAST_GAP, 2 * luck / clean))
    return table.assign(sensitivity=sensitivities, **band)


def _models(table: pd.DataFrame) -> pd.DataFrame:
    return table.drop_duplicates(["algorithm", "run", "domain"])


@DIAGNOSTICS.register
class CriticalBand(Diagnostic):
    NAME, TITLE = "critical_band", "Critical band"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        samples = bench.targets(share=0.25)
        return bench.each(samples, lambda images: critical_band(bench.model, images, images.labels))

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet | str:
        if not len(drawn := table.dropna(subset="sensitivity")):
            return "Every model is guessing on these images, so noise has nothing to take away."
        quantities = {"Sensitivity": drawn.assign(value=drawn["sensitivity"])}
        x = "frequency", panels.FREQUENCY
        sheet, lines = panels.lines_by_target(drawn, colours, *x, quantities)
        for panel, _ in lines:
            panel.set_ylim(-0.1, 1.1 * max(1, drawn["sensitivity"].max()))
        if len(fits := _models(table).dropna(subset="centre")):
            centres = fits.pivot_table("centre", "target", "algorithm", "median", sort=False)
            title = f"Peaks inside the range\nmedian {fits['centre'].median():.1f}"
            panels.dot_panel(sheet, title, "Centre (cycles per image)", centres, colours)
        for panel in sheet.axes:
            panels.log_frequencies(panel, sorted(table["frequency"].unique()))
        if len(drawn) < len(table):
            sheet.note("Models that are guessing on these images are left out.")
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "At which frequencies does noise harm a model most? Noise of one octave is added at "
            f"{len(STRENGTHS)} strengths, from a deviation of {STRENGTHS[0]} to {STRENGTHS[-1]} of "
            "the pixels' range. Sensitivity is about the number of strengths that break the model, "
            "and the critical band lies around its peak. A curve that is highest at one end may "
            "peak beyond it."
        )

    def summary(self, table: pd.DataFrame) -> Iterator[str]:
        """Where the peak lies, if most models agree."""
        models, frequencies = _models(table), table["frequency"]
        for peak, alike in models.groupby("peak"):
            place = {
                "lowest": f"at or below the lowest band measured, {frequencies.min():g}",
                "inside": f"in a band that is centred at about {alike['centre'].median():.1f}",
                "highest": f"at or above the highest band measured, {frequencies.max():g}",
            }.get(str(peak))
            if place and len(alike) > len(models) / 2:
                cases = f", in {len(alike)} of {len(models)} cases" if len(models) > 1 else ""
                yield f"Noise harms most {place} cycles per image{cases}."

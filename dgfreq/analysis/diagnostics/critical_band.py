"""The centre and width of the band of frequencies that a model listens to."""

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
from dgfreq.analysis.inputs import (
    Images,
    as_labels,
)
from dgfreq.analysis.passes import (
    clean_outputs,
    outputs_on,
    share,
)
from dgfreq.fourier import band_pass
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting import style
from dgfreq.reporting.sheet import Sheet

# The noise's standard deviations, in an image's range of 0 to 1. Each is twice the one before.
STRENGTHS = (0.02, 0.04, 0.08, 0.16, 0.32)
_FULL_WIDTH = 2 * math.sqrt(2 * math.log(2))
# Below these, a model is guessing, and a band of noise has done nothing.
_LEAST_KAPPA, _LEAST_SENSITIVITY = 0.1, 0.25


def _kappa(predicted: Tensor, labels: Tensor) -> float:
    """Cohen's kappa: 1 if all are right, and 0 for a model that guesses or names one class."""
    size = int(max(predicted.max(), labels.max())) + 1
    chance = (
        int(predicted.bincount(minlength=size) @ labels.bincount(minlength=size)) / len(labels) ** 2
    )
    return (share(predicted == labels) - chance) / (1 - chance) if chance < 1 else 0.0


def _fit(centres: np.ndarray, sensitivities: np.ndarray) -> tuple[float, float]:
    """A Gaussian over octaves: its centre in cycles per image, and its width at half height."""
    from scipy.optimize import least_squares

    if not sensitivities.max() >= _LEAST_SENSITIVITY or len(centres) < 3:
        return math.nan, math.nan
    octaves = np.log2(centres)

    def misfit(guess: np.ndarray) -> np.ndarray:
        height, centre, width = guess
        return (
            height * np.exp(-0.5 * ((octaves - centre) * _FULL_WIDTH / width) ** 2) - sensitivities
        )

    start = sensitivities.max(), octaves[sensitivities.argmax()], 2
    # Noise that is an octave wide cannot show a narrower band.
    bounds = (0, octaves[0] - 0.5, 1), (np.inf, octaves[-1] + 0.5, 2 * len(octaves))
    _, centre, width = least_squares(misfit, start, bounds=bounds).x
    is_flat = width > 0.99 * 2 * len(octaves)
    # A slow rise towards the first or last octave has no peak, so its fit stops at the bound.
    is_slope = width > 2.5 and not octaves[0] - 0.49 < centre < octaves[-1] + 0.49
    return (math.nan, math.nan) if is_flat or is_slope else (2**centre, width)


def critical_band(
    model: nn.Module, images: Images, labels: Any, seed: int = 0, batch_size: int | None = None
) -> pd.DataFrame:
    """Add grey noise of one octave at a time, at five strengths (Subramanian et al., 2023).

    Returns a row per octave: low, high, frequency (its middle) and sensitivity. That is the share
    of the accuracy above chance that is lost, summed over the strengths: so 1 more for each halving
    of the noise that breaks the model. `centre` (cycles per image) and `width` (octaves) describe
    the Gaussian through those, and are NaN if no octave stands out or the model is guessing.

    The authors lower the images' contrast, so that no noise is clipped. Here nothing is clipped,
    and the images stay as the model knows them.
    """
    labels, size = as_labels(labels, images), images.shape[-2]
    highs = size / 2 ** np.arange(min(7, int(math.log2(size)) - 1), 0, -1)

    def noisy(index: slice, batch: Tensor) -> Iterator[Tensor]:
        # A generator for each image, so that the batch size changes nothing.
        draws = (np.random.default_rng([seed, index.start + n]) for n in range(len(batch)))
        white = np.stack([rng.standard_normal((1, *batch.shape[2:]), np.float32) for rng in draws])
        for high in highs:
            noise = band_pass(torch.from_numpy(white).to(batch), high / 2, high)
            noise /= noise.std((1, 2, 3), keepdim=True)
            yield from (batch + strength * noise for strength in STRENGTHS)

    clean = _kappa(clean_outputs(model, images, batch_size).predicted, labels)
    sensitivities = np.full(len(highs), math.nan)
    # On few images, a model that guesses can be lucky.
    if clean >= max(_LEAST_KAPPA, 1.5 / math.sqrt(len(labels))):
        names = [None] * len(highs) * len(STRENGTHS)
        kept = [
            _kappa(own.predicted, labels) / clean
            for own in outputs_on(model, images, names, noisy, batch_size)
        ]
        sensitivities = (1 - np.reshape(kept, (len(highs), -1))).sum(1).clip(0, len(STRENGTHS))
    middles = highs / math.sqrt(2)
    centre, width = _fit(middles, sensitivities)
    table = {"low": highs / 2, "high": highs, "frequency": middles, "sensitivity": sensitivities}
    return pd.DataFrame(table).assign(centre=centre, width=width)


def _bands(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each algorithm's models that have a band, a row each."""
    models = table.drop_duplicates(["algorithm", "run", "domain"]).dropna(subset="centre")
    return ((str(label), own) for label, own in models.groupby("algorithm", sort=False))


@DIAGNOSTICS.register
class CriticalBand(Diagnostic):
    NAME, TITLE, PASSES = "critical_band", "Critical band", 2

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        return bench.each(
            bench.targets(share=0.25), lambda x: critical_band(bench.model, x, x.labels)
        )

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet | str:
        if not len(drawn := table.dropna(subset="sensitivity")):
            return "Every model is guessing on these images, so noise has nothing to take away."
        quantities = {"Sensitivity": drawn.assign(value=drawn["sensitivity"])}
        sheet, lines = panels.lines_by_target(
            drawn, colours, "frequency", panels.FREQUENCY, quantities
        )
        panels_drawn = [axes for axes, _ in lines]
        if drawn["centre"].isna().any():
            sheet.note("A model whose sensitivity is flat, or only rises or falls, has no band.")
        if drawn["centre"].notna().any():
            panel = sheet.panel("Each model's band", "Centre (cycles per image)", "Width (octaves)")
            for label, own in _bands(table):
                look = {"color": colours[label], "marker": style.marker(label, colours)}
                panel.scatter(own["centre"], own["width"], 16, **look)
            panel.set_ylim(bottom=0)
            panels_drawn.append(panel)
        for axes in panels_drawn:
            axes.set_xscale("log", base=2)
            axes.set_xlim(table["low"].min(), table["high"].max())
            axes.xaxis.set_major_formatter("{x:g}")
        for axes, _ in lines:
            axes.set_ylim(-0.1, 1.1 * max(1, drawn["sensitivity"].max()))
        if len(drawn) < len(table):
            sheet.note("Models that are guessing on these images are left out.")
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            f"Noise of one octave is added at {len(STRENGTHS)} strengths, from a deviation of "
            f"{STRENGTHS[0]} to {STRENGTHS[-1]} of the pixels' range. Sensitivity is about the "
            "number of strengths that break the model. Its band is the Gaussian through its "
            "sensitivities, and its width is taken at half its height."
        )

    def summary(self, table: pd.DataFrame) -> Iterator[str]:
        # One model's fit has no uncertainty to go by.
        if (
            len(models := [own for _, own in _bands(table)])
            and len(every := pd.concat(models)) >= 3
        ):
            (low, middle, high), width = every["centre"].quantile([0, 0.5, 1]), every["width"]
            yield (
                f"On {table['dataset'].iloc[0]}, the band that the models listen to is centred at "
                f"{middle:.1f} cycles per image and {width.median():.1f} octaves wide. These are "
                f"medians of {len(every)} fits, which range from {low:.1f} to {high:.1f} cycles "
                f"and from {width.min():.1f} to {width.max():.1f} octaves."
            )

"""The centroid and spread of the images' amplitudes and frequencies, by domain."""

import pandas as pd
import torch
from torch import Tensor

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic
from dgfreq.analysis.bench import Bench
from dgfreq.analysis.inputs import (
    Images,
    per_image,
)
from dgfreq.fourier import radius_grid
from dgfreq.fourier.amplitude import centred_amplitude
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet, wrapped

_PERCENTS = {"whislo": 5, "q1": 25, "med": 50, "q3": 75, "whishi": 95}


def amplitude_statistics(
    images: Images, mode: str = "amplitude", batch_size: int | None = None
) -> pd.DataFrame:
    """Each image's power-weighted centroid and spread.

    "amplitude" takes them of the amplitude itself, as Hu et al. print it, so DC dominates.
    "radial" takes them of the frequency in cycles per image, without DC.
    """
    if mode not in ("amplitude", "radial"):
        raise ValueError(f"The mode must be 'amplitude' or 'radial', not {mode!r}.")
    radius = radius_grid(*images.shape[-2:]).flatten()

    def moments(batch: Tensor) -> Tensor:
        amplitude = centred_amplitude(batch.double()).flatten(1)
        value, power = amplitude, amplitude.square()
        floor = 1e-20 * power.sum(1, keepdim=True)  # Below this is round-off.
        if mode == "radial":
            value = radius.to(batch.device)
            power = power * (value > 0)
        total = power.sum(1, keepdim=True)
        weight = torch.where(total > floor, power / total, 0)
        centroid = (weight * value).sum(1, keepdim=True)
        return torch.cat(
            [centroid, (weight * (value - centroid) ** 2).sum(1, keepdim=True).sqrt()], 1
        )

    return pd.DataFrame(
        per_image(moments, images, batch_size).numpy(), columns=["centroid", "spread"]
    )


def _percentiles(images: Images) -> pd.DataFrame:
    rows = [
        {"statistic": name, "mode": mode}
        | {f"p{percent}": values.quantile(percent / 100) for percent in _PERCENTS.values()}
        for mode in ("amplitude", "radial")
        for name, values in amplitude_statistics(images, mode).items()
    ]
    return pd.DataFrame(rows)


@DIAGNOSTICS.register
class Amplitude(Diagnostic):
    NAME, TITLE, OF = "amplitude", "Amplitude statistics", "data"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        return bench.each(bench.domains(), _percentiles)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        sheet = Sheet(height=round(max(2.0, 1 + 0.2 * table["domain"].nunique()), 1))
        for (mode, statistic), own in table.groupby(["mode", "statistic"]):
            what, unit = (
                ("amplitude", "Amplitude")
                if mode == "amplitude"
                else ("frequency", "Cycles per image")
            )
            panel = sheet.panel(
                f"{str(statistic).title()} of the {what}", unit, margins=(1.0, 0.46, 0.2)
            )
            for place, row in enumerate(own.itertuples()):
                panel.plot([row.p5, row.p95], [place] * 2, color="grey", lw=1)
                panel.plot(
                    [row.p25, row.p75], [place] * 2, color="#0072B2", lw=6, solid_capstyle="butt"
                )
                panel.plot(row.p50, place, "|", color="#D55E00", ms=11, mew=2)
            panel.set_yticks(range(len(own)), [wrapped(name, 13, 1) for name in own["domain"]])
            panel.set_ylim(len(own) - 0.5, -0.5)
            panel.locator_params(axis="x", nbins=3)
        panels.note_sample(sheet, table)
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "Each image's centroid (mean) and spread (deviation), weighted by power. Those of the "
            "amplitude mostly reflect brightness, and those of the frequency how fine the detail "
            "is. Bars span the middle half of the images, around the median, and lines 5% to 95%."
        )

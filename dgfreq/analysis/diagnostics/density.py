"""The data's own spectra: their density, and the centroid and spread of their amplitudes."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic
from dgfreq.analysis.bench import Bench, Sample
from dgfreq.analysis.passes import Images, per_image
from dgfreq.fourier import radius_grid, ring_numbers, spectral_density
from dgfreq.fourier.amplitude import centred_amplitude
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting import style
from dgfreq.reporting.sheet import Sheet, wrapped

_PERCENTS = (5, 25, 50, 75, 95)
_UNITS = {"amplitude": ("amplitude", "Amplitude"), "radial": ("frequency", "Cycles per image")}


def dataset_density(
    images: Images, groups: Any = None, preset: str = "image", batch_size: int | None = None
) -> pd.DataFrame:
    """The spectral density of all images, or of each group if (N,) `groups` are given.

    The columns are group, ring, mean and std.
    """
    curves = per_image(lambda x: spectral_density(x, preset), images, batch_size).double().numpy()
    groups = np.full(len(curves), "all") if groups is None else np.asarray(groups)
    rings = ring_numbers(images.shape[-2], images.shape[-1], preset)
    parts = ((group, curves[groups == group]) for group in np.unique(groups))
    frames = (
        pd.DataFrame({"group": group, "ring": rings, "mean": part.mean(0), "std": part.std(0)})
        for group, part in parts
    )
    return pd.concat(frames, ignore_index=True)


@DIAGNOSTICS.register
class Density(Diagnostic):
    NAME, TITLE, OF = "density", "Spectral density of the data", "data"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        def of(images: Sample) -> pd.DataFrame:
            whole = dataset_density(images).assign(by="domain", count=len(images))
            if not any(images.classes):
                return whole
            by_class = dataset_density(images, images.classes)
            counts = by_class["group"].map(pd.Series(images.classes).value_counts())
            return pd.concat([whole, by_class.assign(by="class", count=counts)])

        return bench.each(bench.domains(), of)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        if "by" not in table:
            table = table.assign(by="class", count=1)
        names = table["domain"].where(table["by"] == "domain", table["group"]).astype(str)
        # A domain and a class may share a name.
        names = names.where(table["by"] == "class", "domain " + names)
        colours = panels.categories(names[table["by"] == "domain"].tolist() + sorted(set(names)))
        sheet = Sheet()
        for by, part in table.groupby("by", sort=False):
            panel = sheet.panel(f"By {by}", panels.FREQUENCY, "Scaled log amplitude")
            for name, rows in part.groupby(names, sort=False):
                weights = rows["count"] / rows.groupby("ring")["count"].transform("sum")
                mean = (rows["mean"] * weights).groupby(rows["ring"]).sum()
                look = style.look(name, colours)
                panel.plot(mean.index, mean, lw=1, ms=3, markevery=max(1, len(mean) // 4), **look)
        domains = [name for name in colours if name in set(names[table["by"] == "domain"])]
        sheet.name_colours(colours if len(colours) <= len(style.PALETTE) else domains, colours)
        panels.note_sample(sheet, table)
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "How much coarse and how much fine detail do the images hold? This is their mean log "
            "amplitude by frequency, with each image's curve scaled to [0, 1]. Domains whose "
            "curves part differ in texture."
        )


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
        spread = (weight * (value - centroid) ** 2).sum(1, keepdim=True).sqrt()
        return torch.cat([centroid, spread], 1)

    values = per_image(moments, images, batch_size).numpy()
    return pd.DataFrame(values, columns=["centroid", "spread"])


def _percentiles(images: Images) -> pd.DataFrame:
    rows = [
        {"statistic": name, "mode": mode}
        | {f"p{percent}": values.quantile(percent / 100) for percent in _PERCENTS}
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
        for (mode, statistic), rows in table.groupby(["mode", "statistic"]):
            what, unit = _UNITS[str(mode)]
            title = f"{str(statistic).title()} of the {what}"
            panel = sheet.panel(title, unit, margins=(1.0, 0.46, 0.2))
            for place, row in enumerate(rows.itertuples()):
                panel.plot([row.p5, row.p95], [place] * 2, color="grey", lw=1)
                panel.plot(
                    [row.p25, row.p75], [place] * 2, color="#0072B2", lw=6, solid_capstyle="butt"
                )
                panel.plot(row.p50, place, "|", color="#D55E00", ms=11, mew=2)
            panel.set_yticks(range(len(rows)), [wrapped(name, 13, 1) for name in rows["domain"]])
            panel.set_ylim(len(rows) - 0.5, -0.5)
            panel.locator_params(axis="x", nbins=3)
        panels.note_sample(sheet, table)
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "Do the domains differ in brightness or in how fine their detail is? These are each "
            "image's centroid (mean) and spread (deviation), weighted by power. Those of the "
            "amplitude mostly reflect brightness, and those of the frequency the detail. Bars span "
            "the middle half of the images, around the median, and lines 5% to 95%."
        )

"""The spectral density of the data, by domain and by class."""

from typing import Any

import numpy as np
import pandas as pd

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic
from dgfreq.analysis.bench import Bench, Sample
from dgfreq.analysis.inputs import (
    Images,
    per_image,
)
from dgfreq.fourier import ring_numbers, spectral_density
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting import style
from dgfreq.reporting.sheet import Sheet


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
        pd.DataFrame({"group": group, "ring": rings, "mean": own.mean(0), "std": own.std(0)})
        for group, own in parts
    )
    return pd.concat(frames, ignore_index=True)


@DIAGNOSTICS.register
class Density(Diagnostic):
    NAME, TITLE, OF = "density", "Spectral density of the data", "data"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        def of(own: Sample) -> pd.DataFrame:
            whole = dataset_density(own).assign(by="domain", count=len(own))
            if not any(own.classes):
                return whole
            by_class, counts = (
                dataset_density(own, own.classes),
                pd.Series(own.classes).value_counts(),
            )
            return pd.concat(
                [whole, by_class.assign(by="class", count=by_class["group"].map(counts))]
            )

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
            for name, own in part.groupby(names, sort=False):
                weights = own["count"] / own.groupby("ring")["count"].transform("sum")
                mean = (own["mean"] * weights).groupby(own["ring"]).sum()
                look = {"color": colours[str(name)], "marker": style.marker(str(name), colours)}
                panel.plot(mean.index, mean, lw=1, ms=3, markevery=max(1, len(mean) // 4), **look)
        domains = [name for name in colours if name in set(names[table["by"] == "domain"])]
        sheet.name_colours(colours if len(colours) <= len(style.PALETTE) else domains, colours)
        panels.note_sample(sheet, table)
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "The images' mean log amplitude by frequency, with each image's curve scaled to [0, "
            "1]. Domains whose curves part differ in texture."
        )

"""Each class's density of feature values, on filtered images."""

import numpy as np
import pandas as pd

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic
from dgfreq.analysis.bench import Bench, Sample
from dgfreq.analysis.diagnostics.bands import filter_terms
from dgfreq.analysis.diagnostics.variance import band_features, in_pairs
from dgfreq.analysis.kde import kde_curves
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet


@DIAGNOSTICS.register
class Curves(Diagnostic):
    NAME, TITLE, PASSES, ONE_SEED = "curves", "Feature densities", 0, True
    NEEDS = "checkpoints, and two images each of two classes"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        radius, mode = bench.radii[:2][-1], bench.options.range_mode

        def of(own: Sample) -> pd.DataFrame | None:
            usable, labels = in_pairs(own.classes)
            if not len(labels):
                return None
            both = zip(("low", "high"), band_features(bench.model, own, radius, mode), strict=True)
            table = pd.concat(kde_curves(x[usable], labels).assign(band=band) for band, x in both)
            names = np.unique(own.classes)[table["label"]]
            return table.assign(label=names, radius=radius, range_mode=mode, images=len(labels))

        return bench.each(bench.targets(), of)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        sheet, classes = Sheet(), panels.categories(sorted(table["label"].unique()))
        for title, model in panels.by_model(table):
            for (band, radius), own in model.groupby(["band", "radius"], sort=False):
                panel = sheet.panel(
                    f"{title}, {band}-pass at {radius:g}", "Feature value", "Density"
                )
                for label, curve in own.groupby("label"):
                    panel.plot(curve["value"], curve["density"], color=classes[str(label)], lw=0.8)
                panel.set_ylim(0, 1.05 * own["density"].max())
                # A few large values would squeeze all the others into one line.
                seen = own.loc[own["density"] > own["density"].max() / 300, "value"]
                if seen.min() < seen.max():
                    panel.set_xlim(seen.min(), seen.max())
        sheet.name_colours(classes, classes)
        panels.note_sample(sheet, table, "each")
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "Each line is one class's density of the values before the classifier, for a row's "
            "first seed. Lines that coincide mean that the band does not separate the classes. "
            + filter_terms(table)
        )

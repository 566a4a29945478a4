"""Accuracy on low-pass and high-pass images."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from torch import nn

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic, without_guessers
from dgfreq.analysis.bench import Bench, Sample
from dgfreq.analysis.passes import BANDS, Images, as_labels, band_outputs, default_radii, share
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.marks import listed
from dgfreq.reporting.sheet import Sheet


def band_table(images: Images, radii: Sequence[float] | None, range_mode: str) -> pd.DataFrame:
    """A row for each band at each radius."""
    radii = default_radii(images.shape[-2]) if radii is None else radii
    table = pd.DataFrame([(band, r) for r in radii for band in BANDS], columns=["band", "radius"])
    table.attrs["range_mode"] = range_mode
    return table


def band_accuracy(
    model: nn.Module,
    images: Images,
    labels: Any,
    radii: Sequence[float] | None = None,
    range_mode: str = "minmax",
    batch_size: int | None = None,
) -> pd.DataFrame:
    """Accuracy on low-pass and high-pass images.

    The columns are band ("low" or "high"), radius and accuracy (0 to 1).
    """
    labels, table = as_labels(labels, images), band_table(images, radii, range_mode)
    outputs = (
        band_outputs(model, images, band, radius, range_mode, batch_size=batch_size)
        for band, radius in table.values
    )
    return table.assign(accuracy=[share(output.predicted == labels) for output in outputs])


def filter_terms(table: pd.DataFrame) -> str:
    """Sentences that define the filters, for the caption of a figure of filtered images."""
    steps = {"minmax": "stretched to the full range", "clip": "clipped", "none": "left as they are"}
    return (
        "A low-pass image keeps the frequencies up to the radius, and a high-pass image those "
        f"above it. The values are then {steps[table['range_mode'].iloc[0]]}."
    )


@DIAGNOSTICS.register
class Bands(Diagnostic):
    NAME, TITLE = "bands", "Coarse or fine detail"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        def of(images: Sample) -> pd.DataFrame:
            mode = bench.options.range_mode
            table = band_accuracy(bench.model, images, images.labels, bench.radii, mode)
            return table.assign(range_mode=mode, **images.clean_and_chance())

        return bench.each(bench.domains(), of)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        quantities = panels.by_band(table, 100 * table["accuracy"], "accuracy (%)")
        sheet, drawn = panels.lines_by_target(table, colours, "radius", panels.RADIUS, quantities)
        for panel, rows in drawn:
            panel.set_ylim(-3, 103)
            panels.log_frequencies(panel, sorted(rows["radius"].unique()))
            if "chance" in rows:
                panel.axhline(100 * rows["chance"].mean(), color="grey", ls=":", lw=1)
                for label, clean in rows.groupby("algorithm")["clean_accuracy"].mean().items():
                    panel.axhline(100 * clean, color=colours[str(label)], ls="--", lw=0.7)
                sheet.note("Dashed lines are the accuracies on clean images, the dotted is chance.")
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "Does a model need an image's fine detail, or do its coarse shapes suffice? "
            f"{filter_terms(table)} A model relies on the frequencies over which its low-pass "
            "curve climbs."
        )

    def summary(self, table: pd.DataFrame) -> Iterator[str]:
        """The least radius at which every algorithm's low-pass curve has made most of its climb."""
        table, where = table[table["band"] == "low"], "these images"
        if (table["role"] == "source").any():
            table, where = table[table["role"] == "source"], "source validation images"
        columns = ["accuracy", "clean_accuracy", "chance"]
        curves = without_guessers(table).groupby(["radius", "algorithm"])[columns].mean()
        climbed = curves.eval("accuracy - chance >= 0.8 * (clean_accuracy - chance)")
        by_all = climbed.groupby("radius").all()
        if by_all.any():
            names = listed(curves.index.unique("algorithm"), ", ")
            yield (
                f"{names}: the frequencies up to {by_all.idxmax():g} cycles per image give four "
                f"fifths or more of the accuracy above chance, on {where}."
            )

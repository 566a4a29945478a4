"""Accuracy on low-pass and high-pass images."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from torch import nn

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic, Measure
from dgfreq.analysis.bench import Bench, Sample
from dgfreq.analysis.inputs import (
    Images,
    as_labels,
    default_radii,
)
from dgfreq.analysis.passes import (
    accuracy,
    band_outputs,
    share,
)
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet


def band_table(radii: Sequence[float]) -> pd.DataFrame:
    """A row for each of `band_outputs`."""
    rows = [(band, radius) for radius in radii for band in ("low", "high")]
    return pd.DataFrame(rows, columns=["band", "radius"])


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
    labels = as_labels(labels, images)
    radii = default_radii(images.shape[-2]) if radii is None else radii
    outputs = band_outputs(model, images, radii, range_mode, batch_size)
    table = band_table(radii).assign(accuracy=[share(own.predicted == labels) for own in outputs])
    table.attrs["range_mode"] = range_mode
    return table


def filter_terms(table: pd.DataFrame) -> str:
    """Sentences that define the filters, for the caption of a figure of filtered images."""
    steps = {"minmax": "stretched to the full range", "clip": "clipped", "none": "left as they are"}
    return (
        "A low-pass image keeps the frequencies up to the radius, and a high-pass image those "
        f"above it. The values are then {steps[table['range_mode'].iloc[0]]}."
    )


@DIAGNOSTICS.register
class Bands(Diagnostic):
    NAME, TITLE, PASSES = "bands", "Band accuracy", 8

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        def of(own: Sample) -> pd.DataFrame:
            mode, labels = bench.options.range_mode, own.labels
            return band_accuracy(bench.model, own, labels, bench.radii, mode).assign(
                range_mode=mode,
                clean_accuracy=accuracy(bench.model, own, labels),
                chance=int(labels.bincount().max()) / len(own),
            )

        return bench.each(bench.domains(), of)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        quantities = panels.by_band(table, 100 * table["accuracy"], "accuracy (%)")
        sheet, drawn = panels.lines_by_target(table, colours, "radius", panels.RADIUS, quantities)
        for panel, own in drawn:
            panel.set_ylim(-3, 103)
            if "chance" in own:
                panel.axhline(100 * own["chance"].mean(), color="grey", ls=":", lw=1)
                for label, model in own.groupby("algorithm"):
                    clean = 100 * model["clean_accuracy"].mean()
                    panel.axhline(clean, color=colours[str(label)], ls="--", lw=0.7)
                sheet.note(
                    "Dashed lines are the accuracies on clean images. The dotted one is chance: "
                    "always naming the commonest class."
                )
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        reading = "A model relies on the frequencies over which its curve climbs or falls."
        return f"{filter_terms(table)} {reading}"

    def summary(self, table: pd.DataFrame) -> Iterator[Measure]:
        table = panels.on_targets(table).assign(value=table["accuracy"])
        radius = table["radius"].min()
        for band, words in (("low", "up to"), ("high", "above")):
            yield Measure(
                f"With only the frequencies {words} {radius:g} cycles per image, "
                "{model} is right on {value} of images",
                table[(table["band"] == band) & (table["radius"] == radius)],
            )

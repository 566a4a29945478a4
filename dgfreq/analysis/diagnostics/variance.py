"""How well the features of filtered images separate the classes (Lin et al., 2022)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic
from dgfreq.analysis.bench import Bench, Sample
from dgfreq.analysis.diagnostics.bands import band_table, filter_terms
from dgfreq.analysis.kde import interclass_variance, kde_curves
from dgfreq.analysis.passes import BANDS, Images, as_labels, band_outputs, per_image
from dgfreq.fourier import luma, to_range
from dgfreq.fourier.basics import in_chunks, widen
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet

_VARIANCE_TERMS = (
    "Inter-class variance is how little the classes' features overlap, from 0 to 1. Small samples "
    "raise it, so compare at equal sample sizes."
)
# HOG's cells in pixels, and its directions.
_CELL, _BINS = 8, 9


def _unit(blocks: Tensor) -> Tensor:
    return blocks / (blocks.square().sum(-1, keepdim=True) + 1e-10).sqrt()


def _hog(images: Tensor) -> Tensor:
    grey = luma(images)
    count, rows, columns = len(grey), grey.shape[1] // _CELL, grey.shape[2] // _CELL
    covered = (..., slice(rows * _CELL), slice(columns * _CELL))
    down = F.pad(grey[:, 2:] - grey[:, :-2], (0, 0, 1, 1))[covered]
    across = F.pad(grey[:, :, 2:] - grey[:, :, :-2], (1, 1))[covered]
    degrees = torch.atan2(down, across).rad2deg() % 180
    orientation = (degrees * (_BINS / 180)).long().clamp_max(_BINS - 1)
    y, x = (torch.arange(n * _CELL, device=grey.device) // _CELL for n in (rows, columns))
    place = (y[:, None] * columns + x) * _BINS + orientation
    cells = grey.new_zeros(count, rows * columns * _BINS)
    cells.scatter_add_(1, place.flatten(1), torch.hypot(down, across).flatten(1) / _CELL**2)
    blocks = cells.view(count, rows, columns, _BINS).unfold(1, 2, 1).unfold(2, 2, 1)
    return _unit(_unit(blocks.movedim(3, 5).flatten(3)).clamp_max(0.2)).flatten(1)


def hog(images: Tensor) -> Tensor:
    """(B, C, H, W) to (B, D) histograms of the luma's gradients (Dalal and Triggs, 2005)."""
    if min(images.shape[2:]) < 2 * _CELL:
        raise ValueError("HOG needs images of at least 16 px.")
    return in_chunks(_hog, widen(torch.as_tensor(images)))


def _band_features(
    model: nn.Module | None,
    images: Images,
    band: str,
    radius: float,
    range_mode: str,
    batch_size: int | None = None,
) -> Any:
    """The (N, D) features of the "low" or the "high" band. With no model, HOG descriptors."""
    if model is None:
        return per_image(
            lambda batch: hog(to_range(BANDS[band](batch, radius), range_mode)), images, batch_size
        )
    options = {"batch_size": batch_size, "features": True}
    return band_outputs(model, images, band, radius, range_mode, **options).features


def _in_pairs(classes: np.ndarray) -> tuple[Tensor, Tensor]:
    """Which images have another of their class, which a density needs, and their labels."""
    _, labels, counts = np.unique(classes, return_inverse=True, return_counts=True)
    usable = (counts[labels] > 1) & ((counts > 1).sum() > 1)
    return torch.from_numpy(usable), torch.from_numpy(labels[usable])


def band_variance(
    model: nn.Module | None,
    images: Images,
    labels: Any,
    radii: Sequence[float] | None = None,
    range_mode: str = "minmax",
    batch_size: int | None = None,
) -> pd.DataFrame:
    """How well the features of filtered images separate the classes.

    The columns are band, radius and variance. With None as the model, the features are HOG's.
    """
    usable, labels = _in_pairs(as_labels(labels, images).numpy())
    table = band_table(images, radii, range_mode)
    features = (
        _band_features(model, images, band, radius, range_mode, batch_size)
        for band, radius in table.values
    )
    return table.assign(variance=[interclass_variance(x[usable], labels) for x in features])


def _measure_variance(bench: Bench, model: nn.Module | None) -> pd.DataFrame | None:
    def of(images: Sample) -> pd.DataFrame | None:
        labels, mode = np.unique(images.classes, return_inverse=True)[1], bench.options.range_mode
        if not (count := int(_in_pairs(labels)[0].sum())):
            return None
        table = band_variance(model, images, labels, bench.radii, mode)
        return table.assign(range_mode=mode, images=count)

    return bench.each(bench.domains(), of)


@DIAGNOSTICS.register
class Variance(Diagnostic):
    NAME, TITLE = "variance", "Inter-class variance"
    NEEDS = "checkpoints, and two images each of two classes"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        return _measure_variance(bench, bench.model)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet | str:
        # Validation splits are smaller, which alone would lift their lines above the target's.
        if not len(table := panels.on_targets(table)):
            return "The target's sample has too few images of each class."
        quantities = panels.by_band(table, table["variance"], "variance")
        sheet, drawn = panels.lines_by_target(table, colours, "radius", panels.RADIUS, quantities)
        for panel, _ in drawn:
            panel.set_ylim(0, min(1, 1.1 * table["variance"].max()) or 1)
            panels.log_frequencies(panel, sorted(table["radius"].unique()))
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        question = "From which frequencies can a model tell the classes apart?"
        return f"{question} {_VARIANCE_TERMS} {filter_terms(table)}"


@DIAGNOSTICS.register
class Hog(Variance):
    NAME, TITLE, OF, USES = "hog", "HOG comparison", "data", ("variance",)
    NEEDS = "images of 16 px or more, with two each of two classes"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        return _measure_variance(bench, None) if bench.shape[1] >= 16 else None

    def combine(self, table: pd.DataFrame, used: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
        """Adds the models' rows, which the figure shows too."""
        table = table.assign(algorithm="HOG", trial=0)
        if "variance" not in used:
            return table
        return pd.concat([table, panels.on_targets(used["variance"])], ignore_index=True)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet | str:
        if len(models := panels.on_targets(table)):  # Only the domains that have models.
            table = table[table["domain"].isin(models["domain"])]
        table = table.assign(target=table["domain"], role="target", labels="")
        return super().figure(table, {**colours, "HOG": "#5F6F00"})

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "Does a model ignore information that the images hold? HOG is a fixed histogram of the "
            "directions of edges. Where it still separates the classes and a model does not, the "
            f"model has ignored that band. {_VARIANCE_TERMS} {filter_terms(table)}"
        )


@DIAGNOSTICS.register
class Curves(Diagnostic):
    NAME, TITLE, ONE_SEED = "curves", "Feature densities", True
    NEEDS = "checkpoints, and two images each of two classes"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        radius = min(bench.radii, key=lambda radius: abs(radius - bench.shape[1] / 4))
        mode = bench.options.range_mode

        def of(images: Sample) -> pd.DataFrame | None:
            usable, labels = _in_pairs(images.classes)
            if not len(labels):
                return None
            features = {
                band: _band_features(bench.model, images, band, radius, mode) for band in BANDS
            }
            table = pd.concat(
                kde_curves(values[usable], labels).assign(band=band)
                for band, values in features.items()
            )
            names = np.unique(images.classes)[table["label"]]
            return table.assign(label=names, radius=radius, range_mode=mode, images=len(labels))

        return bench.each(bench.targets(), of)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        sheet, classes = Sheet(), panels.categories(sorted(table["label"].unique()))
        for title, model in panels.by_model(table):
            for (band, radius), rows in model.groupby(["band", "radius"], sort=False):
                heading = f"{title}, {band}-pass at {radius:g}"
                panel = sheet.panel(heading, "Feature value", "Density")
                for label, curve in rows.groupby("label"):
                    panel.plot(curve["value"], curve["density"], color=classes[str(label)], lw=0.8)
                panel.set_ylim(0, 1.05 * rows["density"].max())
                # A few large values would squeeze all the others into one line.
                seen = rows.loc[rows["density"] > rows["density"].max() / 300, "value"]
                if seen.min() < seen.max():
                    panel.set_xlim(seen.min(), seen.max())
        sheet.name_colours(classes, classes)
        panels.note_sample(sheet, table, "each")
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "How strongly does a model respond to each class in filtered images? A line is one "
            "class's density of values, pooled over all features, for an algorithm's first seed. "
            "Pooling hides which feature responds, so the lines can coincide although the model "
            "tells the classes apart: band accuracy and inter-class variance measure that. "
            + filter_terms(table)
        )

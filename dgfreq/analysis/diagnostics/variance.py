"""How well the features of filtered images separate the classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic
from dgfreq.analysis.bench import Bench, Sample
from dgfreq.analysis.diagnostics.bands import band_table, filter_terms
from dgfreq.analysis.histograms import hog
from dgfreq.analysis.inputs import (
    Images,
    as_labels,
    batches,
    default_radii,
)
from dgfreq.analysis.kde import interclass_variance
from dgfreq.analysis.passes import (
    band_outputs,
)
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet
from dgfreq.training.evaluation import band_views


def band_features(
    model: nn.Module | None,
    images: Images,
    radius: float,
    range_mode: str = "minmax",
    batch_size: int | None = None,
) -> list[Tensor]:
    """The (N, D) features of the low and of the high band. With no model, HOG descriptors."""
    if model is not None:
        outputs = band_outputs(model, images, [radius], range_mode, batch_size, features=True)
        return [own.features for own in outputs if own.features is not None]
    parts = [
        list(map(hog, band_views(batch, [radius], range_mode)))
        for _, batch in batches(images, None, batch_size)
    ]
    return [torch.cat(band) for band in zip(*parts, strict=True)]


def in_pairs(classes: np.ndarray) -> tuple[Tensor, Tensor]:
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
    usable, labels = in_pairs(as_labels(labels, images).numpy())
    radii = default_radii(images.shape[-2]) if radii is None else radii
    table = band_table(radii)
    table["variance"] = [
        interclass_variance(features[usable], labels)
        for radius in radii
        for features in band_features(model, images, radius, range_mode, batch_size)
    ]
    table.attrs["range_mode"] = range_mode
    return table


def measure_variance(bench: Bench, model: nn.Module | None) -> pd.DataFrame | None:
    def of(own: Sample) -> pd.DataFrame | None:
        labels, mode = np.unique(own.classes, return_inverse=True)[1], bench.options.range_mode
        if not (count := int(in_pairs(labels)[0].sum())):
            return None
        table = band_variance(model, own, labels, bench.radii, mode)
        return table.assign(range_mode=mode, images=count)

    return bench.each(bench.domains(), of)


@DIAGNOSTICS.register
class Variance(Diagnostic):
    NAME, TITLE, PASSES = "variance", "Inter-class variance", 0
    NEEDS = "checkpoints, and two images each of two classes"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        return measure_variance(bench, bench.model)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet | str:
        # Validation splits are smaller, which alone would lift their lines above the target's.
        if not len(table := panels.on_targets(table)):
            return "The target's sample has too few images of each class."
        quantities = panels.by_band(table, table["variance"], "variance")
        sheet, drawn = panels.lines_by_target(table, colours, "radius", panels.RADIUS, quantities)
        for panel, _ in drawn:
            panel.set_ylim(0, min(1, 1.1 * table["variance"].max()) or 1)
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "Inter-class variance is how little the classes' values overlap in the features before "
            "the classifier, from 0 to 1. Small samples raise it, so compare at equal sample "
            "sizes. " + filter_terms(table)
        )

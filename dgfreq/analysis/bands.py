"""What a model makes of low-pass and high-pass images."""

import contextlib
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from dgfreq.analysis.features import feature_reader
from dgfreq.analysis.histograms import hog
from dgfreq.analysis.inputs import Images, as_labels, batches, default_radii, inferring
from dgfreq.analysis.kde import interclass_variance
from dgfreq.training.evaluation import band_hits, band_views


def _views(images: Images, radii: Sequence[float] | None) -> tuple[Sequence[float], pd.DataFrame]:
    radii = default_radii(images.shape[-2]) if radii is None else radii
    rows = [(band, radius) for radius in radii for band in ("low", "high")]
    return radii, pd.DataFrame(rows, columns=["band", "radius"])


def band_accuracy(
    model: nn.Module,
    images: Images,
    labels: Any,
    radii: Sequence[float] | None = None,
    range_mode: str = "minmax",
    batch_size: int | None = None,
) -> pd.DataFrame:
    """Accuracy on filtered images: band ("low" or "high"), radius, accuracy (0 to 1)."""
    labels, (radii, table) = as_labels(labels, images), _views(images, radii)
    pairs = ((x, labels[index].to(x.device)) for index, x in batches(images, model, batch_size))
    with inferring(model):
        correct = band_hits(model, pairs, radii, range_mode)
    table["accuracy"] = [hits / len(images) for hits in correct]
    table.attrs["range_mode"] = range_mode
    return table


def band_features(
    model: nn.Module | None,
    images: Images,
    radius: float,
    range_mode: str = "minmax",
    batch_size: int | None = None,
) -> list[Tensor]:
    """The (N, D) features of the low and of the high band. With no model, HOG descriptors."""
    with contextlib.nullcontext(hog) if model is None else feature_reader(model) as read:
        parts = [
            [read(view) for view in band_views(batch, [radius], range_mode)]
            for _, batch in batches(images, model, batch_size)
        ]
    return [torch.cat(band) for band in zip(*parts, strict=True)]


def band_variance(
    model: nn.Module | None,
    images: Images,
    labels: Any,
    radii: Sequence[float] | None = None,
    range_mode: str = "minmax",
    batch_size: int | None = None,
) -> pd.DataFrame:
    """Inter-class variance of features, or of HOG with no model: band, radius, variance."""
    labels, (radii, table) = as_labels(labels, images), _views(images, radii)
    table["variance"] = [
        interclass_variance(features, labels)
        for radius in radii
        for features in band_features(model, images, radius, range_mode, batch_size)
    ]
    table.attrs["range_mode"] = range_mode
    return table

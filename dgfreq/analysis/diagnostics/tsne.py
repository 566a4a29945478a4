"""A t-SNE map of the target's features, by class."""

from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic
from dgfreq.analysis.bench import Bench, Sample
from dgfreq.analysis.passes import (
    penultimate_features,
)
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet

READING = "t-SNE puts similar points close together. Its axes and long distances mean little."


def tsne(features: Any, seed: int = 0) -> np.ndarray:
    """Map (N, D) features to (N, 2) points, from at most their first 50 principal components."""
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    features = np.asarray(features, np.float32)
    if len(features) < 4 or not np.ptp(features, axis=0).any():
        raise ValueError("t-SNE needs at least four points that are not all the same.")
    reduced = PCA(min(50, *features.shape), random_state=seed).fit_transform(features)
    perplexity = min(30, (len(features) - 1) / 3)
    return TSNE(2, init="pca", perplexity=perplexity, random_state=seed).fit_transform(reduced)


def is_mappable(features: Tensor) -> bool:
    return len(features) >= 4 and bool((features != features[0]).any())


@DIAGNOSTICS.register
class FeatureMap(Diagnostic):
    NAME, TITLE, PASSES, ONE_SEED = "tsne", "t-SNE of features", 0, True
    NEEDS = "checkpoints, and four images or more whose features differ"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        def of(own: Sample) -> pd.DataFrame | None:
            if not is_mappable(features := penultimate_features(bench.model, own)):
                return None
            x, y = tsne(features).T
            return pd.DataFrame({"label": own.classes, "x": x, "y": y})

        return bench.each(bench.targets(), of)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        table = table.astype({"label": str})
        sheet = Sheet(table["algorithm"].nunique())
        classes = panels.categories(sorted(table["label"].unique()))
        for title, own in panels.by_model(table):
            panels.clusters(sheet, title, own, "label", classes)
        sheet.name_colours(classes, classes)
        panels.note_sample(sheet, table, "each")
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "Each point is an image's features before the classifier, for a row's first seed. "
            f"Tight, separate classes are good. {READING}"
        )

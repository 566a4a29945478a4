"""t-SNE maps: of the target's features by class, and of the images' amplitudes by domain."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic
from dgfreq.analysis.bench import Bench, Sample
from dgfreq.analysis.passes import Images, penultimate_features, per_image
from dgfreq.fourier import radius_grid
from dgfreq.fourier.amplitude import centred_amplitude
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet

_READING = "t-SNE puts similar points close together. Its axes and long distances mean little."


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


def _is_mappable(features: Tensor) -> bool:
    return len(features) >= 4 and bool((features != features[0]).any())


@DIAGNOSTICS.register
class FeatureMap(Diagnostic):
    NAME, TITLE, ONE_SEED = "tsne", "t-SNE of features", True
    NEEDS = "checkpoints, and four images or more whose features differ"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        def of(images: Sample) -> pd.DataFrame | None:
            if not _is_mappable(features := penultimate_features(bench.model, images)):
                return None
            x, y = tsne(features).T
            return pd.DataFrame({"label": images.classes, "x": x, "y": y})

        return bench.each(bench.targets(), of)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        table = table.astype({"label": str})
        sheet = Sheet(table["algorithm"].nunique())
        classes = panels.categories(sorted(table["label"].unique()))
        for title, rows in panels.by_model(table):
            panels.clusters(sheet, title, rows, "label", classes)
        sheet.name_colours(classes, classes)
        panels.note_sample(sheet, table, "each")
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "Does a model keep the target's classes apart? Each point is an image's features, for "
            f"an algorithm's first seed. Tight, separate classes are good. {_READING}"
        )


def low_frequency_features(images: Images, batch_size: int | None = None) -> Tensor:
    """(N, D): the log amplitude of the luma, up to a quarter of the height in cycles."""
    low = radius_grid(*images.shape[-2:]) <= images.shape[-2] / 4
    return per_image(
        lambda x: centred_amplitude(x)[:, low.to(x.device)].log1p(), images, batch_size
    )


@DIAGNOSTICS.register
class SpectraMap(Diagnostic):
    NAME, TITLE, OF = "spectra_tsne", "t-SNE of amplitude spectra", "data"
    NEEDS = "four different images or more"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        domains = bench.domains()
        if not _is_mappable(features := torch.cat(list(map(low_frequency_features, domains)))):
            return None
        x, y = tsne(features).T
        about = [(images.name, len(images)) for images in domains for _ in range(len(images))]
        return pd.DataFrame(about, columns=["domain", "images"]).assign(x=x, y=y)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet | str:
        if table["domain"].nunique() < 2:
            return "There is one domain, so there are none to tell apart."
        sheet, domains = Sheet(), panels.categories(table["domain"].tolist())
        panels.clusters(sheet, "By domain", table, "domain", domains)
        sheet.name_colours(domains, domains)
        panels.note_sample(sheet, table)
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "Does the amplitude give an image's domain away? Each point is one image's "
            f"low-frequency amplitude, and it does if domains form clusters. {_READING}"
        )

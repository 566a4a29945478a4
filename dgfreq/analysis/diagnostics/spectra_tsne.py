"""A t-SNE map of the images' low-frequency amplitudes, by domain."""

import pandas as pd
import torch
from torch import Tensor

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic
from dgfreq.analysis.bench import Bench
from dgfreq.analysis.diagnostics.tsne import READING, is_mappable, tsne
from dgfreq.analysis.inputs import (
    Images,
    per_image,
)
from dgfreq.fourier import radius_grid
from dgfreq.fourier.amplitude import centred_amplitude
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet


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
        if not is_mappable(features := torch.cat(list(map(low_frequency_features, domains)))):
            return None
        x, y = tsne(features).T
        about = [(own.name, len(own)) for own in domains for _ in range(len(own))]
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
            "Each point is one image's low-frequency amplitude. If domains form clusters, "
            f"amplitude gives the domain away. {READING}"
        )

"""Error on corrupted images: CIFAR-C's, or generated ones for any other data."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic, Measure
from dgfreq.analysis.bench import Bench, Sample
from dgfreq.analysis.passes import Images, accuracy, outputs_of, share
from dgfreq.datasets.corruptions import CORRUPTIONS, SEVERITIES
from dgfreq.errors import library
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet
from dgfreq.training.evaluation import fit_channels
from dgfreq.training.scores import sample

# The library refuses smaller images.
_LEAST_SIDE = 32


def corruption_error(
    model: nn.Module,
    sets: Mapping[tuple[str, int], tuple[Images, Any]],
    batch_size: int | None = None,
) -> pd.DataFrame:
    """The error on each of `sets`, which maps (corruption, severity) to (images, labels).

    The columns are corruption, severity and error (0 to 1). Over all 75 sets of CIFAR-C, the mean
    error in percent is the mCE.
    """
    rows = [(*key, 1 - accuracy(model, *pair, batch_size)) for key, pair in sets.items()]
    return pd.DataFrame(rows, columns=["corruption", "severity", "error"])


def corrupted(name: str, severity: int, index: np.ndarray, batch: Tensor) -> Tensor:
    """The images under one of `CORRUPTIONS`. Each is seeded by its index, alike for all models."""
    corrupt = library("imagecorruptions", "corruptions", "Corrupting images").corrupt
    large = F.interpolate(batch, max(_LEAST_SIDE, batch.shape[-1]), mode="bilinear")
    pixels = large.mul(255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    results = []
    for number, image in zip(index.tolist(), pixels, strict=True):
        np.random.seed(number)  # Two corruptions ignore this, and take a seed instead.
        seed = {"seed": number} if name in ("impulse_noise", "glass_blur") else {}
        results.append(corrupt(image, severity, name, **seed))
    images = torch.from_numpy(np.stack(results)).to(batch).permute(0, 3, 1, 2) / 255
    return fit_channels(F.interpolate(images, batch.shape[2:], mode="area"), batch.shape[1])


def _generated_errors(model: nn.Module, images: Sample) -> pd.DataFrame:
    sets = [(name, severity) for name in CORRUPTIONS for severity in SEVERITIES]
    outputs = (outputs_of(model, images, functools.partial(corrupted, *key)) for key in sets)
    return pd.DataFrame(sets, columns=["corruption", "severity"]).assign(
        error=[share(output.predicted != images.labels) for output in outputs],
        clean_error=1 - accuracy(model, images, images.labels),
        source="generated",
    )


@DIAGNOSTICS.register
class Corruption(Diagnostic):
    NAME, TITLE = "corruption", "Corruption error"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        if not bench.data.corruptions:
            errors = functools.partial(_generated_errors, bench.model)
            return bench.each(bench.targets(share=0.25), errors)
        tables = []
        for key, data in bench.data.corruptions.items():
            rows = sample(data.domains[0], bench.options.images or len(data.labels))
            images = Sample(bench, data, rows)
            table = corruption_error(bench.model, {key: (images, images.labels)})
            tables.append(table.assign(images=len(images), source="CIFAR-C"))
        return pd.concat(tables)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        table = table.assign(value=table["error"])
        parts = [table, table.assign(corruption="mean")]
        if "clean_error" in table:
            parts.append(table.assign(corruption="no corruption", value=table["clean_error"]))
        where = "per corruption and severity"
        return panels.dots_by_target(pd.concat(parts), colours, "corruption", "Error (%)", where)

    def caption(self, table: pd.DataFrame) -> str:
        source = "The mean is CIFAR-C's mCE only with all 15 corruptions and --max_images 0."
        if "generated" in set(table.get("source", ())):
            source = (
                "The corruptions were generated from these images, at strengths that are meant "
                "for 224 px, so the errors are no published benchmark's."
            )
        return (
            "Does a model still work on noisy, blurred or compressed images? This is its error, "
            f"averaged over five severities and the seeds; lower is better. {source}"
        )

    def summary(self, table: pd.DataFrame) -> Iterator[Measure]:
        phrase = "{model} is wrong on {value} of corrupted images"
        yield Measure(phrase, table.assign(value=table["error"]), self.TITLE)

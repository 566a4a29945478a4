"""Your own diagnostic, in one file. Copy it, and name it with --plugin."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

from dgfreq.analysis import Bench, Diagnostic, Measure, panels
from dgfreq.analysis.base import Colours
from dgfreq.analysis.bench import Sample
from dgfreq.analysis.passes import outputs_on, share
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet

CONTRASTS = (0.1, 0.25, 0.5, 0.75)


@DIAGNOSTICS.register
class Contrast(Diagnostic):
    NAME, TITLE = "contrast", "Accuracy at lower contrast"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        def faded(index: np.ndarray, batch: torch.Tensor) -> list[torch.Tensor]:
            return [0.5 + contrast * (batch - 0.5) for contrast in CONTRASTS]

        def of(images: Sample) -> pd.DataFrame:
            outputs = outputs_on(bench.model, images, [None] * len(CONTRASTS), faded)
            accuracies = [share(output.predicted == images.labels) for output in outputs]
            return pd.DataFrame({"contrast": CONTRASTS, "accuracy": accuracies})

        return bench.each(bench.targets(), of)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        quantities = {"Accuracy (%)": table.assign(value=100 * table["accuracy"])}
        return panels.lines_by_target(table, colours, "contrast", "Contrast", quantities)[0]

    def caption(self, table: pd.DataFrame) -> str:
        return "Does a model cope with faint images? Every amplitude is scaled down alike."

    def summary(self, table: pd.DataFrame) -> Iterator[Measure]:
        faint = table.query("contrast == 0.25")
        phrase = "At a quarter of the contrast, {model} is right on {value} of images"
        yield Measure(phrase, faint.assign(value=faint["accuracy"]))

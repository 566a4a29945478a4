"""Whether predictions follow an image's phase or its amplitude."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic, Measure
from dgfreq.analysis.bench import Bench
from dgfreq.analysis.inputs import (
    Images,
    as_labels,
    take,
)
from dgfreq.analysis.passes import (
    outputs_on,
    share,
)
from dgfreq.augment.partners import other_class_partners
from dgfreq.files import digest
from dgfreq.fourier import mix_amplitude
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet


def phase_reliance(
    model: nn.Module,
    images: Images,
    labels: Any,
    weights: Sequence[float] = (0, 0.25, 0.5, 0.75, 1),
    seed: int = 0,
    batch_size: int | None = None,
) -> pd.DataFrame:
    """Give each image the share `weight` of the amplitude of a partner from another class.

    Returns weight, and the shares of predictions that follow the label of the `phase` (which is
    the accuracy), that of the `amplitude`, or `neither`.
    """
    labels = as_labels(labels, images)
    if len(labels.unique()) < 2:
        raise ValueError("Partners need images of at least two classes.")
    partners = other_class_partners(labels, torch.Generator().manual_seed(seed))

    def mixes(index: slice, batch: Tensor) -> Iterator[Tensor]:
        # The mix is linear in its weight, so one transform serves them all.
        swapped = mix_amplitude(batch, take(images, partners[index].numpy(), model), 1.0)
        for weight in weights:
            yield torch.lerp(batch, swapped, float(weight)).clamp_(0, 1) if weight else batch

    pairs = digest(partners.tolist(), np.asarray(getattr(images, "rows", ())).tolist())
    names = [("mixed", pairs, weight) if weight else "clean" for weight in weights]
    rows = []
    for weight, own in zip(
        weights, outputs_on(model, images, names, mixes, batch_size), strict=True
    ):
        phase, amplitude = own.predicted == labels, own.predicted == labels[partners]
        rows.append((weight, share(phase), share(amplitude), share(~(phase | amplitude))))
    return pd.DataFrame(rows, columns=["weight", "phase", "amplitude", "neither"])


@DIAGNOSTICS.register
class Reliance(Diagnostic):
    NAME, TITLE, PASSES = "reliance", "Amplitude and phase reliance", 5
    NEEDS = "checkpoints, and images of two classes or more"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        mixed = [own for own in bench.domains() if len(own.labels.unique()) > 1]
        return bench.each(mixed, lambda own: phase_reliance(bench.model, own, own.labels))

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        quantities = {
            f"Follow the {part} (%)": table.assign(value=100 * table[part])
            for part in ("phase", "amplitude")
        }
        x = "weight", "The other image's share"
        sheet, drawn = panels.lines_by_target(table, colours, *x, quantities)
        for panel, _ in drawn:
            panel.set_ylim(-3, 103)
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "An image's spectrum has an amplitude, which says how strong each frequency is, and a "
            "phase, which says where it lies. Each image keeps its phase and takes more and more "
            "of the amplitude of an image of another class. A prediction follows the phase if it "
            "is the first image's class, and the amplitude if it is the other's."
        )

    def summary(self, table: pd.DataFrame) -> Iterator[Measure]:
        swapped = panels.on_targets(table).query("weight == 1")
        phrase = "After a full amplitude swap, {model} follows the phase on {value} of images"
        yield Measure(phrase, swapped.assign(value=swapped["phase"]))

"""Whether predictions follow an image's phase or its amplitude."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic
from dgfreq.analysis.bench import Bench, Sample
from dgfreq.analysis.passes import (
    Images,
    as_labels,
    outputs_of,
    outputs_on,
    share,
    take,
)
from dgfreq.augment.partners import other_class_partners
from dgfreq.fourier import amplitude_only, mix_amplitude, phase_only, to_range
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet

PARTS = ("image", "amplitude only", "phase only")
_SHOWN = 2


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

    def mixed(weight: float, index: np.ndarray, batch: Tensor) -> Tensor:
        if not weight:
            return batch
        donors = take(images, partners[index].numpy(), model)
        return mix_amplitude(batch, donors, float(weight)).clamp_(0, 1)

    rows = []
    for weight in weights:
        view, name = functools.partial(mixed, weight), None if weight else "clean"
        predicted = outputs_of(model, images, view, name, batch_size).predicted
        phase, amplitude = predicted == labels, predicted == labels[partners]
        rows.append((weight, share(phase), share(amplitude), share(~(phase | amplitude))))
    return pd.DataFrame(rows, columns=["weight", "phase", "amplitude", "neither"])


@DIAGNOSTICS.register
class Reliance(Diagnostic):
    NAME, TITLE = "reliance", "Phase or amplitude"
    NEEDS = "checkpoints, and images of two classes or more"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        mixed = [images for images in bench.domains() if len(images.labels.unique()) > 1]
        return bench.each(mixed, lambda images: phase_reliance(bench.model, images, images.labels))

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        quantities = {
            f"Follow the {part} (%)": table.assign(value=100 * table[part])
            for part in ("phase", "amplitude")
        }
        x = "weight", "Share of the other's amplitude"
        sheet, drawn = panels.lines_by_target(table, colours, *x, quantities)
        for panel, _ in drawn:
            panel.set_ylim(-3, 103)
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "Does a model go by an image's outlines, or by its style? The phase holds the "
            "outlines, and the amplitude much of the contrast, colour and texture. Each image "
            "keeps its phase, and from left to right takes more of the amplitude of an image of "
            "another class. A prediction follows the phase if it is still the first image's "
            "class, and the amplitude if it is the other's. A flat line means that style does not "
            "sway the model."
        )


def parts_of(images: Tensor) -> list[Tensor]:
    """The `PARTS` of the images, each in [0, 1]."""
    return [images, to_range(amplitude_only(images)), to_range(phase_only(images))]


def part_predictions(
    model: nn.Module, images: Images, batch_size: int | None = None
) -> pd.DataFrame:
    """The class that is predicted from each image, from its amplitude alone and its phase alone.

    The columns are image (its index), part and predicted.
    """
    outputs = outputs_on(model, images, ["clean", *PARTS[1:]], lambda _, x: parts_of(x), batch_size)
    predicted = torch.stack([output.predicted for output in outputs], dim=1)
    index = pd.MultiIndex.from_product([range(len(images)), PARTS], names=["image", "part"])
    return pd.DataFrame({"predicted": predicted.flatten().numpy()}, index).reset_index()


@DIAGNOSTICS.register
class Parts(Diagnostic):
    NAME, TITLE, ONE_SEED = "parts", "Amplitude-only and phase-only images", True

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        def of(images: Sample) -> pd.DataFrame:
            table, shown = (
                part_predictions(bench.model, images),
                panels.spread_over(len(images), _SHOWN),
            )
            table = table.assign(
                label=bench.class_names(images.labels.repeat_interleave(len(PARTS))),
                predicted=bench.class_names(table["predicted"]),
                shown=table["image"].isin(shown),
                _picture="",
            )
            pictures = torch.stack(parts_of(images[shown]), dim=1).flatten(0, 1)
            texts = [panels.picture_text(picture) for picture in pictures]
            table.loc[table["shown"], "_picture"] = texts
            return table

        return bench.each(bench.targets(), of)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet | str:
        if "_picture" not in table:
            return panels.NO_PICTURES
        sheet = Sheet(table["algorithm"].nunique(), panels.picture_height(_SHOWN, lines=2))
        for title, rows in panels.by_model(table):
            hits = (rows["label"] == rows["predicted"]).groupby(rows["part"]).mean()
            shown = rows[rows["shown"]]
            what = shown["part"].str.removesuffix(" only").replace(PARTS[0], None)
            texts = what.fillna(shown["label"]) + "\n→ " + shown["predicted"]
            pictures = list(zip(map(panels.picture_of, shown["_picture"]), texts, strict=True))
            scores = " / ".join(f"{hits[part]:.0%}" for part in PARTS)
            panels.picture_panel(sheet, f"{title}: {scores}", pictures, lines=2)
        panels.note_sample(sheet, table, "each")
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "What is left of an image in its amplitude alone, and in its phase alone? Each row has "
            "an image with its class, and then those two. The arrow leads to the prediction of an "
            "algorithm's first seed. Titles give the accuracy on the three kinds of image."
        )

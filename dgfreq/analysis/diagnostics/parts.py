"""Predictions on images that keep only their amplitude, or only their phase."""

import pandas as pd
import torch
from torch import Tensor, nn

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic
from dgfreq.analysis.bench import Bench, Sample
from dgfreq.analysis.inputs import (
    Images,
    spread_over,
    thumbnail,
)
from dgfreq.analysis.passes import (
    outputs_on,
)
from dgfreq.fourier import amplitude_only, phase_only, to_range
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet

PARTS = ("image", "amplitude only", "phase only")
_SHOWN = 2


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
    predicted = torch.stack([own.predicted for own in outputs], dim=1)
    index = pd.MultiIndex.from_product([range(len(images)), PARTS], names=["image", "part"])
    return pd.DataFrame({"predicted": predicted.flatten().numpy()}, index).reset_index()


@DIAGNOSTICS.register
class Parts(Diagnostic):
    NAME, TITLE, ONE_SEED = "parts", "Amplitude-only and phase-only images", True

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        def of(own: Sample) -> pd.DataFrame:
            table, shown = part_predictions(bench.model, own), spread_over(own, _SHOWN)
            table = table.assign(
                label=bench.class_names(own.labels.repeat_interleave(len(PARTS))),
                predicted=bench.class_names(table["predicted"]),
                shown=table["image"].isin(shown),
                _picture="",
            )
            pictures = torch.stack(parts_of(own[shown]), dim=1).flatten(0, 1)
            table.loc[table["shown"], "_picture"] = [
                panels.picture_text(thumbnail(x)) for x in pictures
            ]
            return table

        return bench.each(bench.targets(), of)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet | str:
        if "_picture" not in table:
            return panels.NO_PICTURES
        sheet = Sheet(table["algorithm"].nunique(), panels.picture_height(_SHOWN, lines=2))
        for title, own in panels.by_model(table):
            hits = (own["label"] == own["predicted"]).groupby(own["part"]).mean()
            shown = own[own["shown"]]
            what = (
                shown["part"]
                .str.removesuffix(" only")
                .where(shown["part"] != PARTS[0], shown["label"])
            )
            texts = what + "\n→ " + shown["predicted"]
            pictures = list(zip(map(panels.picture_of, shown["_picture"]), texts, strict=True))
            scores = " / ".join(f"{hits[part]:.0%}" for part in PARTS)
            panels.picture_panel(sheet, f"{title}: {scores}", pictures, lines=2)
        panels.note_sample(sheet, table, "each")
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "An image with its class, then rebuilt from its amplitude alone and from its phase "
            "alone. The arrow leads to the prediction of a row's first seed. Titles give the "
            "accuracy on these three kinds of image."
        )

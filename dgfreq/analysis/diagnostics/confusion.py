"""Accuracy by class on the target, and confusion matrices."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic
from dgfreq.analysis.bench import Bench, Sample
from dgfreq.analysis.inputs import (
    Images,
    as_labels,
)
from dgfreq.analysis.passes import (
    clean_outputs,
)
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting import style
from dgfreq.reporting.sheet import Sheet, wrapped

# More classes than this get no names on the axes, and only the worst are listed.
_MOST_NAMED = 12


def confusion_counts(
    model: nn.Module, images: Images, labels: Any, batch_size: int | None = None
) -> pd.DataFrame:
    """Count each pair of true and predicted class. The columns are label, predicted and count."""
    predicted = clean_outputs(model, images, batch_size).predicted
    pairs = pd.DataFrame(
        {"label": as_labels(labels, images).numpy(), "predicted": predicted.numpy()}
    )
    return pairs.value_counts(sort=False).reset_index()


def class_accuracy(table: pd.DataFrame) -> pd.DataFrame:
    """Turn the counts into a row for each model, domain and class, with its accuracy."""
    keys = [
        k
        for k in ("dataset", "algorithm", "target", "trial", "run", "domain", "label")
        if k in table
    ]
    right = table["count"].where(table["label"] == table["predicted"], 0)
    sums = table.assign(right=right).groupby(keys, sort=False)[["right", "count"]].sum()
    return pd.DataFrame(
        {"accuracy": sums["right"] / sums["count"], "images": sums["count"]}
    ).reset_index()


def _accuracy_panel(sheet: Sheet, table: pd.DataFrame, colours: Colours) -> None:
    means = 100 * class_accuracy(table).pivot_table("accuracy", "label", "algorithm", sort=False)
    if len(means) > _MOST_NAMED:
        means = means.loc[means.mean(axis=1).nsmallest(_MOST_NAMED).index]
        sheet.note(f"The first panels list the {_MOST_NAMED} hardest classes.")
    panel = sheet.panel(panels.target_title(table), "Accuracy (%)", margins=(1.0, 0.46, 0.14))
    for label, own in means.items():
        look = {"color": colours[str(label)], "marker": style.marker(str(label), colours)}
        panel.plot(own, range(len(own)), ls="", ms=4, **look)
    panel.set_yticks(range(len(means)), [wrapped(name, 13, 1) for name in means.index])
    panel.set(xlim=(-4, 104), ylim=(len(means) - 0.5, -0.5))
    panel.grid(axis="y", lw=0.4, color="#ddd")


def _matrix_panel(sheet: Sheet, title: str, table: pd.DataFrame, names: list[str]) -> None:
    counts = table.pivot_table("count", "label", "predicted", aggfunc="sum", fill_value=0)
    shares = (
        counts.div(counts.sum(axis=1), axis=0).reindex(columns=names, fill_value=0).reindex(names)
    )
    is_named = len(names) <= _MOST_NAMED
    margins = (0.78, 0.72, 0.1) if is_named else panels.WITH_COLOUR_BAR
    panel = sheet.panel(
        title, *(("", "") if is_named else ("Predicted class", "True class")), margins
    )
    picture = panel.imshow(100 * shares, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    if not is_named:
        sheet.colour_bar(picture, "Share (%)")
        sheet.note("The matrices number the classes in alphabetical order.")
        return
    short = [wrapped(name, 10, 1) for name in names]
    panel.set_xticks(range(len(names)), short, rotation=90)
    panel.set_yticks(range(len(names)), short)
    for (row, column), value in np.ndenumerate(100 * shares.to_numpy()):
        if value >= 9.5:
            look = {
                "color": "white" if value > 55 else "black",
                "size": 7.5 if len(names) < 9 else 6.5,
            }
            panel.text(column, row, f"{value:.0f}", ha="center", va="center", **look)
    sheet.note("Shares from 10% on are written in.")


@DIAGNOSTICS.register
class Confusion(Diagnostic):
    NAME, TITLE = "confusion", "Accuracy by class"
    NEEDS = "checkpoints, and images that are labelled with the model's own classes"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        if bench.subject.own_predictions:
            return None

        def of(own: Sample) -> pd.DataFrame:
            table = confusion_counts(bench.model, own, own.labels)
            return table.assign(
                **{key: bench.class_names(table[key]) for key in ("label", "predicted")}
            )

        # These numbers go into papers, so they are of all images unless fewer are asked for.
        return bench.each(
            bench.domains("target", math.inf if bench.options.max_images is None else 1), of
        )

    def other_tables(self, table: pd.DataFrame) -> Mapping[str, pd.DataFrame]:
        return {"class_accuracy": class_accuracy(table)}

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        table = table.astype({"label": str, "predicted": str})
        sheet, names = (
            Sheet(table["target"].nunique(), 2.9),
            sorted({*table["label"], *table["predicted"]}),
        )
        for _, own in table.groupby("target", sort=False):
            _accuracy_panel(sheet, own, colours)
        for _, model in table.groupby("algorithm", sort=False):
            for title, own in panels.by_model(model):
                _matrix_panel(sheet, title, own, names)
        sheet.name_colours(table["algorithm"], colours)
        panels.note_sample(sheet, table)
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "Each class's accuracy, and then the confusion matrices, with all seeds together. A "
            "row of a matrix is a true class, and shows the share of its images that went to each "
            "class."
        )

"""Accuracy by class on the target, and confusion matrices."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic
from dgfreq.analysis.bench import Bench, Sample
from dgfreq.analysis.passes import Images, as_labels, clean_predictions
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet, wrapped
from dgfreq.runs.predictions import predictions

# More classes than this get no names on the axes, and only the worst are listed.
_MOST_NAMED = 12


def confusion_counts(
    model: nn.Module, images: Images, labels: Any, batch_size: int | None = None
) -> pd.DataFrame:
    """Count each pair of true and predicted class. The columns are label, predicted and count."""
    labels, predicted = as_labels(labels, images), clean_predictions(model, images, batch_size)
    pairs = pd.DataFrame({"label": labels.numpy(), "predicted": predicted.numpy()})
    return pairs.value_counts(sort=False).reset_index()


def class_accuracy(table: pd.DataFrame) -> pd.DataFrame:
    """Turn the counts into a row for each model, domain and class, with its accuracy."""
    places = ("dataset", "algorithm", "target", "trial", "run", "domain", "label")
    keys = [key for key in places if key in table]
    right = table["count"].where(table["label"] == table["predicted"], 0)
    sums = table.assign(right=right).groupby(keys, sort=False)[["right", "count"]].sum()
    accuracy = sums["right"] / sums["count"]
    return pd.DataFrame({"accuracy": accuracy, "images": sums["count"]}).reset_index()


def _accuracy_panel(sheet: Sheet, table: pd.DataFrame, colours: Colours) -> None:
    means = 100 * class_accuracy(table).pivot_table("accuracy", "label", "algorithm", sort=False)
    if len(means) > _MOST_NAMED:
        means = means.loc[means.mean(axis=1).nsmallest(_MOST_NAMED).index]
        sheet.note(f"The first panels list the {_MOST_NAMED} hardest classes.")
    title = panels.target_title(table)
    panels.dot_panel(sheet, title, "Accuracy (%)", means, colours).set_xlim(-4, 104)


def _matrix_panel(sheet: Sheet, title: str, table: pd.DataFrame, names: list[str]) -> None:
    counts = table.pivot_table("count", "label", "predicted", aggfunc="sum", fill_value=0)
    counts = counts.reindex(index=names, columns=names, fill_value=0)
    shares = counts.div(counts.sum(axis=1), axis=0)
    if is_named := len(names) <= _MOST_NAMED:
        panel = sheet.panel(title, margins=(0.78, 0.72, 0.1))
    else:
        panel = sheet.panel(title, "Predicted class", "True class", panels.WITH_COLOUR_BAR)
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
            ink, size = "white" if value > 55 else "black", 7.5 if len(names) < 9 else 6.5
            panel.text(column, row, f"{value:.0f}", ha="center", va="center", c=ink, size=size)
    sheet.note("Shares from 10% on are written in.")


@DIAGNOSTICS.register
class Confusion(Diagnostic):
    NAME, TITLE = "confusion", "Accuracy by class"
    NEEDS = "checkpoints, and images that are labelled with the model's own classes"

    def is_stored(self, model: Any) -> bool:
        return bool(model.predictions)

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        if (model := bench.subject.model).predictions:
            tested = predictions(model.run, model.predictions).query("split == 'test'")
            table = tested.value_counts(["domain", "label", "predicted"], sort=False).reset_index()
            images = table.groupby("domain")["count"].transform("sum")
            return table.assign(role="target", images=images)
        if model.predictions_as_labels:
            return None

        def of(images: Sample) -> pd.DataFrame:
            table = confusion_counts(bench.model, images, images.labels)
            names = {key: bench.class_names(table[key]) for key in ("label", "predicted")}
            return table.assign(**names)

        return bench.each(bench.domains("target", bench.all_unless_limited), of)

    def other_tables(self, table: pd.DataFrame) -> Mapping[str, pd.DataFrame]:
        return {"class_accuracy": class_accuracy(table)}

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        table = table.astype({"label": str, "predicted": str})
        sheet = Sheet(table["target"].nunique(), 2.9)
        names = sorted({*table["label"], *table["predicted"]})
        for _, rows in table.groupby("target", sort=False):
            _accuracy_panel(sheet, rows, colours)
        for _, model in table.groupby("algorithm", sort=False):
            for title, rows in panels.by_model(model):
                _matrix_panel(sheet, title, rows, names)
        sheet.name_colours(table["algorithm"], colours)
        panels.note_sample(sheet, table)
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "Which classes does a model get wrong, and what does it take them for? First comes "
            "each class's accuracy, with all seeds together. Then a row of a matrix is a true "
            "class, and shows the share of its images that went to each class."
        )

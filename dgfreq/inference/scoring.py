"""A model's predictions on a folder of images, and their accuracy by class and domain."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from tabulate import tabulate

from dgfreq.datasets.layout import key_of
from dgfreq.datasets.loose import LooseImages
from dgfreq.errors import UserError, listing, suggest
from dgfreq.training.evaluation import fit_channels as fit_channels
from dgfreq.training.evaluation import logits_on


def keep_known_classes(folder: LooseImages, labels: Mapping[str, int], skip: bool) -> None:
    """Refuse the folders that are no class of the model's or, with `skip`, leave them out."""
    names = folder.classes
    if not (unknown := [name for name in names if key_of(name) not in labels]):
        return
    if not skip or unknown == names:
        hint = suggest(unknown[0], labels)
        raise UserError(
            f"The model has no class for these folders:{listing(unknown, 10)}\n"
            f"{hint if len(hint) < 300 else ''} Rename them. Or give --skip_unknown_classes to "
            "leave them out, or --unlabelled to predict without scoring."
        )
    count = folder.keep_classes([name for name in names if name not in unknown])
    folder.notes.append(
        f"Left out {count} images of classes that the model lacks: {', '.join(unknown)}."
    )


@torch.no_grad()
def predictions(
    model: Any, classes: list[str], labels: Mapping[str, int], folder: LooseImages
) -> pd.DataFrame:
    """A row per image: path, predicted, confidence and, if it is labelled, domain and label."""
    data = folder.load()
    best = logits_on(model, data, np.arange(len(data.labels))).softmax(1).max(1)
    confidence, predicted = best.values.cpu().numpy(), best.indices.cpu().numpy()
    if not np.isfinite(confidence).all():
        raise UserError("The model's outputs are not finite.")
    table = pd.DataFrame({"path": data.names})
    if folder.is_labelled:
        table["domain"] = np.array(folder.domain_names())[data.domain_numbers]
        table["label"] = [classes[labels[key_of(data.classes[label])]] for label in data.labels]
    table["predicted"] = [classes[label] for label in predicted]
    return table.assign(confidence=confidence.astype(float).round(4))


def accuracies(table: pd.DataFrame) -> dict[str, Any]:
    """Overall and by class, from 0 to 1. With several domains, the same for each."""
    hits = table["label"] == table["predicted"]
    by_class = hits.groupby(table["label"])
    scores = {
        "accuracy": hits.mean(),
        "mean_class_accuracy": by_class.mean().mean(),
        "images": len(table),
        "classes": {name: {"accuracy": own.mean(), "images": len(own)} for name, own in by_class},
    }
    if table["domain"].nunique() > 1:
        scores["domains"] = {name: accuracies(own) for name, own in table.groupby("domain")}
    return scores


def accuracies_text(scores: Mapping[str, Any]) -> str:
    columns = [*scores.get("domains", {}).items(), ("All", scores)]

    def percent(own: Mapping[str, Any] | None, key: str = "accuracy") -> str:
        return f"{100 * own[key]:.1f}" if own else "-"

    rows = [
        [name, *(percent(own["classes"].get(name)) for _, own in columns), counts["images"]]
        for name, counts in scores["classes"].items()
    ]
    for name, key in (("Mean of classes", "mean_class_accuracy"), ("Overall", "accuracy")):
        rows.append([name, *(percent(own, key) for _, own in columns), scores["images"]])
    header = ["Accuracy (%)", *(name for name, _ in columns), "Images"]
    alignment = ["left", *["right"] * (len(header) - 1)]
    return tabulate(rows, header, disable_numparse=True, colalign=alignment)

"""A model's predictions on a folder or table of images, and their scores by class and domain."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from tabulate import tabulate
from torch import Tensor

from dgfreq.datasets import Data
from dgfreq.datasets.layout import key_of
from dgfreq.datasets.loose import LooseImages
from dgfreq.datasets.progress import progress
from dgfreq.errors import UserError
from dgfreq.inference.classes import ClassMatch, Labels, unknown_classes
from dgfreq.metrics import Predictions, all_metrics
from dgfreq.training.evaluation import groups_of, logits_on, predictions_from

# With more domains, the table of classes has no column for each.
_MOST_COLUMNS = 8


def match_classes(
    folder: LooseImages, known: Mapping[str, Labels], classes: Sequence[str], skip: bool
) -> ClassMatch:
    """Refuse the data's classes that the model lacks or, with `skip`, leave them out."""
    if unknown := [name for name in folder.classes if key_of(name) not in known]:
        kept = [name for name in folder.classes if key_of(name) in known]
        if not (skip and kept):
            raise unknown_classes(unknown, known, may_skip=bool(kept))
        count = folder.keep_classes(kept)
        folder.notes.append(
            f"Left out {count} images of classes that the model lacks: {', '.join(unknown)}."
        )
    return ClassMatch({name: known[key_of(name)] for name in folder.classes}, classes)


def logits_by_domain(model: Any, data: Data) -> Tensor:
    """The logits of all images. A model that adapts meets each domain afresh."""
    done = 0
    with progress("Predicting", len(data.labels), "images") as report:

        def counted(images: Tensor) -> Tensor:
            nonlocal done
            report(done := done + len(images))
            return images

        logits = torch.cat([logits_on(model, data, r, view=counted).cpu() for r in data.domains])
    if not logits.softmax(1).isfinite().all():
        raise UserError("The model's outputs are not finite.")
    return logits


def prediction_table(
    folder: LooseImages, data: Data, logits: Tensor, match: ClassMatch
) -> pd.DataFrame:
    """A row per image: path, predicted, confidence and, if it is labelled, domain and label."""
    table, names = pd.DataFrame({"path": data.names}), np.array(match.names)
    if folder.is_labelled:
        table["domain"] = np.array(folder.domain_names())[data.domain_numbers]
        table["label"] = names[match.of_data][data.labels]
    confidence, predicted = match.among_all(logits).softmax(1).max(1)
    table["predicted"] = names[predicted.numpy()]
    return table.assign(confidence=confidence.double().numpy().round(4))


def _metrics(predictions: Predictions) -> dict[str, float | None]:
    values = {metric.NAME: float(metric(predictions)) for metric in all_metrics()}
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def scores_of(folder: LooseImages, data: Data, logits: Tensor, match: ClassMatch) -> dict[str, Any]:
    """Every metric, overall and for each domain and split. See docs/using-a-model.md."""
    labels = np.array(match.of_data)[data.labels]
    groups = groups_of(data, labels)
    among_all, among_present = predictions_from(match.among_all(logits), labels, groups), None
    if 1 < len(match.present) < len(match.groups):
        # The present classes are in the order of all.
        ranks = np.unique(labels, return_inverse=True)[1]
        among_present = predictions_from(match.among_present(logits), ranks, groups)

    def scores(rows: np.ndarray) -> dict[str, Any]:
        part = among_all[rows]
        result: dict[str, Any] = _metrics(part)
        result |= {"mean_class_accuracy": result["balanced_accuracy"], "images": len(rows)}
        images, hits = np.bincount(part.labels), np.bincount(part.labels, part.correct)
        result["classes"] = {
            name: {"accuracy": right / count, "images": count}
            for name, right, count in zip(match.names, hits, images.tolist(), strict=False)
            if count
        }
        if among_present is not None:
            result["among_present_classes"] = _metrics(among_present[rows])
        return result

    result = scores(np.arange(len(labels))) | {"model_classes": len(match.groups)}
    parts = {
        "domains": np.array(folder.domain_names())[data.domain_numbers],
        "splits": np.array([row.split or "none" for row in folder.read_table().rows]),
    }
    for key, names in parts.items():
        if len(rows_of := pd.Series(names).groupby(names).indices) > 1:
            result[key] = {str(name): scores(rows) for name, rows in rows_of.items()}
    return result


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    alignment = ["left", *["right"] * (len(header) - 1)]
    return tabulate(rows, header, disable_numparse=True, colalign=alignment)


def _class_table(scores: Mapping[str, Any]) -> str:
    domains = scores.get("domains", {})
    columns = [*(domains.items() if len(domains) <= _MOST_COLUMNS else ()), ("All", scores)]

    def percent(part: Mapping[str, Any] | None, key: str = "accuracy") -> str:
        return f"{100 * part[key]:.1f}" if part else "-"

    rows = [
        [name, *(percent(part["classes"].get(name)) for _, part in columns), counts["images"]]
        for name, counts in scores["classes"].items()
    ]
    for name, key in (("Mean of classes", "balanced_accuracy"), ("Overall", "accuracy")):
        rows.append([name, *(percent(part, key) for _, part in columns), scores["images"]])
    return _table(["Accuracy (%)", *(name for name, _ in columns), "Images"], rows)


def _metric_table(title: str, parts: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    metrics = all_metrics()
    rows = [
        [name, *("-" if (v := part[m.NAME]) is None else m.text(v) for m in metrics)]
        for name, part in parts
    ]
    return _table([title, *(metric.NAME for metric in metrics)], rows)


def scores_text(scores: Mapping[str, Any]) -> str:
    splits = [(f"split {name}", part) for name, part in scores.get("splits", {}).items()]
    parts = [*scores.get("domains", {}).items(), *splits, ("All", scores)]
    tables = [_class_table(scores)]
    tables.append(_metric_table(f"Among all {scores['model_classes']} classes", parts))
    if "among_present_classes" in scores:
        narrowed = [(name, part["among_present_classes"]) for name, part in parts]
        tables.append(_metric_table(f"Among the {len(scores['classes'])} present", narrowed))
    return "\n\n".join(tables)

"""Metrics: functions of a model's predictions on labelled images. See docs/leaderboards.md."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dgfreq.errors import UserError
from dgfreq.registry import METRICS

# With more classes than this, a run does not store every probability.
MOST_STORED_CLASSES = 100
_CALIBRATION_BINS = 15


@dataclasses.dataclass
class Predictions:
    """What a model said about N labelled images. Classes are numbers from 0.

    Attributes:
        labels, predicted: the true class, and the one with the highest logit.
        groups: a number for each image's group: the data's `group`, or else its domain and class.
        confidence: the probability of the predicted class.
        loss: the cross-entropy, in nats.
        label_rank: 1 if no class is likelier than the true one, 2 if one is, and so on.
        log_probabilities: (N, classes), or None if they were too many to store.
    """

    labels: np.ndarray
    groups: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    loss: np.ndarray
    label_rank: np.ndarray
    log_probabilities: np.ndarray | None = None

    @property
    def correct(self) -> np.ndarray:
        return self.predicted == self.labels

    @property
    def probabilities(self) -> np.ndarray:
        """(N, classes). Stored predictions have them for up to 100 classes."""
        return np.exp(self.all_classes(), dtype=np.float64)

    def all_classes(self) -> np.ndarray:
        """`log_probabilities`, or an error if they were not stored."""
        if self.log_probabilities is None:
            raise UserError(
                f"With over {MOST_STORED_CLASSES} classes, a run does not store every probability. "
                "Load the metric's plugin in training, or score the model with `dgfreq evaluate`."
            )
        return self.log_probabilities

    def __getitem__(self, images: Any) -> "Predictions":
        """Some of the images, by a mask or their indices."""
        return Predictions(**{k: v[images] for k, v in vars(self).items() if v is not None})

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        names = [name for name, values in vars(parts[0]).items() if values is not None]
        return cls(**{k: np.concatenate([getattr(part, k) for part in parts]) for k in names})


class Metric:
    """A number that sums up `Predictions`. Register a subclass in `METRICS`.

    Class attributes:
        NAME: what `--select_by` and `--metric` call it. The default is the class's name.
        TITLE: what tables call it. The default is `NAME`.
        HIGHER_IS_BETTER: False for an error or a loss.
        PERCENT: it is a share, which tables multiply by 100.
        POOLED: validation scores all its images together, and not each domain by itself.
    """

    NAME: str
    TITLE = ""
    HIGHER_IS_BETTER = True
    PERCENT = True
    POOLED = False

    def __call__(self, predictions: Predictions) -> float:
        """The value, or NaN where it is not defined."""
        raise NotImplementedError

    @property
    def scale(self) -> int:
        return 100 if self.PERCENT else 1

    @property
    def digits(self) -> int:
        return 1 if self.PERCENT else 3

    @property
    def heading(self) -> str:
        return f"{self.TITLE} (%)" if self.PERCENT else self.TITLE

    def text(self, value: float) -> str:
        return f"{self.scale * value:.{self.digits}f}"


def metric_named(name: str) -> Metric:
    metric = METRICS.get(name)()
    metric.NAME, metric.TITLE = name, metric.TITLE or name
    return metric


def all_metrics() -> list[Metric]:
    return [metric_named(name) for name in METRICS.names()]


def record_key(split: str, metric: str) -> str:
    """Such as "val_macro_f1" or, as DomainBed spells it, "env0_in_acc"."""
    return f"{split}_{'acc' if metric == 'accuracy' else metric}"


def mean_by(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The mean of the values for each key that occurs, in the keys' order."""
    _, index, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.bincount(index, values) / counts


@METRICS.register
class Accuracy(Metric):
    NAME = "accuracy"

    def __call__(self, predictions: Predictions) -> float:
        return float(predictions.correct.mean())


@METRICS.register
class BalancedAccuracy(Metric):
    """The mean recall of the classes that occur among the labels."""

    NAME, TITLE = "balanced_accuracy", "balanced accuracy"

    def __call__(self, predictions: Predictions) -> float:
        return float(mean_by(predictions.labels, predictions.correct).mean())


@METRICS.register
class MacroF1(Metric):
    """The mean F1 of the classes that occur among the labels, as in WILDS and Dassl."""

    NAME, TITLE = "macro_f1", "macro-F1"

    def __call__(self, predictions: Predictions) -> float:
        images = np.bincount(predictions.labels)
        hits = np.bincount(predictions.labels, predictions.correct)
        named = np.bincount(predictions.predicted, minlength=len(images))[: len(images)]
        present = images > 0
        return float(np.mean(2 * hits[present] / (images + named)[present]))


@METRICS.register
class Auroc(Metric):
    """The mean area under the ROC curve of each class that occurs, against the rest."""

    NAME, TITLE = "auroc", "AUROC"

    def __call__(self, predictions: Predictions) -> float:
        if len(present := np.unique(predictions.labels)) < 2:
            return math.nan
        areas = []
        for label in present:
            scores, is_positive = predictions.all_classes()[:, label], predictions.labels == label
            positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
            # The share of pairs that are in the right order. A tie counts as half.
            beaten = [np.searchsorted(negatives, positives, side) for side in ("left", "right")]
            areas.append(np.mean(beaten) / len(negatives))
        return float(np.mean(areas))


@METRICS.register
class NegativeLogLikelihood(Metric):
    NAME, TITLE = "nll", "negative log-likelihood"
    HIGHER_IS_BETTER = PERCENT = False

    def __call__(self, predictions: Predictions) -> float:
        return float(predictions.loss.mean(dtype=np.float64))


@METRICS.register
class CalibrationError(Metric):
    """The gap between confidence and accuracy in each bin, weighted by the bin's images."""

    NAME, TITLE = "ece", "calibration error"
    HIGHER_IS_BETTER = False

    def __call__(self, predictions: Predictions) -> float:
        gaps = predictions.confidence - predictions.correct
        # A bin includes its upper edge (Guo et al., 2017).
        bins = np.ceil(predictions.confidence * _CALIBRATION_BINS).astype(int)
        return float(np.abs(np.bincount(bins, gaps)).sum() / len(gaps))


@METRICS.register
class WorstGroup(Metric):
    NAME, TITLE = "worst_group", "worst-group accuracy"
    POOLED = True

    def __call__(self, predictions: Predictions) -> float:
        return float(mean_by(predictions.groups, predictions.correct).min())

"""The metrics against scikit-learn, on predictions with absent classes, ties and a single class."""

import math
import warnings

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn import metrics as sk

from dgfreq.metrics import METRICS, Predictions, metric_named
from dgfreq.training.evaluation import predictions_from


def by_scikit_learn(logits, labels, groups):
    probabilities, predicted = softmax(logits.astype(float), 1), logits.argmax(1)
    present, confidence, hits = np.unique(labels), probabilities.max(1), predicted == labels
    bins = [(confidence > n / 15) & (confidence <= (n + 1) / 15) for n in range(15)]
    with warnings.catch_warnings(action="ignore"):
        # Rounded, so that probabilities which are equal on paper tie.
        areas = [sk.roc_auc_score(labels == c, probabilities[:, c].round(12)) for c in present]
        return {
            "accuracy": sk.accuracy_score(labels, predicted),
            "balanced_accuracy": sk.balanced_accuracy_score(labels, predicted),
            "macro_f1": sk.f1_score(labels, predicted, labels=present, average="macro"),
            "auroc": np.mean(areas),
            "nll": sk.log_loss(labels, probabilities, labels=range(logits.shape[1])),
            "ece": sum(
                b.mean() * abs(hits[b].mean() - confidence[b].mean()) for b in bins if b.any()
            ),
            "worst_group": min(hits[groups == group].mean() for group in set(groups)),
        }


@pytest.mark.parametrize("kind", ["plain", "absent", "ties", "single", "binary"])
def test_each_metric_equals_scikit_learns(kind):
    for seed in range(3):
        rng, classes = np.random.default_rng(seed), 2 if kind == "binary" else 7
        labels = rng.choice({"absent": [1, 4], "single": [3]}.get(kind, classes), 200)
        logits = rng.normal(size=(200, classes)) + 1.5 * np.eye(classes)[labels]
        logits = (logits.round() if kind == "ties" else logits).astype(np.float32)
        groups = rng.choice([0, 5, 900], 200)
        predictions = predictions_from(torch.from_numpy(logits), labels, groups)
        for name, expected in by_scikit_learn(logits, labels, groups).items():
            value = metric_named(name)(predictions)
            assert value == pytest.approx(expected, abs=1e-6, nan_ok=True), name
        assert math.isnan(metric_named("auroc")(predictions)) == (kind == "single")
        if kind == "plain":
            top_3 = sk.top_k_accuracy_score(labels, logits, k=3)
            assert (predictions.label_rank <= 3).mean() == top_3
            rejoined = Predictions.joined([predictions[:50], predictions[50:]])
            np.testing.assert_allclose(rejoined.probabilities, softmax(logits, 1), atol=1e-6)


def test_confident_predictions_keep_their_order_and_their_loss():
    logits = torch.tensor([[0.0, 20], [0, 25], [0, 30], [0, 200]])
    predictions = predictions_from(logits, np.array([0, 1, 1, 1]), np.zeros(4, int))
    assert metric_named("auroc")(predictions) == 1
    assert metric_named("nll")(predictions) == pytest.approx(20 / 4)


def test_each_metric_knows_which_way_is_better():
    labels, eye = np.arange(30) % 3, torch.eye(3)
    good, bad = (predictions_from(5 * eye[(labels + n) % 3], labels, labels) for n in (0, 1))
    for metric in map(metric_named, METRICS.names()):
        assert (metric(good) > metric(bad)) == metric.HIGHER_IS_BETTER, metric.NAME

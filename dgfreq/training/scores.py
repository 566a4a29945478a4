"""The scores that go into a record, from a run's predictions on its splits."""

import contextlib
import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from dgfreq.algorithms.linear_probe import FrozenBackbone
from dgfreq.augment.transfer import to_device
from dgfreq.datasets import Data
from dgfreq.datasets.corruptions import CORRUPTIONS, SEVERITIES
from dgfreq.errors import Interrupted, UserError
from dgfreq.fourier import low_pass, to_range
from dgfreq.metrics import (
    BalancedAccuracy,
    Metric,
    Predictions,
    all_metrics,
    metric_named,
    record_key,
)
from dgfreq.networks.network import BatchNorm
from dgfreq.runs.predictions import Names, StoredPredictions
from dgfreq.training.evaluation import batches, logits_on, predict, run_model
from dgfreq.training.experiment import Experiment
from dgfreq.training.isolation import isolated
from dgfreq.training.probe import gradient_spectrum

_NORM_BATCHES = 500


class Evaluation(NamedTuple):
    """The scores under their keys in a record, and the validation and test predictions by env."""

    scores: dict[str, Any]
    predictions: dict[int, Predictions]


def _defined(scores: dict[str, float]) -> dict[str, float]:
    return {key: value for key, value in scores.items() if math.isfinite(value)}


def _all_scores(split: str, predictions: Predictions) -> dict[str, float]:
    return _defined({record_key(split, m.NAME): float(m(predictions)) for m in all_metrics()})


def _validation_scores(domains: Sequence[Predictions], is_pooled: bool) -> dict[str, float]:
    pooled = Predictions.joined(domains)

    def value(metric: Metric) -> float:
        mean = math.nan if is_pooled or metric.POOLED else statistics.fmean(map(metric, domains))
        # AUROC, for one, is not defined in a domain that has a single class.
        return float(metric(pooled)) if math.isnan(mean) else mean

    scores = {record_key("val", metric.NAME): value(metric) for metric in all_metrics()}
    scores["val_loss"] = statistics.fmean(part.loss.mean(dtype=np.float64) for part in domains)
    return _defined(scores)


def _above_chance(predictions: Predictions) -> dict[str, float]:
    """Balanced accuracy, scaled to be 0 for any model that ignores the image and 1 at best."""
    chance = 1 / len(np.unique(predictions.labels))
    if chance == 1:
        return {}
    return {"above_chance": (BalancedAccuracy()(predictions) - chance) / (1 - chance)}


def _accuracy(model: Any, data: Data, rows: np.ndarray, stop: Any, **view: Any) -> float:
    predicted = logits_on(model, data, rows, stop, **view).argmax(1).cpu().numpy()
    return float(np.mean(predicted == data.labels[rows]))


def _band(name: str, radius: float, images: Tensor) -> Tensor:
    low = low_pass(images, radius)
    return to_range(low if name == "low" else images - low, "minmax")


def _band_scores(experiment: Experiment, radii: Sequence[float], stop: Any) -> dict[str, Any]:
    """Accuracy on the filtered test images, with keys such as "low_4"."""
    model, data, rows = experiment.algorithm, experiment.data, experiment.splits.inside[0]
    views = {
        f"{name}_{radius:g}": functools.partial(_band, name, radius)
        for radius in radii
        for name in ("low", "high")
    }
    accuracies = {key: _accuracy(model, data, rows, stop, view=view) for key, view in views.items()}
    return {"band_acc": accuracies, "band_range": "minmax"}


def corruption_scores(model: Any, data: Data, stop: Any = False) -> dict[str, Any]:
    """Accuracy on each CIFAR-C set, and their mean error in percent."""
    accuracies = {
        f"{name}_{severity}": _accuracy(model, part, part.domains[0], stop)
        for (name, severity), part in data.corruptions.items()
    }
    whole = sum(len(part.labels) for part in data.corruptions.values())
    return {
        "corruption_acc": accuracies,
        "mce": 100 * (1 - statistics.fmean(accuracies.values())),
        "mce_partial": whole != len(CORRUPTIONS) * len(SEVERITIES) * 10000,
    }


def model_size(model: Any) -> dict[str, int]:
    """The parameters of what predicts, and its FLOPs for one image. A multiply-add is two."""
    predictor = model.predictor() if hasattr(model, "predictor") else model
    size = {"parameters": sum(weight.numel() for weight in predictor.parameters())}
    count, device = getattr(model, "EVAL_BATCH", None) or 2, next(model.parameters()).device
    images = torch.linspace(0, 1, count * math.prod(model.input_shape), device=device)
    # The counter misses the CPU's fused attention. A model that it cannot follow loses no run.
    with contextlib.suppress(Exception), sdpa_kernel(SDPBackend.MATH):
        with FlopCounterMode(display=False) as counter:
            run_model(model, [(np.arange(count), images.view(count, *model.input_shape))])
        size["flops"] = counter.get_total_flops() // count
    return size


def evaluate(experiment: Experiment, stop: Any, last: bool, targets: bool = True) -> Evaluation:
    """Score the validation and test images. The `last` evaluation adds training and other sets.

    Validation as a whole and each target get every metric. Other domains get only accuracy.
    """
    model, data, splits = experiment.algorithm, experiment.data, experiment.splits
    metric = selecting_metric(experiment)
    scores: dict[str, Any] = {"table_metric": experiment.settings.dataset.metric}
    scores["selects_lowest"] = not metric.HIGHER_IS_BETTER
    is_cached = isinstance(model, FrozenBackbone) and model.predictor() is model.network
    features = experiment.features if is_cached else None
    predict_on = functools.partial(predict, model, data, stop=stop, features=features)
    held_out = {}
    for env, (inside, outside) in enumerate(zip(splits.inside, splits.outside, strict=True)):
        if env not in splits.targets:
            if len(outside):
                held_out[env] = predict_on(outside)
                scores[f"env{env}_out_acc"] = float(held_out[env].correct.mean())
            if last and len(inside):
                trained_on = predict_on(inside)
                scores[f"env{env}_in_acc"] = float(trained_on.correct.mean())
                if not splits.selecting:  # Nothing else shows whether it has learnt.
                    scores |= _above_chance(trained_on)
        elif targets:
            held_out[env] = predict_on(inside)
            scores |= _all_scores(f"env{env}_in", held_out[env])
            if len(outside):
                scores |= _all_scores(f"env{env}_out", predict_on(outside))
            else:  # The whole domain is the test set. DomainBed finds domains by this key.
                scores[f"env{env}_out_acc"] = scores[f"env{env}_in_acc"]
    if validation := [held_out[env] for env in splits.selecting]:
        scores |= _validation_scores(validation, experiment.settings.protocol.pooled_validation)
        scores |= _above_chance(Predictions.joined(validation))
        if record_key("val", metric.NAME) not in scores:
            raise UserError(
                f"{metric.TITLE} is not defined on the validation images, so it cannot select. "
                "They may all be of one class. Choose another --select_by."
            )
    if last:
        scores |= model_size(model)
    if last and (radii := experiment.hparams.get("test_radii")):
        scores |= _band_scores(experiment, radii, stop)
    if last and data.corruptions:
        scores |= corruption_scores(model, data, stop)
    kept = {*splits.selecting, *splits.targets}
    return Evaluation(scores, {env: part for env, part in held_out.items() if env in kept})


def selecting_metric(experiment: Experiment) -> Metric:
    return metric_named(experiment.hparams.get("select_by", "accuracy"))


def selection_score(experiment: Experiment, scores: Mapping[str, Any]) -> float:
    """The validation score by which the run selects, with a sign that makes higher better."""
    metric = selecting_metric(experiment)
    if (score := scores.get(record_key("val", metric.NAME))) is None:
        return -math.inf
    return score if metric.HIGHER_IS_BETTER else -score


def to_store(
    experiment: Experiment, predictions: Mapping[int, Predictions], step: int
) -> StoredPredictions:
    """An evaluation's predictions in the data's order, with the names of what they are about."""
    data, splits = experiment.data, experiment.splits
    by_env = [splits.held_out(env) for env in predictions]
    order = np.argsort(rows := np.concatenate(by_env))
    rows, envs = rows[order], np.repeat(list(predictions), list(map(len, by_env)))[order]
    images = np.arange(len(data.labels)) if data.names is None else data.names
    columns = {"image": images, "subject": data.subjects, "group": data.groups}
    names = Names(
        list(map(str, data.classes)),
        experiment.settings.dataset.domain_names(),
        {name: list(map(str, texts[rows])) for name, texts in columns.items() if texts is not None},
    )
    joined = Predictions.joined(list(predictions.values()))[order]
    is_test = np.isin(envs, splits.targets)
    return StoredPredictions(step, names, data.domain_numbers[rows], envs, is_test, joined)


def sample(rows: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of `rows`, the same each time."""
    return np.sort(np.random.default_rng(0).permutation(np.sort(rows))[:count])


def probe_gradients(experiment: Experiment, stop: Any) -> list[dict[str, Any]]:
    """The gradient spectrum of each domain's held-out images."""
    model, data, spectra = experiment.algorithm, experiment.data, []
    for env, domain in enumerate(experiment.splits.names):
        rows = sample(experiment.splits.held_out(env), experiment.spec.gradient_probe)
        if len(rows):
            labelled = (
                (images, to_device(data.labels[rows[index]], experiment.device))
                for index, images in batches(model, data, rows, stop)
            )
            with isolated(model):
                spectra.append({"domain": domain} | gradient_spectrum(model, labelled))
    return spectra


@torch.no_grad()
def refit_batch_norm(experiment: Experiment, stop: Any) -> None:
    """Estimate batch-norm statistics afresh on training batches, as averaged weights need."""
    algorithm, modules = experiment.algorithm, experiment.algorithm.predictor().modules()
    norms = [module for module in modules if isinstance(module, BatchNorm) and module.training]
    if not norms:
        return
    buffers = [buffer for norm in norms for buffer in norm.buffers()]
    momenta = [norm.momentum for norm in norms]
    with isolated(algorithm):  # Dropout and layers such as MixStyle stay off.
        for norm in norms:
            norm.reset_running_stats()
            norm.momentum, norm.training = None, True
        for step in range(min(_NORM_BATCHES, experiment.schedule.steps)):
            if stop:
                raise Interrupted
            algorithm.predict(torch.cat([images for images, _ in experiment.minibatches(step)]))
        fitted = [buffer.clone() for buffer in buffers]  # All else that `predict` did is undone.
    for buffer, values in zip(buffers, fitted, strict=True):
        buffer.copy_(values)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum

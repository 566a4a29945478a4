"""The accuracies that go into a record."""

from typing import Any

import numpy as np
import torch

from dgfreq.errors import Interrupted
from dgfreq.networks.modes import evaluating
from dgfreq.networks.network import BatchNorm
from dgfreq.training.evaluation import Evaluator, Score
from dgfreq.training.experiment import Experiment
from dgfreq.training.probe import gradient_spectrum

_NORM_BATCHES = 500


def _evaluator(experiment: Experiment, stop: Any) -> Evaluator:
    algorithm, size = experiment.algorithm, experiment.hparams["image_size"]
    return Evaluator(algorithm.predict, size, experiment.device, algorithm.EVAL_BATCH, stop)


def _validation(experiment: Experiment, scores: list[Score]) -> dict[str, float]:
    if experiment.settings.protocol.pooled_validation:
        accuracy = sum(s.correct for s in scores) / sum(s.images for s in scores)
    else:
        accuracy = float(np.mean([score.accuracy for score in scores]))
    return {"val_acc": accuracy, "val_loss": float(np.mean([score.loss for score in scores]))}


def measure(experiment: Experiment, stop: Any, last: bool, targets: bool = True) -> dict[str, Any]:
    """Validation and test accuracy. The `last` evaluation adds training splits and test sets."""
    data, splits, evaluator = experiment.data, experiment.splits, _evaluator(experiment, stop)
    balanced = experiment.hparams["class_balanced"]
    result: dict[str, Any] = {}
    validation = []
    with evaluating(experiment.algorithm):
        for env in splits.sources + splits.targets * targets:
            if env in splits.targets or last:
                inside = evaluator.score(data, splits.inside[env], balanced)
                result[f"env{env}_in_acc"] = inside.accuracy
            if len(splits.outside[env]):
                outside = evaluator.score(data, splits.outside[env], balanced)
                result[f"env{env}_out_acc"] = outside.accuracy
                if env in splits.sources:
                    validation.append(outside)
            elif env in splits.targets:
                # The whole domain is the test set. DomainBed finds domains by this key.
                result[f"env{env}_out_acc"] = inside.accuracy
        if validation:
            result |= _validation(experiment, validation)
        if last and (radii := experiment.hparams.get("test_radii")):
            result["band_acc"] = evaluator.bands(data, splits.inside[0], radii)
            result["band_range"] = "minmax"
        if last and data.corruptions:
            result |= evaluator.corruptions(data)
    return result


def sample(rows: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of `rows`, the same each time."""
    return np.sort(np.random.default_rng(0).permutation(np.sort(rows))[:count])


def probe_gradients(experiment: Experiment, stop: Any) -> list[dict[str, Any]]:
    """The gradient spectrum of each domain's held-out images."""
    evaluator, spectra = _evaluator(experiment, stop), []
    for env, domain in enumerate(experiment.settings.dataset.domain_names()):
        rows = sample(experiment.splits.held_out(env), experiment.spec.gradient_probe)
        if len(rows):
            batches = evaluator.batches(experiment.data, rows)
            spectra.append({"domain": domain} | gradient_spectrum(experiment.algorithm, batches))
    return spectra


@torch.no_grad()
def refit_batch_norm(experiment: Experiment, stop: Any) -> None:
    """Estimate batch-norm statistics afresh on training batches, as averaged weights need."""
    algorithm, modules = experiment.algorithm, experiment.algorithm.predictor().modules()
    norms = {m: m.momentum for m in modules if isinstance(m, BatchNorm) and m.training}
    if not norms:
        return
    with evaluating(algorithm):  # Dropout and layers such as MixStyle stay off.
        for norm in norms:
            norm.reset_running_stats()
            norm.momentum, norm.training = None, True
        for step in range(min(_NORM_BATCHES, experiment.schedule.steps)):
            if stop:
                raise Interrupted
            algorithm.predict(torch.cat([images for images, _ in experiment.minibatches(step)]))
    for norm, momentum in norms.items():
        norm.momentum = momentum

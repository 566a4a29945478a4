"""The task of `dgfreq adapt`: choosing an adapter's settings, and scoring the adapted model."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dgfreq.errors import UserError
from dgfreq.networks.modes import set_precision
from dgfreq.registry import ADAPTERS
from dgfreq.runs.resolved import ResolvedRun
from dgfreq.signals import StopFlag
from dgfreq.sweeps.derived_task import Derived, run_derived
from dgfreq.sweeps.launch import describe_task as describe_task
from dgfreq.training import checkpoints, reference
from dgfreq.training.code import code_behind
from dgfreq.training.evaluation import batches
from dgfreq.training.experiment import Experiment
from dgfreq.training.isolation import isolated
from dgfreq.training.scores import corruption_scores, evaluate, sample, selection_score

_SOURCE_IMAGES = 512


def identity_of(name: str, batch_size: int) -> tuple[dict[str, int], dict[str, str]]:
    """What an adapter adds to a run's `hparams` and `code`."""
    adapter = ADAPTERS.get(name)
    version = code.version if (code := code_behind(adapter)) else f"revision {adapter.REVISION}"
    hparams = {"adapt_batch_size": batch_size} if adapter.SEES_TARGET else {}
    return hparams, {f"the adapter {name}": version}


def _adapt(experiment: Experiment, run: ResolvedRun, files: list[Path], stop: StopFlag) -> Derived:
    name, batch_size = run.hparams["adapt"], run.hparams.get("adapt_batch_size", 0)
    if not identity_of(name, batch_size)[1].items() <= run.code.items():
        raise UserError(f"The code of {name} changed after `dgfreq adapt` began. Run it again.")
    adapter, data, splits = ADAPTERS.get(name), experiment.data, experiment.splits
    arguments = {"batch_size": batch_size, "seed": experiment.schedule.seed}

    def install(settings: Mapping[str, Any]) -> Any:
        arguments["settings"] = dict(settings)
        experiment.algorithm = adapter(checkpoints.load(files[0]), **arguments)
        set_precision(experiment.algorithm.to(experiment.device), experiment.precision)
        return experiment.algorithm

    def validation(settings: Mapping[str, Any]) -> float:
        install(settings)
        scores, _ = evaluate(experiment, stop, last=False, targets=False)
        print(f"{dict(settings)}: {scores['val_acc']:.1%} on validation")
        return selection_score(experiment, scores)

    model, rows = install(adapter.SETTINGS[0]), np.concatenate(splits.training)
    with isolated(model), torch.no_grad():
        indexed = batches(model, data, sample(rows, _SOURCE_IMAGES), stop)
        statistics = model.source_statistics(images for _, images in indexed)
    arguments["statistics"] = {key: tensor.cpu() for key, tensor in statistics.items()}
    has_choice = splits.selecting and len(adapter.SETTINGS) > 1
    model = install(max(adapter.SETTINGS, key=validation) if has_choice else adapter.SETTINGS[0])

    evaluation = evaluate(experiment, stop, last=False)
    evaluation.scores["adapter_settings"] = model.settings
    if data.corruptions:
        evaluation.scores.update(corruption_scores(model, data, stop))
    contents = {
        "adapter": name,
        "arguments": arguments,
        "model": checkpoints.read(files[0]),
        "classes": [str(name) for name in data.classes],
        "reference_output": reference.output_of(model, model.input_shape),
    }
    caveat = f"Has seen unlabelled target images, in shuffled batches of {batch_size}."
    caveats = {f"saw_target_in_batches_of_{batch_size}": caveat} if adapter.SEES_TARGET else {}
    return Derived(contents, evaluation, files[:1], caveats)


run_task = functools.partial(run_derived, _adapt)

"""The task of `dgfreq average`: an average of several runs' weights, or their ensemble."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from dgfreq.errors import UserError
from dgfreq.networks.modes import set_precision
from dgfreq.runs.resolved import ResolvedRun
from dgfreq.signals import StopFlag
from dgfreq.sweeps.derived_task import Derived, run_derived
from dgfreq.sweeps.launch import describe_task as describe_task
from dgfreq.training import checkpoints, reference
from dgfreq.training.ensemble import Ensemble
from dgfreq.training.experiment import Experiment
from dgfreq.training.scores import evaluate, refit_batch_norm, selection_score

Weights = Mapping[str, Tensor]


def _with_member(mean: Weights, count: int, new: Weights) -> Weights:
    """The mean of `count` members and one more. Counters stay those of the first."""
    return {
        name: old.lerp(new[name], 1 / (count + 1)) if old.is_floating_point() else old
        for name, old in mean.items()
    }


def greedy_choice(
    members: Iterator[Weights], validation: Callable[[Weights, int], float]
) -> tuple[Weights, list[int]]:
    """Keep each member unless the average's score falls with it (Rame et al., 2022).

    `validation` scores an average of so many members. Returns the average, and who is in it.
    """
    mean, kept = next(members), [0]
    best = validation(mean, 1)
    for index, member in enumerate(members, 1):
        candidate = _with_member(mean, len(kept), member)
        if (score := validation(candidate, len(kept) + 1)) >= best:
            mean, best, kept = candidate, score, [*kept, index]
    return mean, kept


def _average(
    experiment: Experiment, files: Sequence[Path], greedy: bool, stop: StopFlag
) -> list[Path]:
    """Put the average into the algorithm. Returns the files that are in it."""
    algorithm = experiment.algorithm

    def install(weights: Weights, count: int) -> None:
        algorithm.load_weights(weights)
        if count > 1:
            refit_batch_norm(experiment, stop)

    def validation(weights: Weights, count: int) -> float:
        install(weights, count)
        scores, _ = evaluate(experiment, stop, last=False, targets=False)
        return selection_score(experiment, scores)

    first = checkpoints.read(files[0])
    install(first["weights"], 1)
    algorithm.steps, expected = first["step"] + 1, first["reference_output"]
    shape = algorithm.input_shape
    if expected is not None and not reference.reproduces(algorithm, shape, expected):
        raise UserError(
            f"The present code does not give the model of {files[0]}. Launch again first."
        )
    others = (checkpoints.read(file)["weights"] for file in files[1:])
    members = itertools.chain([first["weights"]], others)
    mean, kept = greedy_choice(members, validation if greedy else lambda *_: 0.0)
    install(mean, len(kept))
    return [files[index] for index in kept]


def _merge(experiment: Experiment, run: ResolvedRun, files: list[Path], stop: StopFlag) -> Derived:
    if (method := run.hparams["average"]) == "ensemble":
        members = [checkpoints.read(file) for file in files]
        contents = {"members": members, "classes": members[0].get("classes")}
        model: Any = Ensemble(list(map(checkpoints.load, files)), len(experiment.data.classes))
        set_precision(model.to(experiment.device), experiment.precision)
        experiment.algorithm = model
    else:
        files = _average(experiment, files, method == "greedy", stop)
        contents = checkpoints.model_contents(experiment, experiment.schedule.steps - 1)
    return Derived(contents, evaluate(experiment, stop, last=True), files)


run_task = functools.partial(run_derived, _merge)

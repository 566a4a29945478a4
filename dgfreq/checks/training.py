"""Checks that a method trains as its author meant it to."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dgfreq.checks.devices import PretendGPU, WouldFailOnGPU
from dgfreq.checks.trial import CLASSES, Trial, Unsound, first_images, logits, origin, take
from dgfreq.errors import UserError
from dgfreq.hparams import HParam
from dgfreq.training.evaluation import predict
from dgfreq.training.experiment import Experiment

_LEARNT, _ABOVE_CHANCE, _MOST_STEPS = 0.5, 0.3, 200
_EARLY_STEPS, _LATE_STEPS = (0, 1), (4000, 4001)
# Hyperparameters and their values, as a key of a cache.
Changes = tuple[tuple[str, Any], ...]


def learns(trial: Trial) -> str:
    if not trial.method.TRAINS:
        return "It says, with TRAINS, that it has nothing to learn."
    run = trial.start({"batch_size": 3 * trial.hparams["batch_size"]})
    held_out = np.concatenate([run.splits.outside[env] for env in run.splits.sources])
    accuracies = []
    for step in range(_MOST_STEPS):
        if broken := [k for k, value in take(run, [step])[0].items() if not math.isfinite(value)]:
            line = trial.lines_with(rf"\b{broken[0]}\b")[0]
            raise Unsound(f"It diverges: {broken[0]}{line} is not finite at step {step}.")
        if step % 20 == 19:
            found = predict(run.algorithm, run.data, held_out)
            accuracies.append(accuracy := np.mean(found.predicted == found.labels))
            # A strong augmentation may keep it low, but not as unsteady as luck.
            if accuracy >= _LEARNT or (
                len(accuracies) > 3 and min(accuracies[-4:]) >= _ABOVE_CHANCE
            ):
                return f"It learns: {accuracy:.0%} of held-out images after {step + 1} steps."
            if step > 50 and not run.has_moved():
                raise Unsound("It does not learn: the model's weights never move.")
    raise Unsound(
        f"It does not learn: {accuracy:.0%} of held-out images after {_MOST_STEPS} steps, where "
        f"chance is {1 / CLASSES:.0%}. Check the loss's sign, the pairing of images with labels, "
        "and that gradients are zeroed."
    )


class _Outcome(NamedTuple):
    """What a few steps lead to.

    Attributes:
        tensors: the weights, and the logits of some images.
        unmoved: the trainable parameters that are as before, and whether each had a gradient.
    """

    tensors: list[Tensor]
    unmoved: dict[str, bool]


@functools.cache
def _outcome(trial: Trial, changes: Changes) -> _Outcome:
    run, with_gradient = trial.start(dict(changes)), set[Tensor]()
    trainable = {k: p for k, p in run.algorithm.named_parameters() if p.requires_grad}
    start = {name: parameter.detach().clone() for name, parameter in trainable.items()}
    for parameter in trainable.values():
        parameter.register_post_accumulate_grad_hook(with_gradient.add)
    take(run, _EARLY_STEPS)
    with contextlib.suppress(Exception):  # It may rely on something that a skipped step does.
        take(run, _LATE_STEPS)
    unmoved = {k: p in with_gradient for k, p in trainable.items() if torch.equal(p, start[k])}
    tensors = [*run.algorithm.state_dict().values(), logits(run.algorithm, first_images(run))]
    return _Outcome(tensors, unmoved)


def _other_values(name: str, declared: HParam, value: Any) -> list[Changes]:
    """Valid values that are far from the present one."""
    options = [*declared.allowed, *getattr(declared, "options", ())]
    if isinstance(value, bool):
        options = [not value]
    elif isinstance(value, int) and not declared.allowed:
        options += [1, 2, 0]
    elif isinstance(value, float) and not declared.allowed:
        options += [min(10 * value or 1.0, declared.limits[1]), value / 10, 0.0]
    elif isinstance(value, list):
        options = [tuple(value[1:] or [1]), (2,)]
    valid: list[Changes] = []
    for option in dict.fromkeys(options):
        with contextlib.suppress(UserError):
            if declared.check(name, option) != value:
                valid.append(((name, option),))
    return valid


def _settings(trial: Trial, without: str = "") -> Iterator[tuple[Changes, _Outcome]]:
    """The method as it is, and then with each hyperparameter changed, to switch on its parts."""
    yield (), _outcome(trial, ())
    for name, declared in trial.declared.items():
        for change in _other_values(name, declared, trial.hparams[name])[:2]:
            try:
                outcome = None if name == without else _outcome(trial, change)
            except Exception:  # That value does not suit so small a run.
                continue
            if outcome:
                yield change, outcome


def trains_every_parameter(trial: Trial) -> str:
    unmoved = _outcome(trial, ()).unmoved if trial.method.TRAINS else {}
    for _, outcome in _settings(trial):
        if not (unmoved := {k: v for k, v in unmoved.items() if k in outcome.unmoved}):
            return "Every trainable parameter trains."
    causes = []
    for has_gradient, cause in (
        (False, "never get a gradient. Look for a `detach`, or use `self.freeze`"),
        (True, "get a gradient, but never move. Look for an optimiser that is not stepped"),
    ):
        if names := [name for name in unmoved if unmoved[name] is has_gradient]:
            shown = ", ".join(map(trial.attribute, names[:3]))
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            causes.append(f"The trainable parameters {shown}{more} {cause}.")
    raise Unsound(" ".join(causes))


def _has_effect(trial: Trial, name: str, changes: list[Changes]) -> bool:
    for setting, outcome in _settings(trial, without=name):
        for change in changes[:1] if setting else changes:
            try:
                tensors = _outcome(trial, setting + change).tensors
            except Exception:  # To fail is an effect too.
                return True
            if len(tensors) != len(outcome.tensors):
                return True
            if not all(map(torch.equal, tensors, outcome.tensors)):
                return True
    return False


def uses_its_hyperparameters(trial: Trial) -> str:
    idle, untried = [], []
    for name, declared in trial.declared.items():
        if not (changes := _other_values(name, declared, trial.hparams[name])):
            untried.append(name)
        elif not _has_effect(trial, name, changes):
            idle.append(name + trial.lines_with(rf"""["']{name}["']""")[-1])
    if idle:
        raise Unsound(
            f"The hyperparameter {' and '.join(idle)} changes neither weights nor predictions. It "
            "is not read, or weighs a term that has no gradient."
        )
    but = f", but {', '.join(untried)} has no other value to try" if untried else ""
    return f"Each hyperparameter that it adds changes the model{but}."


def suits_a_gpu(trial: Trial) -> str:
    gpu = PretendGPU()
    with gpu.active():
        run = trial.start()
    gpu.watch(run.algorithm)
    for step in (*_EARLY_STEPS, *_LATE_STEPS):
        try:
            _step_on(gpu, run, step)
        except WouldFailOnGPU as error:
            raise Unsound(f"It would fail on a GPU{origin(error)}: {error}.") from None
        except Exception as error:
            if step in _EARLY_STEPS or "cuda" in str(error).lower():
                raise
    return "It leaves no tensor on the host, and does not insist on a GPU."


def _step_on(gpu: PretendGPU, run: Experiment, step: int) -> None:
    minibatches = run.minibatches(step)
    with gpu.active():
        if run.algorithm.TRAINS:
            with run.optimization.at(step):
                run.algorithm.update(minibatches)
        logits(run.algorithm, minibatches[0][0])

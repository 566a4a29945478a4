"""Compiled and replayed steps: when they are used, and the check that they are the plain ones."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from dgfreq.errors import UserError
from dgfreq.spec import untried_gpu_paths
from dgfreq.training.compiling import CompiledBlocks, compiled
from dgfreq.training.experiment import Experiment
from dgfreq.training.replay import Replay
from dgfreq.training.whole_step import WholeStep

# A graph's first step is plain and its second is recorded. Two more show what it has frozen.
_CHECKED_STEPS = 4
# On an H100, compiling takes up to 80 s and saves at least 5 ms a step.
_STEPS_THAT_PAY = 16_000


class FastStepFailed(Exception):
    """The model may now be wrong, so the run must go back to its last save."""


def compiles(wanted: str, device: torch.device, planned_steps: int) -> bool:
    """`--compile`, for that many steps in all of the runs that share compiled code."""
    if wanted != "auto":
        return wanted == "on"
    return device.type == "cuda" and untried_gpu_paths() and planned_steps >= _STEPS_THAT_PAY


def _graphs_work_on(device: torch.device) -> bool:
    return device.type == "cuda"


class FastSteps:
    """Takes an experiment's steps in the fastest way that is allowed.

    Attributes:
        mode: that way in words, or "plain" if there is none.
    """

    def __init__(self, experiment: Experiment, compile: bool) -> None:
        self.experiment, algorithm = experiment, experiment.algorithm
        self.blocks = CompiledBlocks(algorithm) if compile else None
        self.on_device, self.whole, self.replay = None, None, None
        if newer := compile or untried_gpu_paths():
            self.on_device = experiment.batches.on_device(compiled if compile else lambda own: own)
        # A graph repeats kernels and skips Python, so only a method that declares it is recorded.
        if _graphs_work_on(experiment.device) and vars(type(algorithm)).get("REPLAYABLE"):
            if newer:
                self.whole = WholeStep(algorithm, self.on_device or (lambda *batch: batch))
            elif experiment.settings.architecture.replayable:
                self.replay = Replay(algorithm)
        ways = {"compiled": self.blocks, "graphed": self.whole, "replayed": self.replay}
        self.mode = ", ".join(name for name, used in ways.items() if used) or "plain"
        self.twin: Experiment | None = None
        self.checks_left = _CHECKED_STEPS

    def _step(self, step: int) -> dict[str, Any]:
        experiment = self.experiment
        with self.blocks.active() if self.blocks else contextlib.nullcontext():
            draw = experiment.draw(step)
            if self.whole and self.on_device:
                return self.whole.update([draw.rows, draw.uniform])
            batch = experiment.batches.make(draw, self.on_device)
            if self.whole:
                return self.whole.update(batch)
            return (self.replay or experiment.algorithm).update(draw.by_domain(*batch))

    def __call__(self, step: int) -> dict[str, Any]:
        try:
            return self._checked_step(step) if self.checks_left else self._step(step)
        except (FastStepFailed, UserError):
            raise
        except Exception as error:  # If the method is at fault, the plain step fails in its turn.
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            raise FastStepFailed(f"{self.mode} step {step} failed ({reason})") from error

    def _checked_step(self, step: int) -> dict[str, Any]:
        """The fast step, after a twin of the model has taken the plain one from the same state."""
        real = self.experiment
        self.twin = twin = self.twin or Experiment(
            real.settings, real.data, real.device, real.precision, real.splits
        )
        twin.algorithm.load_training_state(copy.deepcopy(real.algorithm.training_state()))
        before = [part.clone() for part in _weights(real)]
        fast, exact = self._step(step), real.precision == "fp32" and real.device.type == "cpu"
        with twin.optimization.at(step):  # Both are compared before their `after_step`.
            plain = twin.update(twin.minibatches(step))
            differing = next(_differences(plain, fast, before, twin, real, exact), None)
        if differing:
            raise FastStepFailed(
                f"{self.mode} step {step} differed from the plain one in {differing}"
            )
        self.checks_left -= 1
        if not self.checks_left:
            self.twin = None
        return fast


def accelerate(experiment: Experiment, compile: bool) -> None:
    fast = FastSteps(experiment, compile)
    experiment.fast = fast if fast.mode != "plain" else None


def _flat(tensors: Iterable[Tensor], like: Experiment) -> Tensor:
    parts = [tensor.detach().flatten().float() for tensor in tensors if tensor.is_floating_point()]
    return torch.cat([torch.zeros(1, device=like.device), *parts])


def _weights(experiment: Experiment) -> tuple[Tensor, Tensor]:
    algorithm = experiment.algorithm
    return _flat(algorithm.parameters(), experiment), _flat(algorithm.buffers(), experiment)


def _differences(
    plain: dict[str, Any],
    fast: dict[str, Any],
    before: list[Tensor],
    twin: Experiment,
    real: Experiment,
    exact: bool,
) -> Iterator[str]:
    """What differs by more than rounding can explain.

    Adam turns rounding in a gradient near 0 into a step of full size, so the direction of an update
    gets a wide margin. Its length, which shows the rate, gets a narrow one.
    """
    of_values, of_direction = (0.002, 0.2) if exact else (0.03, 0.75)
    for name in plain.keys() | fast.keys():
        right, value = (float(own.get(name, "nan")) for own in (plain, fast))
        if not abs(value - right) <= of_values * (abs(right) + 0.1):
            yield f"{name} ({value:.4g} against {right:.4g})"
    parts = zip(("the weights", "the buffers"), before, _weights(twin), _weights(real), strict=True)
    for name, start, expected, found in parts:
        if not start.shape == expected.shape == found.shape:
            continue  # The method makes or resizes some of them as it goes.
        moved, rounding = (expected - start).norm(), 1e-7 * start.norm()
        same_length = abs((found - start).norm() - moved) <= 0.1 * moved + rounding
        if not (same_length and (found - expected).norm() <= of_direction * moved + rounding):
            yield name

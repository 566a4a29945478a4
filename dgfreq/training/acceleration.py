"""Compiled and replayed steps, and when they are used. See docs/speed.md."""

import contextlib
from typing import Any

import torch

from dgfreq.algorithms import Algorithm
from dgfreq.algorithms.base import Minibatches
from dgfreq.errors import UserError
from dgfreq.training.compiling import CompiledBlocks
from dgfreq.training.experiment import Experiment
from dgfreq.training.replay import Replay

# On an H100, compiling the augmentation saves 9 ms a step. It takes 2 s, or 24 the first time.
_STEPS_THAT_PAY = 1000


class FastStepFailed(Exception):
    """The model may now be wrong, so the run must go back to its last save."""


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _is_replayable(experiment: Experiment) -> bool:
    """A graph repeats the kernels of `losses` and skips Python, so a method must declare it."""
    method = type(experiment.algorithm)
    return (
        vars(method).get("REPLAYABLE", False)
        and (method.update, method.backward) == (Algorithm.update, Algorithm.backward)
        and experiment.settings.architecture.replayable
        and experiment.hparams.get("accumulate", 1) == 1
    )


class FastUpdate:
    """`experiment.update`, with compiled blocks, as a replayed graph, or both.

    Attributes:
        ways: those in which the latest update was made.
    """

    def __init__(self, experiment: Experiment, compiles: bool, replays: bool) -> None:
        algorithm, self.plain_update, self.ways = (
            experiment.algorithm,
            experiment.update,
            list[str](),
        )
        self.blocks = CompiledBlocks(algorithm) if compiles else None
        self.compiling = self.blocks.active if self.blocks else contextlib.nullcontext
        self.replay = (
            Replay(experiment.algorithm, self._update, self.compiling) if replays else None
        )

    def _update(self, minibatches: Minibatches) -> dict[str, Any]:
        with self.compiling():
            return self.plain_update(minibatches)

    def __call__(self, minibatches: Minibatches) -> dict[str, Any]:
        try:
            values = (self.replay.update if self.replay else self._update)(minibatches)
        except UserError:
            raise
        except Exception as error:  # If the method is at fault, the plain step fails in its turn.
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            raise FastStepFailed(reason) from error
        self.ways = ["compiled"] if self.blocks and self.blocks.has_run else []
        if self.replay and self.replay.graph:
            self.ways.append("replayed")
        return values


def compile_augmentation(experiment: Experiment, wanted: str, runs: int = 1) -> None:
    """Follow `--compile`, where that many runs share the compiled code."""
    pays = wanted == "auto" and runs * experiment.schedule.steps >= _STEPS_THAT_PAY
    experiment.batches.compiles = _is_gpu(experiment.device) and (pays or wanted == "on")


def accelerate_updates(experiment: Experiment, compiles: bool) -> None:
    replays = _is_gpu(experiment.device) and _is_replayable(experiment)
    experiment.fast = FastUpdate(experiment, compiles, replays) if compiles or replays else None

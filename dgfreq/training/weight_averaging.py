"""The trainer's one hook for reporting an average of the weights instead of the latest ones."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dgfreq.training.experiment import Experiment
from dgfreq.training.scores import (
    Evaluation,
    evaluate,
    refit_batch_norm,
    selecting_metric,
    selection_score,
)
from dgfreq.training.swad import Swad, SwadState, running_mean


class Outcome(NamedTuple):
    """An evaluation, whether it makes a record, and whether the run ends with it."""

    evaluation: Evaluation
    is_recorded: bool
    is_last: bool


class NoAveraging:
    """Reports the latest weights."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment

    def _not_frozen(self, tensors: list[Tensor]) -> list[Tensor]:
        frozen = {t.data_ptr() for t in self.experiment.algorithm.frozen_weights().values()}
        return [t for t in tensors if t.data_ptr() not in frozen and t.is_floating_point()]

    def after_step(self, step: int) -> None:
        """Called after the update `step`, which counts from 0."""

    @contextlib.contextmanager
    def reported_model(self) -> Iterator[None]:
        """A block in which the algorithm has the weights that are scored and saved."""
        yield

    def evaluate(self, step: int, last: bool, stop: Any, save: Callable[[], None]) -> Outcome:
        """`save` must be called before the model is changed for good."""
        return Outcome(evaluate(self.experiment, stop, last), True, last)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned."""


class SwadAveraging(NoAveraging):
    """The run has one record, so that every selection rule takes the average."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        parameters = self._not_frozen(list(experiment.algorithm.predictor().parameters()))
        self.swad = Swad(parameters, experiment.hparams)

    def after_step(self, step: int) -> None:
        self.swad.after_step()

    def _loss(self, scores: Mapping[str, Any]) -> float:
        """Cross-entropy, as published, unless the run selects by another metric than accuracy."""
        metric = selecting_metric(self.experiment)
        if metric.NAME == "accuracy":
            return scores["val_loss"]
        score = selection_score(self.experiment, scores)
        return 1 - score if metric.HIGHER_IS_BETTER else -score

    def evaluate(self, step: int, last: bool, stop: Any, save: Callable[[], None]) -> Outcome:
        evaluation = evaluate(self.experiment, stop, last=False, targets=False)
        self.swad.close_segment(self._loss(evaluation.scores), step)
        if not (last or self.swad.state.overfitted):
            return Outcome(evaluation, False, False)
        save()
        window = self.swad.install()
        self.swad.state = SwadState()  # So that the last save is small.
        refit_batch_norm(self.experiment, stop)
        evaluation = evaluate(self.experiment, stop, last=True)
        evaluation.scores["swad_window"] = window
        return Outcome(evaluation, True, True)

    def state_dict(self) -> dict[str, Any]:
        return self.swad.state_dict()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.swad.load_state_dict(saved)


class MovingAverage(NoAveraging):
    """SMA (Arpit et al., 2022): the mean of the weights and statistics since `sma_start` updates.

    As in the authors' code, the mean begins with the weights that update `sma_start` starts from.
    """

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        self.mean: list[Tensor] = []

    def _weights(self) -> list[Tensor]:
        model = self.experiment.algorithm.predictor()
        return self._not_frozen([*model.parameters(), *model.buffers()])

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        if (count := step + 3 - self.experiment.hparams["sma_start"]) > 0:
            self.mean = running_mean(self.mean, self._weights(), count)

    @contextlib.contextmanager
    def reported_model(self) -> Iterator[None]:
        weights = [weight.data for weight in self._weights()] if self.mean else []
        latest = [weight.clone() for weight in weights]
        try:
            for weight, mean in zip(weights, self.mean, strict=True):
                weight.copy_(mean)
            yield
        finally:
            for weight, before in zip(weights, latest, strict=True):
                weight.copy_(before)

    def state_dict(self) -> dict[str, Any]:
        return {"mean": self.mean}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.mean = [mean.to(self.experiment.device) for mean in saved["mean"]]


def averaging_for(experiment: Experiment) -> NoAveraging:
    if experiment.hparams["swad"]:
        return SwadAveraging(experiment)
    return MovingAverage(experiment) if experiment.hparams["sma"] else NoAveraging(experiment)

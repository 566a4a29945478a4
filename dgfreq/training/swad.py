"""SWAD: dense weight averaging over a window chosen by validation loss (Cha et al., 2021)."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Segment(NamedTuple):
    """The mean weights of the steps between two evaluations, and the later one's loss and step."""

    weights: list[Tensor]
    loss: float
    step: int


@dataclasses.dataclass
class SwadState:
    """What SWAD remembers between evaluations. Only `segment` takes room on a GPU.

    Attributes:
        segment, segment_steps: the running mean since the last evaluation, and its length.
        recent: the latest segments, as many as the longer of the two patiences.
        optimum: the step at which the loss stopped falling, once that is known.
        threshold: the loss above which the model counts as overfitted.
        mean, window: the average so far, and the last step of each segment in it.
    """

    segment: list[Tensor] = dataclasses.field(default_factory=list)
    segment_steps: int = 0
    recent: list[Segment] = dataclasses.field(default_factory=list)
    optimum: int | None = None
    threshold: float = 0.0
    mean: list[Tensor] = dataclasses.field(default_factory=list)
    window: list[int] = dataclasses.field(default_factory=list)
    overfitted: bool = False


class Swad:
    """Averages every step's weights into segments, one per evaluation, and those into a window.

    The optimum is the first segment whose loss is the least of `n_converge` in a row. The window
    closes before the first `n_tolerance` in a row whose losses exceed the mean of those
    `n_converge` by the share `tolerance_ratio`.

    The segments are exactly those that the authors' code averages, since it made the published
    figures. It differs from their paper: it reaches back before the optimum, and it counts the
    segments around the optimum more than once.
    """

    def __init__(self, parameters: Sequence[Tensor], hparams: Mapping[str, Any]) -> None:
        self.parameters, self.state = list(parameters), SwadState()
        self.n_converge, self.n_tolerance = hparams["swad_n_converge"], hparams["swad_n_tolerance"]
        self.ratio = hparams["swad_tolerance_ratio"]

    def state_dict(self) -> dict[str, Any]:
        return vars(self.state) | {"recent": [tuple(segment) for segment in self.state.recent]}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.state = SwadState(**{**saved, "recent": [Segment(*row) for row in saved["recent"]]})
        self.state.segment = [mean.to(self.parameters[0].device) for mean in self.state.segment]

    @torch.no_grad()
    def after_step(self) -> None:
        state = self.state
        state.segment_steps += 1
        state.segment = running_mean(state.segment, self.parameters, state.segment_steps)

    def close_segment(self, loss: float, step: int) -> None:
        state = self.state
        if not state.segment_steps:  # The run was saved after closing it, and has resumed.
            return
        state.recent.append(Segment([mean.cpu() for mean in state.segment], loss, step))
        del state.recent[: -max(self.n_converge, self.n_tolerance)]
        state.segment, state.segment_steps = [], 0
        watched = state.recent[-self.n_tolerance :]
        if state.optimum is None:
            self._look_for_optimum()
        elif watched[0].step >= state.optimum:
            state.overfitted = not self._in_valley(watched)
            if not state.overfitted:
                self._include(watched[0])

    def _in_valley(self, segments: Sequence[Segment]) -> bool:
        return any(segment.loss <= self.state.threshold for segment in segments)

    def _look_for_optimum(self) -> None:
        state, latest = self.state, self.state.recent[-self.n_converge :]
        losses = [segment.loss for segment in latest]
        if len(latest) < self.n_converge or losses[0] > min(losses):
            return
        state.optimum = latest[0].step
        state.threshold = (1 + self.ratio) * statistics.fmean(losses)
        # It stands for the average only until a first segment is included.
        state.mean = latest[0].weights
        lead = state.recent[: abs(self.n_tolerance - self.n_converge) + 1]
        start = 1
        if self.n_tolerance > self.n_converge:
            too_high = [n for n, segment in enumerate(lead) if segment.loss > state.threshold]
            start = too_high[-1] + 2 if too_high else 1
        for segment in lead[start:]:
            self._include(segment)

    def _include(self, segment: Segment) -> None:
        state = self.state
        if segment.weights:
            state.window.append(segment.step)
            state.mean = running_mean(state.mean, segment.weights, len(state.window))

    @torch.no_grad()
    def install(self) -> list[int]:
        """Put the average into the model. Returns the last step of each segment in it."""
        state = self.state
        if state.optimum is None:  # The loss never stopped falling.
            self._include(state.recent[-1])
        elif not state.overfitted:
            rest = state.recent[-self.n_tolerance :][1:]
            while self._in_valley(rest):
                self._include(rest.pop(0))
        for parameter, average in zip(self.parameters, state.mean, strict=True):
            parameter.copy_(average)
        return state.window or [state.optimum or 0]


def running_mean(mean: list[Tensor], new: Sequence[Tensor], count: int) -> list[Tensor]:
    """The mean of `count` sets of weights, from the mean of the earlier ones and the `new` one."""
    if count == 1:
        return [tensor.detach().clone() for tensor in new]
    torch._foreach_lerp_(mean, list(new), 1 / count)
    return mean

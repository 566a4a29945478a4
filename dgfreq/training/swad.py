"""SWAD: dense weight averaging over a window chosen by validation loss (Cha et al., 2021)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


class Swad:
    """Averages every step's weights into segments, one per evaluation, and those into a window.

    The window opens with the first segment whose loss is the least of `n_converge` in a row. It
    closes before the first `n_tolerance` in a row whose losses exceed the mean of those
    `n_converge` by the share `tolerance_ratio`. As in the authors' code, segments count equally,
    and a run that never converges gives its last segment.
    """

    def __init__(self, parameters: Sequence[Tensor], hparams: Mapping[str, Any]) -> None:
        self.parameters, self.hparams = list(parameters), hparams
        self.state: dict[str, Any] = {
            "segment": None,  # The running mean since the last evaluation, and its steps.
            "segment_steps": 0,
            "pending": [],  # (weights, loss, last step) of segments that are not yet decided.
            "threshold": None,
            "mean": None,
            "window": [],  # The last step of each segment in the mean.
        }

    @torch.no_grad()
    def after_step(self) -> None:
        state = self.state
        state["segment_steps"] += 1
        state["segment"] = _averaged(state["segment"], self.parameters, state["segment_steps"])

    def close_segment(self, loss: float, step: int) -> None:
        state, pending = self.state, self.state["pending"]
        pending.append((state["segment"], loss, step))
        state["segment"], state["segment_steps"] = None, 0
        if state["threshold"] is None:
            del pending[: -self.hparams["swad_n_converge"]]
            losses = [loss for _, loss, _ in pending]
            if len(losses) < self.hparams["swad_n_converge"] or losses[0] > min(losses):
                return
            ratio = 1 + self.hparams["swad_tolerance_ratio"]
            state["threshold"] = ratio * sum(losses) / len(losses)
        while any(loss <= state["threshold"] for _, loss, _ in pending):
            weights, _, last = pending.pop(0)
            state["window"].append(last)
            state["mean"] = _averaged(state["mean"], weights, len(state["window"]))

    @property
    def overfitted(self) -> bool:
        opened = self.state["threshold"] is not None
        return opened and len(self.state["pending"]) >= self.hparams["swad_n_tolerance"]

    @torch.no_grad()
    def install(self) -> list[int]:
        """Put the average into the model. Returns the last step of each segment in it."""
        state = self.state
        weights = state["mean"] if state["window"] else state["pending"][-1][0]
        for parameter, average in zip(self.parameters, weights, strict=True):
            parameter.copy_(average)
        return state["window"] or [state["pending"][-1][2]]


def _averaged(mean: list[Tensor] | None, new: Sequence[Tensor], count: int) -> list[Tensor]:
    if mean is None:
        return [tensor.detach().clone() for tensor in new]
    torch._foreach_lerp_(mean, list(new), 1 / count)
    return mean

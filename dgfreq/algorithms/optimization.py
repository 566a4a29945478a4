"""One step of any method: counting it, the schedule, the probe and the clipping."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dgfreq.algorithms.base import Algorithm
from dgfreq.algorithms.optimizers import match_layouts, parameters_of
from dgfreq.errors import UserError
from dgfreq.networks.modes import held_still, trained_featurizers
from dgfreq.networks.network import Featurizer


def rate_factor(hparams: Mapping[str, Any], step: int, steps: int) -> float:
    """What every group's base rate is multiplied by. Warm-up and decay begin after the probe."""
    warmup, since_probe = hparams["warmup_steps"], step - hparams["probe_steps"]
    drops = sum(step >= round(share * steps) for share in hparams["lr_drops"])
    factor = hparams["lr_gamma"] ** drops
    if 0 <= since_probe < warmup:
        return factor * (since_probe + 1) / warmup
    if since_probe >= 0 and hparams["lr_schedule"] == "cosine":
        progress = (since_probe - warmup) / (steps - hparams["probe_steps"] - warmup)
        return factor * (1 + math.cos(math.pi * progress)) / 2
    return factor


class Optimization:
    """Keeps the trainer's side of the contract, whichever of its methods an algorithm overrides.

    Args:
        steps: the length of the run.
        asked: the hyperparameters that the user set, which must not be ignored.
    """

    def __init__(self, algorithm: Algorithm, steps: int, asked: Mapping[str, Any]) -> None:
        self.algorithm, self.steps, self.hparams = algorithm, steps, algorithm.hparams
        self.name, self.tracker = type(algorithm).__name__, algorithm.optimizer_tracker
        hparams = self.hparams
        self.has_schedule = bool(
            hparams["lr_drops"] or hparams["warmup_steps"] or hparams["lr_schedule"] != "steps"
        )
        if hparams["probe_steps"] + hparams["warmup_steps"] >= steps:
            raise UserError(
                f"probe_steps ({hparams['probe_steps']}) and warmup_steps "
                f"({hparams['warmup_steps']}) must leave some of the run's {steps} steps."
            )
        self.probed: list[Featurizer] = []
        if hparams["probe_steps"] and hparams["trainable"] != "head":
            self.probed = trained_featurizers(algorithm, "probe_steps")
        _ = algorithm.optimizer  # It is made now, before a probe hides parameters from it.
        self.tracker.search_process(algorithm)
        self.tracker.refresh(algorithm)
        for optimizer in self._optimizers():
            if optimizer is not self.tracker.protocol and self._trains_backbone(optimizer):
                self._refuse_ignored_settings(optimizer, asked)
        self._is_first_step, self._factor = True, 1.0
        # Of the current step: the optimisers that follow the schedule, and those that stepped.
        self._scheduled: list[Optimizer] = []
        self._stepped: list[Optimizer] = []

    def _optimizers(self) -> list[Optimizer]:
        return [*self.tracker.kept.values(), *self.tracker.elsewhere]

    def _trains_backbone(self, optimizer: Optimizer) -> bool:
        """Whether it is the method's main optimiser, and not that of a part such as a critic."""
        featurizers = [m for m in self.algorithm.modules() if isinstance(m, Featurizer)]
        backbone = {p for featurizer in featurizers for p in featurizer.parameters()}
        return not backbone.isdisjoint(parameters_of(optimizer))

    def _refuse_ignored_settings(self, optimizer: Optimizer, asked: Mapping[str, Any]) -> None:
        kind = type(optimizer).__name__
        for name, ignored in (
            ("optimizer", "optimizer" in asked and kind.lower() != self.hparams["optimizer"]),
            ("head_lr_factor", self.hparams["head_lr_factor"] != 1),
        ):
            if ignored:
                raise UserError(
                    f"{self.name} makes its own {kind}, so the hyperparameter {name} would be "
                    "ignored. Remove it, or let the method define `parameter_groups` instead of "
                    "an optimiser."
                )

    def probes(self, step: int) -> bool:
        return step < self.hparams["probe_steps"]

    @contextlib.contextmanager
    def at(self, step: int) -> Iterator[None]:
        """The block in which the algorithm makes its update number `step`."""
        algorithm, self._factor = self.algorithm, rate_factor(self.hparams, step, self.steps)
        self._schedule()
        probe = held_still(self.probed if self.probes(step) else [])
        try:
            with register_optimizer_step_pre_hook(self._before_optimizer_step), probe:
                # A method may count and call `after_step` itself. Neither must happen twice.
                algorithm.steps, vars(algorithm)["after_step"] = step, lambda: None
                try:
                    yield
                finally:
                    del algorithm.after_step
                algorithm.steps = step + 1
                algorithm.after_step()
            if self.has_schedule:
                self._check_schedule(step)
            if self.hparams.get("accumulate", 1) > 1 and not algorithm.has_used_backward:
                raise UserError(
                    f"{self.name} computes its gradients itself, so accumulate would be ignored. "
                    "Remove it, or let `update` call `self.backward(minibatches)`."
                )
        finally:
            self._is_first_step, self._scheduled, self._stepped = False, [], []

    def _schedule(self) -> None:
        for optimizer in self._optimizers():
            if optimizer not in self._scheduled:
                self._scheduled.append(optimizer)
                for group in optimizer.param_groups if self.has_schedule else ():
                    # The base rate is kept in the group, so that it is saved with the optimiser.
                    group["lr"] = group.setdefault("own_lr", group["lr"]) * self._factor

    def _before_optimizer_step(self, optimizer: Optimizer, *_: Any) -> None:
        # A first update may make optimisers that do not step yet.
        if optimizer not in self._scheduled or self._is_first_step:
            is_new = optimizer not in self._scheduled
            if is_new and set(self.algorithm.parameters()).intersection(parameters_of(optimizer)):
                self.tracker.elsewhere.add(optimizer)
            self.tracker.refresh(self.algorithm)
            self._schedule()
        self._stepped.append(optimizer)
        if optimizer.defaults.get("fused"):
            match_layouts(optimizer)
        # The others are part of the method's computation: they move an image, or a passing copy.
        if self.hparams["grad_clip"] and optimizer in self._scheduled:
            nn.utils.clip_grad_norm_(parameters_of(optimizer), self.hparams["grad_clip"])

    def _check_schedule(self, step: int) -> None:
        groups = [group for optimizer in self._scheduled for group in optimizer.param_groups]
        if any("own_lr" in g and g["lr"] != g["own_lr"] * self._factor for g in groups):
            raise UserError(
                f"{self.name} changes its learning rate itself, which the schedule would undo. "
                'Remove one of the two: for none of ours, set "lr_drops": [].'
            )
        if step == 0 and self._stepped and set(self._stepped).isdisjoint(self._scheduled):
            raise UserError(
                f"{self.name} steps only optimisers that it then drops, which no schedule reaches. "
                'Keep them in attributes, or for no schedule, set "lr_drops": [].'
            )

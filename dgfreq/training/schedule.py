"""A run step by step: its length, batches and evaluations."""

import math

import numpy as np

from dgfreq.errors import UserError
from dgfreq.hparams import seed_hash
from dgfreq.training.settings import Settings
from dgfreq.training.splits import Splits


class Schedule:
    """Everything here is a function of the seed and the step, so resuming needs no state."""

    def __init__(self, settings: Settings, splits: Splits, labels: np.ndarray) -> None:
        spec, self.hparams = settings.spec, settings.hparams
        self.pooled = settings.protocol.by_epochs
        self.seed = spec.seed
        if settings.protocol.trial_seeds_training:
            self.seed = seed_hash(spec.seed, spec.trial_seed)
        self.batch_size: int = self.hparams["batch_size"]
        self.sources = [splits.inside[env] for env in splits.sources]
        self.frequency = settings.evaluate_every
        if self.pooled:
            self.pool = np.concatenate(self.sources)
            self.owner = np.repeat(np.arange(len(self.sources)), list(map(len, self.sources)))
            self.steps_per_epoch: float = len(self.pool) // self.batch_size
            if not self.steps_per_epoch:
                raise UserError(
                    f"batch_size {self.batch_size} is more than the {len(self.pool)} training "
                    "images, and incomplete batches are dropped. Lower it."
                )
            self._shuffle = (-1, self.pool)
        else:
            self.steps_per_epoch = min(len(rows) / self.batch_size for rows in splits.inside)
            balanced = self.hparams["class_balanced"]
            self.chances = [_balance(labels[rows]) if balanced else None for rows in self.sources]
        by_epochs = math.ceil(self.hparams["epochs"] * self.steps_per_epoch)
        self.steps: int = settings.steps or by_epochs

    def batch(self, step: int, rng: np.random.Generator) -> list[np.ndarray]:
        """The rows to train on, for every source domain in order. Some may have none."""
        if not self.pooled:
            pairs = zip(self.sources, self.chances, strict=True)
            return [rng.choice(rows, self.batch_size, p=chances) for rows, chances in pairs]
        epoch, place = divmod(step, int(self.steps_per_epoch))
        if self._shuffle[0] != epoch:
            shuffler = np.random.default_rng([self.seed, epoch, 1])
            self._shuffle = (epoch, shuffler.permutation(len(self.pool)))
        chosen = self._shuffle[1][place * self.batch_size : (place + 1) * self.batch_size]
        owners = self.owner[chosen]
        return [self.pool[chosen[owners == owner]] for owner in range(len(self.sources))]

    def evaluates(self, step: int) -> bool:
        """Whether an evaluation follows the update of `step`, which counts from 0."""
        if step == self.steps - 1:
            return True
        if self.frequency:
            return step % self.frequency == 0
        return (step + 1) % self.steps_per_epoch == 0

    def epoch(self, step: int) -> float:
        steps_done = step + 1 if self.pooled else step  # DomainBed leaves the last one out.
        return steps_done / self.steps_per_epoch


def _balance(labels: np.ndarray) -> np.ndarray:
    weights = 1 / np.bincount(labels)[labels]
    return weights / weights.sum()

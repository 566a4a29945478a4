"""A run step by step: its length, batches and evaluations."""

import math

import numpy as np

from dgfreq.errors import UserError
from dgfreq.hparams import seed_hash
from dgfreq.protocols import protocol_named
from dgfreq.training.settings import Settings
from dgfreq.training.splits import Splits


def images_per_step(settings: Settings, splits: Splits) -> int:
    domains = min(len(splits.training), settings.hparams.get("domains_per_step", math.inf))
    return settings.hparams["batch_size"] * (1 if settings.protocol.by_epochs else domains)


class Schedule:
    """Everything here is a function of the seed and the step, so resuming needs no state."""

    def __init__(self, settings: Settings, splits: Splits, labels: np.ndarray) -> None:
        spec, self.hparams = settings.spec, settings.hparams
        self.pooled = settings.protocol.by_epochs
        self.seed = spec.seed
        if settings.protocol.trial_seeds_training:
            self.seed = seed_hash(spec.seed, spec.trial_seed)
        self.batch_size: int = self.hparams["batch_size"]
        self.sources = splits.training
        self.frequency = settings.evaluate_every
        self.sizes = np.array([len(rows) for rows in self.sources])
        self.images_per_step = images_per_step(settings, splits)
        self.drawn = len(self.sources) if self.pooled else self.images_per_step // self.batch_size
        skips_empty = any(protocol_named(name).by_epochs for name in settings.algorithm.PROTOCOLS)
        if self.drawn < len(self.sources) and not skips_empty:
            raise UserError(
                f"{spec.algorithm} needs images of every domain in each step. Set domains_per_step "
                f"to {len(self.sources)}, and lower batch_size to suit."
            )
        if self.pooled:
            self.pool = np.concatenate(self.sources)
            self.owner = np.repeat(np.arange(len(self.sources)), self.sizes)
            self.steps_per_epoch: float = len(self.pool) // self.batch_size
            if not self.steps_per_epoch:
                raise UserError(
                    f"batch_size {self.batch_size} is more than the {len(self.pool)} training "
                    "images, and incomplete batches are dropped. Lower it."
                )
            self._shuffle = (-1, self.pool)
        else:
            self.steps_per_epoch = min(filter(None, map(len, splits.inside))) / self.batch_size
            if settings.protocol.data_gives_roles:
                self.steps_per_epoch = int(self.sizes.sum()) / self.images_per_step
            balanced = self.hparams["class_balanced"]
            self.chances = [_balance(labels[rows]) if balanced else None for rows in self.sources]
        by_epochs = math.ceil(self.hparams["epochs"] * self.steps_per_epoch)
        self.steps: int = settings.steps or by_epochs

    def batch(self, step: int, rng: np.random.Generator) -> list[np.ndarray]:
        """The rows to train on, for every source domain in order. Some may have none."""
        if not self.pooled:
            count, parts = len(self.sources), [rows[:0] for rows in self.sources]
            drawn = np.arange(count)
            if self.drawn < count:  # By size, or a domain of one image would be learnt by heart.
                drawn = rng.choice(count, self.drawn, False, self.sizes / self.sizes.sum())
            for n in drawn:
                parts[n] = rng.choice(self.sources[n], self.batch_size, p=self.chances[n])
            return parts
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

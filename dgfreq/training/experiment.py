"""A run's data, model and schedule, checked and ready to train."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dgfreq.algorithms.base import Minibatches
from dgfreq.algorithms.linear_probe import FrozenBackbone
from dgfreq.algorithms.optimization import Optimization
from dgfreq.augment.policies import augmentations_of, transformed
from dgfreq.datasets import Data
from dgfreq.datasets.streaming import StreamedImages
from dgfreq.errors import UserError, counted
from dgfreq.files import digest
from dgfreq.hparams import seed_hash
from dgfreq.networks.modes import set_precision
from dgfreq.networks.network import BatchNorm
from dgfreq.training.batches import Batches
from dgfreq.training.isolation import isolated, seed_globals
from dgfreq.training.resident import nearest_store
from dgfreq.training.schedule import Schedule
from dgfreq.training.settings import Settings
from dgfreq.training.splits import Splits, make_splits

_STEPS_AHEAD = 2


def _checksum(model: torch.nn.Module) -> str:
    """A hash of the weights' sizes and of some of their values, enough to tell starts apart."""
    samples = [
        (list(weight.shape), weight.detach().flatten()[:64].float().tolist())
        for weight in model.parameters()
    ]
    return digest(samples)


def _weight_sums(model: torch.nn.Module) -> list[int]:
    """Sums over the bits of what a model can learn. They change with any value."""
    modules = [module for module in model.modules() if not isinstance(module, BatchNorm)]
    buffers = [buffer for module in modules for buffer in module.buffers(recurse=False)]
    tensors = [tensor for tensor in (*model.parameters(), *buffers) if tensor.is_floating_point()]
    return [int(tensor.detach().float().view(torch.int32).sum()) for tensor in tensors]


class Experiment:
    def __init__(
        self,
        settings: Settings,
        data: Data,
        device: torch.device,
        precision: str,
        splits: Splits | None = None,
    ) -> None:
        self.settings, self.device, self.precision = settings, device, precision
        self.data = dataclasses.replace(data, images=nearest_store(data.images, device))
        self.spec, self.hparams = settings.spec, settings.hparams
        self.splits = splits or make_splits(self.spec, settings.dataset, data)
        self.schedule = Schedule(settings, self.splits, data.labels)
        usual = settings.protocol.space(settings.dataset, self.hparams.get("recipe"))
        augmentation, self.transform = augmentations_of(self.hparams, usual["augmentation"].default)

        self.start_seed = self.schedule.seed
        if self.hparams["shared_start"]:
            spec = self.spec
            self.start_seed = seed_hash(spec.dataset, list(spec.test_envs), spec.trial_seed)
        seed_globals(self.start_seed, device)
        shape, sources = settings.dataset.input_shape, len(self.splits.training)
        hparams = self.hparams
        if hparams["head_init"] == "text":
            hparams = hparams | {"class_names": [str(name) for name in data.classes]}
        self.algorithm = settings.algorithm(shape, len(data.classes), sources, hparams)
        self.start = _checksum(self.algorithm.predictor())
        self.note_start()
        self._has_met_empty_domain = False
        self.algorithm.steps_per_epoch = self.schedule.steps_per_epoch
        self.algorithm.steps_per_run = self.schedule.steps
        self.algorithm.check_length(self.schedule.steps)
        if hparams["sma"] and self.schedule.steps < hparams["sma_start"]:
            raise UserError(
                f"The run has {self.schedule.steps} steps, so it would end before its average "
                f"begins. Lower sma_start from {hparams['sma_start']}."
            )
        self.algorithm.synchronise = False
        set_precision(self.algorithm.to(device).train(), precision)
        self.optimization = Optimization(self.algorithm, self.schedule.steps, self.spec.hparams)
        self.batches = Batches(self.data, device, self.hparams["image_size"], augmentation)
        self.fast: Any = None  # A `FastUpdate`, if the run has one.
        self.step_mode = "plain"  # How the latest step was taken.
        self.stop: Any = False  # Once it is set, computing `features` is given up.

    @functools.cached_property
    def features(self) -> Tensor:
        """For a `FrozenBackbone`, those of all images."""
        from dgfreq.training.features import cached_features  # It builds on this module.

        return cached_features(self, self.stop)

    def _seeds(self, step: int) -> list[int]:
        entropy = [self.schedule.seed, step, 2]
        return np.random.SeedSequence(entropy).generate_state(3).tolist()

    def reseed(self, step: int) -> np.random.Generator:
        """Seed every generator from the run's seed and the step. Returns the one for the data."""
        seeds = self._seeds(step)
        seed_globals(seeds[0], self.device)
        self.algorithm.reseed(seeds[1])
        return np.random.default_rng(seeds[2])

    def _rows(self, step: int) -> np.ndarray:
        return np.concatenate(
            self.schedule.batch(step, np.random.default_rng(self._seeds(step)[2]))
        )

    def minibatches(self, step: int) -> list[tuple[Tensor, Tensor]]:
        """The step's augmented images and labels by domain, with the generators seeded for it."""
        if isinstance(store := self.data.images, StreamedImages):
            ahead = range(step, min(step + 1 + _STEPS_AHEAD, self.schedule.steps))
            store.fetch_ahead(map(self._rows, ahead))
        rng = self.reseed(step)
        by_domain = self.schedule.batch(step, rng)
        images, labels = self.batches.make(np.concatenate(by_domain), rng)
        if self.transform:
            images = transformed(self.transform, images)
        counts = [len(rows) for rows in by_domain]
        return list(zip(images.split(counts), labels.split(counts), strict=True))

    def step(self, step: int) -> dict[str, Any]:
        if isinstance(self.algorithm, FrozenBackbone):
            rows = np.concatenate(self.splits.training)
            return self.algorithm.fit(self.features[rows], self.data.labels[rows])
        # The probe's steps compute other gradients than those that a fast step is made for.
        fast = None if self.optimization.probes(step) else self.fast
        with self.optimization.at(step):
            values = (fast or self.update)(self.minibatches(step))
        ways = ["augmentation compiled"] if self.batches.compiles else []
        self.step_mode = ", ".join((fast.ways if fast else []) + ways) or "plain"
        should_have_moved = step == self.schedule.steps - 1 and self.algorithm.TRAINS
        if should_have_moved and not self.has_moved() and self._predicts_with_weights():
            raise UserError(
                f"The model's weights are the same after {counted(step + 1, 'step')} of "
                f"{self.spec.algorithm} as before. {self.algorithm.IF_IT_DOES_NOT_TRAIN}"
            )
        return values

    def update(self, minibatches: Minibatches) -> dict[str, Any]:
        """The algorithm's update, and its values once they are known to be fit for logging."""
        values = self.algorithm.update(minibatches)
        self.algorithm.check_scalars(values, "update")
        values = {k: v.detach() if isinstance(v, Tensor) else v for k, v in values.items()}
        # Only once, since reading a value makes the host wait for a GPU.
        if not self._has_met_empty_domain and not all(len(labels) for _, labels in minibatches):
            self._has_met_empty_domain = True
            if broken := [name for name, value in values.items() if math.isnan(value)]:
                raise UserError(
                    f"{self.spec.algorithm}'s {broken[0]} is NaN in a step that has no image of "
                    "one domain. Skip the empty pairs in `minibatches`."
                )
        return values

    def _predicts_with_weights(self) -> bool:
        """False of a fixed rule, such as a baseline by brightness, which has nothing to train."""
        if self.algorithm.predictor() is not self.algorithm:
            return True
        images, outputs = torch.cat([images for images, _ in self.minibatches(0)]), []
        for shift in (0, 1):
            with isolated(self.algorithm), torch.no_grad():  # Which puts the weights back.
                for weight in self.algorithm.parameters():
                    weight.add_(shift)
                outputs.append(self.algorithm.predict(images))
        return not torch.equal(*outputs)

    def note_start(self) -> None:
        """Remember the present weights, from which training must move."""
        self._start_sums = _weight_sums(self.algorithm.predictor())

    def has_moved(self) -> bool:
        """Whether the model differs from the one that was built, batch-norm statistics aside."""
        return _weight_sums(self.algorithm.predictor()) != self._start_sums

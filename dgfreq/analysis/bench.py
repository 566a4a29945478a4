"""What a diagnostic measures on: a model and samples of its images, each loaded once."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from dgfreq.analysis.catalogue import Options
from dgfreq.analysis.inputs import Rows, default_radii
from dgfreq.analysis.passes import Memory, clean_outputs
from dgfreq.analysis.subjects import Subject, find_models
from dgfreq.datasets import Data
from dgfreq.datasets.layout import key_of
from dgfreq.inference.models import labels_by_key, open_model
from dgfreq.networks.modes import set_precision
from dgfreq.spec import Site
from dgfreq.training import hardware
from dgfreq.training.scores import sample

# 1 GB of resized images.
_MOST_VALUES = 2**28


class Sample(Rows):
    """Images of one or more domains. Index it like a (N, C, H, W) tensor in [0, 1].

    Attributes:
        role: "target", "source", or "" for data without a model.
    """

    def __init__(self, bench: "Bench", rows: np.ndarray, name: str, role: str) -> None:
        super().__init__(bench.data, rows, bench.shape, bench.device)
        self.bench, self.name, self.role = bench, name, role
        self._pixels: Tensor | None = None

    def __getitem__(self, index: Any) -> Tensor:
        if self._pixels is None and math.prod(self.shape) <= self.bench.room:
            self.bench.room -= math.prod(self.shape)
            self._pixels = super().__getitem__(slice(None))
        # A copy, so that no diagnostic can change another's images.
        return super().__getitem__(index) if self._pixels is None else self._pixels[index].clone()

    @property
    def memory(self) -> Memory:
        return self.bench.memory

    @property
    def labels(self) -> Tensor:
        """What the model should predict or, if it lacks these classes, what it does predict."""
        if self.bench.subject.own_predictions:
            return clean_outputs(self.bench.model, self).predicted
        return self.bench.label_of_class[super().labels]

    @property
    def classes(self) -> np.ndarray:
        """The name of each image's class. For unlabelled images, that of the predicted one."""
        if self.bench.subject.checkpoint and not any(self.data.classes):
            return self.bench.class_names(self.labels)
        return np.array(self.data.classes)[self.data.labels[self.rows]]


class Bench:
    """One model with the images that it has not trained on, or one dataset without a model."""

    def __init__(self, subject: Subject, options: Options, site: Site) -> None:
        self.subject, self.options, self.room = subject, options, _MOST_VALUES
        self.device = hardware.choose_device(site.device)
        hardware.tune(self.device)
        self.dataset = subject.source.dataset(site)
        self._samples: dict[tuple[str, bytes], Sample] = {}

    @functools.cached_property
    def data(self) -> Data:
        return self.dataset.load()

    @property
    def shape(self) -> Sequence[int]:
        return self.subject.input_shape or self.dataset.input_shape

    @functools.cached_property
    def model(self) -> nn.Module:
        """The model, in evaluation mode. It takes images in [0, 1] and returns logits."""
        return self.load(self.subject.checkpoint)

    @functools.cached_property
    def memory(self) -> Memory:
        return Memory(self.model)

    @property
    def radii(self) -> Sequence[float]:
        own = self.dataset.hparams.get("test_radii")
        return self.options.radii or own or default_radii(self.shape[1])

    def load(self, checkpoint: str) -> nn.Module:
        model = open_model(checkpoint, image_size=self.shape[1]).to(self.device)
        set_precision(model, hardware.choose_precision(self.options.precision, self.device))
        return model

    def class_names(self, labels: Any) -> np.ndarray:
        """The names of the model's classes."""
        return np.array(self.subject.classes or self.data.classes)[np.asarray(labels)]

    @functools.cached_property
    def label_of_class(self) -> Tensor:
        """The model's label for each of the data's."""
        if not self.subject.classes:
            return torch.arange(len(self.data.classes))
        labels = labels_by_key(self.model, self.subject.classes)
        return torch.tensor([labels[key_of(name)] for name in self.data.classes])

    @functools.cached_property
    def _held_out(self) -> list[tuple[str, str, np.ndarray]]:
        """Each domain's name and role, and the rows that the model has not trained on."""
        names = self.dataset.domain_names()
        if not self.subject.run:
            role = "target" if self.subject.checkpoint else ""
            return [(name, role, rows) for name, rows in zip(names, self.data.domains, strict=True)]
        splits = self.subject.source.splits(self.dataset, self.data)
        roles = ["target" if env in splits.targets else "source" for env in range(len(names))]
        held = zip(names, roles, map(splits.held_out, range(len(names))), strict=True)
        return [(name, role, rows) for name, role, rows in held if len(rows)]

    def _pooled(self, domains: Sequence[tuple[str, str, np.ndarray]], share: float) -> Sample:
        """One sample of several domains, each in proportion to its size."""
        total = sum(len(rows) for *_, rows in domains)
        wanted = math.ceil(self.options.images * share) if share < math.inf else 0
        counts = np.diff(
            np.cumsum([0, *(len(own[2]) for own in domains)]) * (wanted or total) // total
        )
        rows = np.concatenate([sample(own[2], n) for own, n in zip(domains, counts, strict=True)])
        name = "+".join(name for name, *_ in domains)
        return self._samples.setdefault(
            (name, rows.tobytes()), Sample(self, rows, name, domains[0][1])
        )

    def domains(self, role: str = "", share: float = 1) -> list[Sample]:
        """A sample of each domain, or of each that has this role.

        Args:
            share: the sample's size, as a share of `--max_images`. Infinity takes all images.
        """
        return [self._pooled([own], share) for own in self._held_out if role in ("", own[1])]

    def targets(self, share: float = 1) -> list[Sample]:
        """One sample of a run's targets together. For a given model, one of each domain."""
        if not self.subject.run:
            return self.domains(share=share)
        return [self._pooled([own for own in self._held_out if own[1] == "target"], share)]

    def sources(self, share: float = 1) -> Sample:
        """One sample of the source validation images or, if there are none, of all."""
        sources = [own for own in self._held_out if own[1] == "source"]
        return self._pooled(sources or self._held_out, share)

    def each(
        self, samples: Sequence[Sample], measure: Callable[[Sample], pd.DataFrame | None]
    ) -> pd.DataFrame | None:
        """Call `measure` on each sample, and join the tables. Adds domain, role and images."""

        def tables() -> Iterator[pd.DataFrame]:
            for own in samples:
                if (table := measure(own)) is not None:
                    about = {"domain": own.name, "role": own.role, "images": len(own)}
                    yield table.assign(**{k: v for k, v in about.items() if k not in table})

        found = list(tables())
        return pd.concat(found, ignore_index=True) if found else None


def benches(sweep: str | Path, max_images: int | None = None) -> Iterator[Bench]:
    """The models behind a sweep's table, or a single run's, each with its held-out images."""
    for subject in find_models([sweep], None, every_run=False, last=False):
        yield Bench(subject, Options(max_images), Site())

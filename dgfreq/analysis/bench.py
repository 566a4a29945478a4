"""What a diagnostic measures on: a model and samples of its images, each loaded once."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from dgfreq.analysis.catalogue import Options
from dgfreq.analysis.passes import Outputs, accuracy, bench_radii, clean_predictions
from dgfreq.analysis.subjects import Subject, find_models
from dgfreq.augment.pipeline import prepare
from dgfreq.datasets import Data, Dataset
from dgfreq.datasets.layout import key_of
from dgfreq.inference.models import labels_by_key, open_model
from dgfreq.networks.modes import set_precision
from dgfreq.spec import Site
from dgfreq.training import hardware
from dgfreq.training.evaluation import fit_channels
from dgfreq.training.scores import sample

# 1.5 GB of resized images and features.
_MOST_VALUES = 3 * 2**27


class Sample:
    """Images of one or more domains. Index it like a (N, C, H, W) tensor in [0, 1].

    Attributes:
        role: "target", "source", "validation", or "" for data without a model.
        outputs: those that it remembers, by model and view.
    """

    def __init__(
        self, bench: "Bench", data: Data, rows: np.ndarray, name: str = "", role: str = ""
    ) -> None:
        self.bench, self.data, self.rows, self.name, self.role = bench, data, rows, name, role
        self.shape = (len(rows), *bench.shape)
        self.outputs: dict[Hashable, Outputs] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Tensor:
        # A copy, so that no diagnostic can change another's images.
        return self._resized(index) if self._pixels is None else self._pixels[index].clone()

    def _resized(self, index: Any) -> Tensor:
        batch = self.data.images.fetch(self.rows[index])
        return fit_channels(prepare(*batch, self.shape[2], self.bench.device), self.shape[1])

    @functools.cached_property
    def _pixels(self) -> Tensor | None:
        return self._resized(slice(None)) if self.bench.reserve(self.shape) else None

    def remember(self, key: Hashable, outputs: Outputs) -> None:
        fits = outputs.features is None or self.bench.reserve(outputs.features.shape)
        self.outputs[key] = outputs if fits else Outputs(outputs.predicted, None)

    @property
    def labels(self) -> Tensor:
        """What the model should predict or, if it lacks these classes, what it does predict."""
        if self.bench.subject.model.predictions_as_labels:
            return clean_predictions(self.bench.model, self)
        return self.bench.label_of_class[torch.from_numpy(self.data.labels[self.rows])]

    @property
    def classes(self) -> np.ndarray:
        """The name of each image's class. For unlabelled images, that of the predicted one."""
        if self.bench.subject.model.checkpoint and not any(self.data.classes):
            return self.bench.class_names(self.labels)
        return np.array(self.data.classes)[self.data.labels[self.rows]]

    def clean_and_chance(self) -> dict[str, float]:
        """The model's accuracy, and that of always naming the commonest class."""
        chance = int(self.labels.bincount().max()) / len(self)
        return {"clean_accuracy": accuracy(self.bench.model, self, self.labels), "chance": chance}


class _Domain(NamedTuple):
    """A domain, with the rows that the model has not trained on."""

    name: str
    role: str
    rows: np.ndarray


class Bench:
    """One model with the images that it has not trained on, or one dataset without a model."""

    def __init__(self, subject: Subject, options: Options, site: Site) -> None:
        self.subject, self.options, self._site, self._room = subject, options, site, _MOST_VALUES
        self.device = hardware.choose_device(site.device)
        hardware.tune(self.device)
        self._samples: dict[tuple[str, bytes], Sample] = {}

    @functools.cached_property
    def dataset(self) -> Dataset:
        return self.subject.source.dataset(self._site)

    @functools.cached_property
    def data(self) -> Data:
        return self.dataset.load()

    @property
    def shape(self) -> Sequence[int]:
        return self.subject.model.input_shape or self.dataset.input_shape

    @functools.cached_property
    def model(self) -> nn.Module:
        """The model, in evaluation mode. It takes images in [0, 1] and returns logits."""
        return self.load(self.subject.model.checkpoint)

    @property
    def radii(self) -> Sequence[float]:
        of_dataset = self.dataset.hparams.get("test_radii")
        return self.options.radii or of_dataset or bench_radii(self.shape[1])

    @property
    def all_unless_limited(self) -> float:
        """The `share` for numbers that go into papers: all images, unless fewer are asked for."""
        return math.inf if self.options.max_images is None else 1

    def reserve(self, shape: Sequence[int]) -> bool:
        """Take the room to keep a tensor of this shape, if there is any."""
        if fits := math.prod(shape) <= self._room:
            self._room -= math.prod(shape)
        return fits

    def load(self, checkpoint: str) -> nn.Module:
        size, classes = self.shape[1], self.subject.model.classes
        model = open_model(checkpoint, image_size=size, text_classes=classes).to(self.device)
        set_precision(model, hardware.choose_precision(self.options.precision, self.device))
        return model

    @property
    def classes(self) -> Sequence[str]:
        return self.subject.model.classes or self.data.classes

    def class_names(self, labels: Any) -> np.ndarray:
        """The names of the model's classes."""
        return np.array(self.classes)[np.asarray(labels)]

    @functools.cached_property
    def labels_by_key(self) -> dict[str, int]:
        return labels_by_key(self.model, self.classes)

    @functools.cached_property
    def label_of_class(self) -> Tensor:
        """The model's label for each of the data's."""
        if not self.subject.model.classes:
            return torch.arange(len(self.data.classes))
        return torch.tensor([self.labels_by_key[key_of(name)] for name in self.data.classes])

    @functools.cached_property
    def _held_out(self) -> list[_Domain]:
        if not self.subject.model.run:
            names = self.dataset.domain_names()
            role = "target" if self.subject.model.checkpoint else ""
            return [_Domain(name, role, self.data.domains[env]) for env, name in enumerate(names)]
        splits = self.subject.source.splits(self.dataset, self.data)
        roles = dict.fromkeys(splits.sources, "source") | dict.fromkeys(splits.targets, "target")
        domains = (
            _Domain(name, roles.get(env, "validation"), splits.held_out(env))
            for env, name in enumerate(splits.names)
        )
        return [domain for domain in domains if len(domain.rows)]

    def _having(self, role: str) -> list[_Domain]:
        return [domain for domain in self._held_out if role in ("", domain.role)]

    def _pooled(self, domains: Sequence[_Domain], share: float) -> Sample:
        """One sample of several domains, each in proportion to its size."""
        ends = np.cumsum([0, *(len(domain.rows) for domain in domains)])
        wanted = math.ceil(self.options.images * share) if share < math.inf else 0
        # All rows stay in their order, and so in the batches in which the run has scored them.
        parts = [domain.rows for domain in domains]
        if 0 < wanted < ends[-1]:
            parts = list(map(sample, parts, np.diff(ends * wanted // ends[-1])))
        rows, name = np.concatenate(parts), "+".join(domain.name for domain in domains)
        pooled = Sample(self, self.data, rows, name, domains[0].role)
        return self._samples.setdefault((name, rows.tobytes()), pooled)

    def domains(self, role: str = "", share: float = 1) -> list[Sample]:
        """A sample of each domain, or of each that has this role.

        Args:
            share: the sample's size, as a share of `--max_images`. Infinity takes all images.
        """
        return [self._pooled([domain], share) for domain in self._having(role)]

    def targets(self, share: float = 1) -> list[Sample]:
        """One sample of a run's targets together. For a given model, one of each domain."""
        if not self.subject.model.run:
            return self.domains(share=share)
        return [self._pooled(self._having("target"), share)]

    def sources(self, share: float = 1) -> Sample:
        """One sample of the source validation images or, if there are none, of all."""
        domains = self._having("source") or self._having("validation") or self._held_out
        return self._pooled(domains, share)

    def each(
        self, samples: Sequence[Sample], measure: Callable[[Sample], pd.DataFrame | None]
    ) -> pd.DataFrame | None:
        """Call `measure` on each sample, and join the tables. Adds domain, role and images."""
        tables = []
        for images in samples:
            if (table := measure(images)) is not None:
                about = {"domain": images.name, "role": images.role, "images": len(images)}
                tables.append(table.assign(**{k: v for k, v in about.items() if k not in table}))
        return pd.concat(tables, ignore_index=True) if tables else None


def benches(sweep: str | Path, max_images: int | None = None) -> Iterator[Bench]:
    """The models behind a sweep's table, or a single run's, each with its held-out images."""
    for subject in find_models([sweep], None, every_run=False, last=False):
        yield Bench(subject, Options(max_images), Site())

"""Accuracy of a model on held-out images."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dgfreq.augment.pipeline import prepare
from dgfreq.augment.transfer import to_device
from dgfreq.datasets import Data
from dgfreq.datasets.corruptions import CORRUPTIONS, SEVERITIES
from dgfreq.datasets.streaming import StreamedImages
from dgfreq.errors import Diverged, Interrupted
from dgfreq.fourier import low_pass, to_range

Model = Callable[[Tensor], Tensor]
_BATCH_PIXELS = {"cpu": 32 * 224 * 224, "cuda": 256 * 224 * 224}
_MAX_BATCH = {"cpu": 256, "cuda": 2048}


def batch_size_for(image_size: int, device: torch.device) -> int:
    return max(1, min(_MAX_BATCH[device.type], _BATCH_PIXELS[device.type] // image_size**2))


def band_views(images: Tensor, radii: Sequence[float], mode: str = "minmax") -> Iterator[Tensor]:
    """For each radius in turn, the low-pass and then the high-pass images."""
    for radius in radii:
        low = low_pass(images, radius)
        yield to_range(low, mode)
        yield to_range(images - low, mode)


def band_hits(
    model: Model,
    batches: Iterable[tuple[Tensor, Tensor]],
    radii: Sequence[float],
    mode: str = "minmax",
) -> list[int]:
    """How many of each of `band_views` the model gets right."""
    hits: list[Any] = [0] * (2 * len(radii))
    for images, labels in batches:
        for number, view in enumerate(band_views(images, radii, mode)):
            hits[number] += (model(view).argmax(1) == labels).sum()
    return list(map(int, hits))


class Score(NamedTuple):
    correct: float
    images: int
    loss: float

    @property
    def accuracy(self) -> float:
        return self.correct / self.images


class Evaluator:
    """Scores a model that is in evaluation mode.

    Args:
        shuffled_batch: the batch size, if predictions depend on the batch. Batches are then
            shuffled, since images in file order would be grouped by class.
        stop: when it turns true, evaluation raises `Interrupted`.
    """

    def __init__(
        self,
        model: Model,
        image_size: int,
        device: torch.device,
        shuffled_batch: int | None = None,
        stop: Any = False,
    ) -> None:
        self.model, self.size, self.device, self.stop = model, image_size, device, stop
        self.shuffle = shuffled_batch is not None
        self.batch_size = shuffled_batch or batch_size_for(image_size, device)

    def order(self, rows: np.ndarray) -> np.ndarray:
        """The order in which `batches` goes through them."""
        return np.random.default_rng(0).permutation(rows) if self.shuffle else rows

    def batches(self, data: Data, rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        rows = self.order(rows)
        for start in range(0, len(rows), self.batch_size):
            if self.stop:
                raise Interrupted
            part, following = np.split(rows[start : start + 2 * self.batch_size], [self.batch_size])
            if isinstance(data.images, StreamedImages):
                data.images.fetch_ahead([part, following])
            images = prepare(*data.images.fetch(part), self.size, self.device)
            yield images, to_device(data.labels[part], self.device)

    @torch.no_grad()
    def score(self, data: Data, rows: np.ndarray, balanced: bool = False) -> Score:
        """Score a model. With `balanced`, all classes count equally, as with `class_balanced`."""
        hits, seen, loss = [], [], torch.zeros((), device=self.device)
        for images, labels in self.batches(data, rows):
            logits = self.model(images)
            hits.append(logits.argmax(1) == labels)
            seen.append(labels)
            loss += F.cross_entropy(logits, labels, reduction="sum")
        if not loss.isfinite():
            raise Diverged("The model's outputs are no longer finite. Lower the learning rate.")
        correct = torch.cat(hits).double()
        if balanced:
            counts = torch.cat(seen).bincount()
            correct *= len(rows) / (counts[torch.cat(seen)].double() * counts.count_nonzero())
        return Score(correct.sum().item(), len(rows), loss.item() / len(rows))

    @torch.no_grad()
    def bands(self, data: Data, rows: np.ndarray, radii: Sequence[float]) -> dict[str, float]:
        """Accuracy on the filtered images, with keys such as "low_4"."""
        names = [f"{band}_{radius:g}" for radius in radii for band in ("low", "high")]
        correct = band_hits(self.model, self.batches(data, rows), radii)
        return {name: hits / len(rows) for name, hits in zip(names, correct, strict=True)}

    def corruptions(self, data: Data) -> dict[str, Any]:
        """Accuracy on each CIFAR-C set, and their mean error in percent."""
        accuracies = {
            f"{name}_{severity}": self.score(part, part.domains[0]).accuracy
            for (name, severity), part in data.corruptions.items()
        }
        whole = sum(len(part.labels) for part in data.corruptions.values())
        return {
            "corruption_acc": accuracies,
            "mce": 100 * (1 - sum(accuracies.values()) / len(accuracies)),
            "mce_partial": whole != len(CORRUPTIONS) * len(SEVERITIES) * 10000,
        }

"""The one way to run a model over images, for training and for every other command."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dgfreq.augment.pipeline import prepare
from dgfreq.augment.transfer import to_device
from dgfreq.datasets import Data
from dgfreq.datasets.streaming import StreamedImages
from dgfreq.errors import Diverged, Interrupted, UserError
from dgfreq.fourier import luma
from dgfreq.metrics import Predictions
from dgfreq.training.isolation import isolated

_BATCH_PIXELS = {"cpu": 32 * 224 * 224, "cuda": 256 * 224 * 224}
_MAX_BATCH = {"cpu": 256, "cuda": 2048}
# Of logits that are turned into probabilities, which bounds the device's memory.
_ROWS_AT_ONCE = 2**14


def batch_size_for(image_size: int, device: torch.device) -> int:
    return max(1, min(_MAX_BATCH[device.type], _BATCH_PIXELS[device.type] // image_size**2))


def batch_indices(model: Any, count: int, batch_size: int) -> list[np.ndarray]:
    """The batches in which a model takes `count` images.

    A model whose predictions depend on the batch has its own `EVAL_BATCH`. Its batches are
    shuffled, since images in file order would be grouped by class.
    """
    order = np.arange(count)
    if fixed_size := getattr(model, "EVAL_BATCH", None):
        shuffler = np.random.default_rng(getattr(model, "EVAL_SEED", 0))
        order, batch_size = shuffler.permutation(count), fixed_size
    return np.split(order, range(batch_size, count, batch_size))


def fit_channels(images: Tensor, channels: int) -> Tensor:
    """Images from files are RGB, and a model of MNIST takes grey ones."""
    if images.shape[1] == channels:
        return images
    if channels != 1:
        raise UserError(f"The model takes images of {channels} channels, which no file holds.")
    return luma(images)[:, None]


def batches(
    model: Any, data: Data, rows: np.ndarray, stop: Any = False
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Each batch's indices into `rows`, and its images. Raises `Interrupted` once `stop` is set."""
    device = next(model.parameters(), torch.empty(0)).device
    channels, size, _ = model.input_shape
    indices = batch_indices(model, len(rows), batch_size_for(size, device))
    for number, index in enumerate(indices):
        if stop:
            raise Interrupted
        if isinstance(data.images, StreamedImages):
            data.images.fetch_ahead([rows[part] for part in indices[number : number + 2]])
        yield index, fit_channels(prepare(*data.images.fetch(rows[index]), size, device), channels)


def run_model(model: Any, indexed_batches: Iterable[tuple[np.ndarray, Tensor]]) -> Tensor:
    """The logits of all batches, in the order of their indices. The model stays as it was."""
    forward, indices, parts = getattr(model, "predict", model), [], []
    with isolated(model), torch.no_grad():
        for index, images in indexed_batches:
            indices.append(index)
            parts.append(forward(images).detach())
    logits = torch.cat(parts)
    return logits[to_device(np.argsort(np.concatenate(indices)), logits.device)]


def logits_on(
    model: Any,
    data: Data,
    rows: np.ndarray,
    stop: Any = False,
    view: Callable[[Tensor], Tensor] = lambda images: images,
) -> Tensor:
    """(len(rows), classes), on the model's device. Each call starts from the same model.

    So does each domain, if the model's predictions depend on the batch.

    Args:
        view: changes each batch of images before the model sees it.
    """
    domains = data.domain_numbers[rows]
    if getattr(model, "EVAL_BATCH", None) and len(present := np.unique(domains)) > 1:
        logits = torch.cat(
            [logits_on(model, data, rows[domains == d], stop, view) for d in present]
        )
        return logits[to_device(domains.argsort(kind="stable").argsort(), logits.device)]
    return run_model(model, ((i, view(images)) for i, images in batches(model, data, rows, stop)))


def _summaries(logits: Tensor, labels: Tensor) -> list[np.ndarray]:
    """The fields of `Predictions` that follow from the logits, in their order."""
    # In float32, softmax would round all confident predictions to 1, and so make ties of them.
    log_probabilities = logits.double().log_softmax(1).float()
    columns = (
        logits.argmax(1),
        log_probabilities.amax(1).exp(),
        -log_probabilities.gather(1, labels[:, None])[:, 0],
        1 + (logits > logits.gather(1, labels[:, None])).sum(1),
        log_probabilities,
    )
    return [column.cpu().numpy() for column in columns]


def predictions_from(logits: Tensor, labels: np.ndarray, groups: np.ndarray) -> Predictions:
    on_device = to_device(labels, logits.device)
    parts = map(_summaries, logits.split(_ROWS_AT_ONCE), on_device.split(_ROWS_AT_ONCE))
    return Predictions(labels, groups, *map(np.concatenate, zip(*parts, strict=True)))


def groups_of(data: Data, labels: np.ndarray) -> np.ndarray:
    """A number for each image's group. Unless the data names groups, one is a domain's class."""
    if data.groups is None:
        return data.domain_numbers * (labels.max() + 1) + labels
    import pandas as pd

    return pd.factorize(data.groups)[0]


def predict(
    model: Any, data: Data, rows: np.ndarray, stop: Any = False, features: Tensor | None = None
) -> Predictions:
    """The model's predictions on some rows of the data that it has the classes of.

    Args:
        features: what its `network.featurizer` gives for all of the data, if that is known.
    """
    if features is None:
        logits = logits_on(model, data, rows, stop)
    else:
        head = model.network.classifier
        logits = head(features[rows].to(next(head.parameters()).device)).detach()
    predictions = predictions_from(logits, data.labels[rows], groups_of(data, data.labels)[rows])
    if not np.isfinite(predictions.loss).all():
        raise Diverged("The model's outputs are no longer finite. Lower the learning rate.")
    return predictions

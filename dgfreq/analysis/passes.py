"""Forward passes over views of images. Those on a `Sample` are made once for all diagnostics."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dgfreq.analysis.inputs import Images, batches, inferring
from dgfreq.training.evaluation import band_views

# From a batch's place among the images, and the batch, to its views.
Views = Callable[[slice, Tensor], Iterable[Tensor]]
# 512 MB of features.
_MOST_VALUES = 2**27


class Outputs(NamedTuple):
    """(N,) predicted classes and, if they were kept, (N, D) penultimate features. On the CPU."""

    predicted: Tensor
    features: Tensor | None


class Memory:
    """One model's outputs, by view and by the rows of its dataset."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.room = model, _MOST_VALUES
        self._parts: dict[Hashable, list[tuple[np.ndarray, Outputs]]] = defaultdict(list)

    def keep(self, view: Hashable, rows: np.ndarray, outputs: Outputs) -> None:
        if outputs.features is not None and outputs.features.numel() <= self.room:
            self.room -= outputs.features.numel()
        else:
            outputs = Outputs(outputs.predicted, None)
        self._parts[view].append((rows, outputs))

    def recall(self, view: Hashable, rows: np.ndarray, features: bool) -> Outputs | None:
        parts = [p for p in self._parts[view] if p[1].features is not None or not features]
        if not parts:
            return None
        known, first = np.unique(np.concatenate([own for own, _ in parts]), return_index=True)
        if not np.isin(rows, known).all():
            return None
        index = first[np.searchsorted(known, rows)]
        predicted = torch.cat([own.predicted for _, own in parts])[index]
        kept = [own.features for _, own in parts if own.features is not None]
        return Outputs(predicted, torch.cat(kept)[index] if features else None)


@contextlib.contextmanager
def _linear_inputs(model: nn.Module) -> Iterator[list[Tensor]]:
    """A list that holds the input of the last linear layer that the model has run."""
    last: list[Tensor] = []

    def keep(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        last[:] = inputs[:1]

    with contextlib.ExitStack() as hooks:
        for layer in (m for m in model.modules() if isinstance(m, nn.Linear)):
            hooks.enter_context(layer.register_forward_pre_hook(keep))
        yield last


def outputs_on(
    model: nn.Module,
    images: Images,
    names: Sequence[Hashable],
    views: Views,
    batch_size: int | None = None,
    features: bool = False,
) -> list[Outputs]:
    """The outputs on each of the `views`. Equal `names` must mean equal views of an image.

    Views that are named None are not remembered.
    """
    memory = getattr(images, "memory", None)
    memory = memory if memory and memory.model is model and None not in names else None
    known = [memory and memory.recall(name, images.rows, features) for name in names]
    if all(known):
        return [own for own in known if own]
    # Features cost nothing to keep, and another diagnostic may ask for them.
    reads = features or (memory is not None and len(images) <= 4096)
    predicted, read = ([[] for _ in names] for _ in range(2))  # type: ignore[var-annotated]
    with inferring(model), _linear_inputs(model if reads else nn.Identity()) as last:
        for index, batch in batches(images, model, batch_size):
            for number, view in enumerate(views(index, batch)):
                if not known[number]:
                    predicted[number].append(model(view).argmax(1))
                    read[number] += [own.flatten(1).float().cpu() for own in last]
                if features and not (known[number] or last):
                    raise ValueError(
                        "The model has no linear layer, and so no penultimate features."
                    )
    results = []
    for name, own, labels, vectors in zip(names, known, predicted, read, strict=True):
        if not own:
            own = Outputs(torch.cat(labels).cpu(), torch.cat(vectors) if vectors else None)
            if memory:
                memory.keep(name, images.rows, own)
        results.append(own)
    return results


def clean_outputs(
    model: nn.Module, images: Images, batch_size: int | None = None, features: bool = False
) -> Outputs:
    return outputs_on(model, images, ["clean"], lambda _, x: [x], batch_size, features)[0]


def band_outputs(
    model: nn.Module,
    images: Images,
    radii: Sequence[float],
    range_mode: str,
    batch_size: int | None = None,
    features: bool = False,
) -> list[Outputs]:
    """For each radius in turn, the outputs on the low-pass and then on the high-pass images."""
    names = [(band, radius, range_mode) for radius in radii for band in ("low", "high")]
    return outputs_on(
        model, images, names, lambda _, x: band_views(x, radii, range_mode), batch_size, features
    )


def share(hits: Tensor) -> float:
    return int(hits.sum()) / len(hits)


def accuracy(
    model: nn.Module, images: Images, labels: Tensor, batch_size: int | None = None
) -> float:
    return share(
        clean_outputs(model, images, batch_size).predicted == torch.as_tensor(labels).cpu()
    )


def penultimate_features(model: nn.Module, images: Images, batch_size: int | None = None) -> Tensor:
    """The input of the last linear layer that the model runs, as (N, D) on the CPU."""
    features = clean_outputs(model, images, batch_size, features=True).features
    assert features is not None
    return features

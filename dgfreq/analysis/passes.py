"""Feeding views of images to a model. A pass on a `Sample` is made once for all diagnostics."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dgfreq.fourier import high_pass, low_pass, to_range
from dgfreq.fourier.basics import in_chunks, widen
from dgfreq.training.evaluation import batch_indices, batch_size_for, run_model
from dgfreq.training.probe import backward_batch_size

# From a batch's indices among the images, and the batch, to what the model sees.
View = Callable[[np.ndarray, Tensor], Tensor]
BANDS = {"low": low_pass, "high": high_pass}
# A float (N, C, H, W) tensor or array in [0, 1], or anything that is indexed like one.
Images = Any


def default_radii(size: int) -> list[float]:
    """4, 8, 12 and 16 at 32 px, and in proportion at other sizes."""
    return [size * eighths / 8 for eighths in (1, 2, 3, 4)]


def bench_radii(size: int) -> list[float]:
    """With two lower ones, below which most models have not yet climbed to their accuracy."""
    return [size / 32, size / 16, *default_radii(size)]


def take(images: Images, index: Any, model: nn.Module | None = None) -> Tensor:
    """`images[index]`, on the model's device, in float32 or the model's wider type."""
    part = torch.as_tensor(images[index])
    if part.ndim != 4 or not part.is_floating_point():
        raise ValueError("Images must be (N, C, H, W) floats in [0, 1]. Divide uint8 ones by 255.")
    if part.amax() > 1.5 or part.amin() < -0.5:
        raise ValueError("Images must be in [0, 1], not normalised. Let the model normalise them.")
    weight = next(model.parameters(), None) if model is not None else None
    if weight is None:
        return part
    return part.to(weight.device, torch.promote_types(weight.dtype, torch.float32))


def batches(
    images: Images,
    model: nn.Module | None = None,
    batch_size: int | None = None,
    backward: bool = False,
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Each batch's indices and images, as `model` takes them. `backward` makes them smaller."""
    if not len(images):
        raise ValueError("There are no images.")
    side, device = images.shape[-1], take(images, slice(1), model).device
    usual = backward_batch_size(side) if backward else batch_size_for(side, device)
    for index in batch_indices(model, len(images), batch_size or usual):
        yield index, take(images, index, model)


def per_image(
    function: Callable[[Tensor], Tensor], images: Images, batch_size: int | None
) -> Tensor:
    parts = (
        in_chunks(function, widen(batch)).cpu() for _, batch in batches(images, None, batch_size)
    )
    return torch.cat(list(parts))


def as_labels(labels: Any, images: Images) -> Tensor:
    labels = torch.as_tensor(labels).cpu().long()
    if labels.shape != (len(images),):
        raise ValueError(f"{len(images)} images need as many labels, not {tuple(labels.shape)}.")
    return labels


class Outputs(NamedTuple):
    """(N,) predicted classes and, if they were kept, (N, D) penultimate features. On the CPU."""

    predicted: Tensor
    features: Tensor | None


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


def outputs_of(
    model: nn.Module,
    images: Images,
    view: View = lambda index, batch: batch,
    name: Hashable = None,
    batch_size: int | None = None,
    features: bool = False,
) -> Outputs:
    """One pass over the images, as each batch's `view`. Every pass starts from the same model.

    A `Sample` remembers the outputs under `name`, so equal names must mean equal views.
    """
    remembers = name is not None and hasattr(images, "outputs")
    known = images.outputs.get((model, name)) if remembers else None
    if known and (known.features is not None or not features):
        return known
    indices: list[np.ndarray] = []
    vectors: list[Tensor] = []

    def viewed() -> Iterator[tuple[np.ndarray, Tensor]]:
        # Features cost little to keep, and another diagnostic may ask for them.
        with _linear_inputs(model if features or remembers else nn.Identity()) as last:
            for index, batch in batches(images, model, batch_size):
                yield index, view(index, batch)
                indices.append(index)
                vectors.extend(inputs.detach().flatten(1).float().cpu() for inputs in last)

    outputs = Outputs(run_model(model, viewed()).argmax(1).cpu(), None)
    if sum(map(len, vectors)) == len(images):
        outputs = Outputs(outputs.predicted, torch.cat(vectors)[np.concatenate(indices).argsort()])
    elif features:
        raise ValueError("The model ends in no linear layer, and so has no penultimate features.")
    if remembers:
        images.remember((model, name), outputs)
    return outputs


def outputs_on(
    model: nn.Module,
    images: Images,
    names: Sequence[Hashable],
    views: Callable[[np.ndarray, Tensor], Iterable[Tensor]],
    batch_size: int | None = None,
) -> list[Outputs]:
    """`outputs_of` for each of a few views, which one function makes."""

    def nth(number: int) -> View:
        return lambda index, batch: next(itertools.islice(views(index, batch), number, None))

    return [outputs_of(model, images, nth(n), name, batch_size) for n, name in enumerate(names)]


def clean_predictions(model: nn.Module, images: Images, batch_size: int | None = None) -> Tensor:
    return outputs_of(model, images, name="clean", batch_size=batch_size).predicted


def band_outputs(
    model: nn.Module, images: Images, band: str, radius: float, range_mode: str, **options: Any
) -> Outputs:
    """The outputs on the "low" or the "high" band. The options are those of `outputs_of`."""

    def filtered(index: np.ndarray, batch: Tensor) -> Tensor:
        return to_range(BANDS[band](batch, radius), range_mode)

    return outputs_of(model, images, filtered, (band, radius, range_mode), **options)


def share(hits: Tensor) -> float:
    return int(hits.sum()) / len(hits)


def accuracy(model: nn.Module, images: Images, labels: Any, batch_size: int | None = None) -> float:
    return share(clean_predictions(model, images, batch_size) == as_labels(labels, images))


def penultimate_features(model: nn.Module, images: Images, batch_size: int | None = None) -> Tensor:
    """The input of the last linear layer that the model runs, as (N, D) on the CPU."""
    outputs = outputs_of(model, images, name="clean", batch_size=batch_size, features=True)
    assert outputs.features is not None
    return outputs.features

"""Feeding images to a model a batch at a time."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dgfreq.augment.pipeline import prepare
from dgfreq.datasets import Data
from dgfreq.fourier.basics import in_chunks, widen
from dgfreq.inference.scoring import fit_channels
from dgfreq.networks.modes import evaluating
from dgfreq.training.evaluation import batch_size_for

# A float (N, C, H, W) tensor or array in [0, 1], or anything that is indexed like one.
Images = Any
_CPU = torch.device("cpu")


class Rows:
    """Some of a dataset's images, resized when they are indexed."""

    def __init__(
        self, data: Data, rows: np.ndarray, shape: Sequence[int], device: torch.device = _CPU
    ) -> None:
        self.data, self.rows, self.shape, self.device = data, rows, (len(rows), *shape), device

    @property
    def labels(self) -> Tensor:
        return torch.from_numpy(self.data.labels[self.rows])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Tensor:
        batch = self.data.images.fetch(self.rows[index])
        return fit_channels(prepare(*batch, self.shape[2], self.device), self.shape[1])


def default_radii(size: int) -> list[float]:
    """4, 8, 12 and 16 at 32 px, and in proportion at other sizes."""
    return [size * eighths / 8 for eighths in (1, 2, 3, 4)]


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
    images: Images, model: nn.Module | None = None, batch_size: int | None = None
) -> Iterator[tuple[slice, Tensor]]:
    if not len(images):
        raise ValueError("There are no images.")
    size = batch_size or batch_size_for(images.shape[-1], take(images, slice(1), model).device)
    for start in range(0, len(images), size):
        yield (index := slice(start, start + size)), take(images, index, model)


def per_image(
    function: Callable[[Tensor], Tensor], images: Images, batch_size: int | None
) -> Tensor:
    parts = (
        in_chunks(function, widen(batch)).cpu() for _, batch in batches(images, None, batch_size)
    )
    return torch.cat(list(parts))


def thumbnail(image: Tensor) -> np.ndarray:
    """(C, H, W) in [0, 1] to uint8 (H, W, C), at 128 px or fewer."""
    small = F.interpolate(
        image[None].cpu(), min(128, image.shape[-1]), mode="bilinear", antialias=True
    )
    return small[0].mul(255).round().clamp(0, 255).byte().permute(1, 2, 0).numpy()


def spread_over(images: Images, count: int) -> np.ndarray:
    """Evenly spaced indices, which reach several classes if the images are sorted by class."""
    return np.linspace(0, len(images) - 1, min(count, len(images))).round().astype(int)


def as_labels(labels: Any, images: Images) -> Tensor:
    labels = torch.as_tensor(labels).cpu().long()
    if labels.shape != (len(images),):
        raise ValueError(f"{len(images)} images need as many labels, not {tuple(labels.shape)}.")
    return labels


@contextlib.contextmanager
def inferring(model: nn.Module) -> Iterator[None]:
    with evaluating(model), torch.no_grad():
        yield

"""How much a model relies on shape, texture and colour."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic, Measure, share_of_clean, without_guessers
from dgfreq.analysis.bench import Bench, Sample
from dgfreq.analysis.passes import Images, View, accuracy, as_labels, outputs_of, share
from dgfreq.fourier.basics import in_chunks, luma
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet

# The authors' bilateral filter at 224 px: its radius and deviation in pixels, and in colour.
_RADIUS, _SPACE, _COLOUR = 6, 75, 170 / 255


def shuffle_patches(grid: int, index: np.ndarray, batch: Tensor) -> Tensor:
    """Shuffle `grid` x `grid` patches, seeded by each image's index. A narrow rim may stay."""
    height, width = (side // grid for side in batch.shape[2:])
    shuffled = batch.clone()
    # (B, grid, grid, C, height, width), which shares its memory with `shuffled`.
    patches = shuffled.unfold(2, height, height).unfold(3, width, width).movedim(1, 3)
    for number, image in zip(index, patches[:, :grid, :grid], strict=True):
        order = np.random.default_rng(number).permutation(grid**2)
        image.copy_(image.flatten(0, 1)[order].view_as(image))
    return shuffled


def smooth_texture(images: Tensor) -> Tensor:
    """A bilateral filter as OpenCV defines it, which blurs surfaces and spares strong edges."""
    (height, width), scale = images.shape[2:], images.shape[2] / 224
    radius = max(1, round(_RADIUS * scale))
    padded = F.pad(images, [radius] * 4, mode="reflect")
    total, weights = torch.zeros_like(images), torch.zeros_like(images[:, :1])
    for y, x in itertools.product(range(2 * radius + 1), repeat=2):
        if (distance := math.hypot(y - radius, x - radius)) <= radius:
            neighbours = padded[..., y : y + height, x : x + width]
            # Summed over three channels, also for a grey image.
            contrast = (neighbours - images).abs_().mean(1, keepdim=True).mul_(3 / _COLOUR)
            weight = contrast.square_().add_((distance / _SPACE / scale) ** 2).mul_(-0.5).exp_()
            total.addcmul_(neighbours, weight)
            weights += weight
    return total / weights


_VIEWS: dict[str, View] = {
    "global shape": functools.partial(shuffle_patches, 3),
    "local shape": functools.partial(shuffle_patches, 6),
    "texture": lambda index, batch: in_chunks(smooth_texture, batch),
    "colour": lambda index, batch: luma(batch)[:, None].expand_as(batch).contiguous(),
}


def suppressed_accuracy(
    model: nn.Module, images: Images, labels: Any, batch_size: int | None = None
) -> pd.DataFrame:
    """Accuracy with one cue suppressed at a time (Burgert et al., 2025).

    The columns are cue, accuracy and relative_accuracy, which is its share of the clean accuracy.
    "global shape" and "local shape" shuffle 3 x 3 and 6 x 6 patches, "texture" is a bilateral
    filter, and "colour" leaves the luma.
    """
    labels, clean = as_labels(labels, images), accuracy(model, images, labels, batch_size)
    outputs = (outputs_of(model, images, view, None, batch_size) for view in _VIEWS.values())
    table = pd.DataFrame({"cue": list(_VIEWS)})
    table["accuracy"] = [share(output.predicted == labels) for output in outputs]
    return table.assign(relative_accuracy=table["accuracy"] / (clean or math.nan))


@DIAGNOSTICS.register
class Suppression(Diagnostic):
    NAME, TITLE = "suppression", "Shape, texture or colour"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        def of(images: Sample) -> pd.DataFrame:
            table = suppressed_accuracy(bench.model, images, images.labels)
            return table.assign(**images.clean_and_chance())

        return bench.each(bench.targets(), of)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        table = table.assign(cue="no " + table["cue"], value=table["relative_accuracy"])
        return panels.dots_by_target(table, colours, "cue", "Accuracy kept (%)")

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "Does a model need an object's shape, its texture or its colour? Shuffling 3 × 3 or "
            "6 × 6 patches destroys global or local shape, an edge-sparing blur removes texture, "
            "and grey removes colour. The less of its accuracy a model keeps, the more it relies "
            "on that cue."
        )

    def summary(self, table: pd.DataFrame) -> Iterator[Measure]:
        for cue, rows in without_guessers(table).groupby("cue", sort=False):
            shares = share_of_clean(rows, rows["accuracy"])
            yield Measure("{model} keeps {value} of its accuracy", shares, f"Without {cue}")

"""What a model's predictions follow: amplitude or phase, low or high frequencies."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from dgfreq.analysis.bands import band_accuracy
from dgfreq.analysis.gradients import gradient_spectra
from dgfreq.analysis.inputs import Images, as_labels, batches, inferring, predict, take
from dgfreq.augment.partners import other_class_partners
from dgfreq.fourier import amplitude_only, mix_amplitude, phase_only, to_range

PARTS = ("image", "amplitude only", "phase only")


def parts_of(images: Tensor) -> list[Tensor]:
    """The `PARTS` of the images, each in [0, 1]."""
    return [images, to_range(amplitude_only(images)), to_range(phase_only(images))]


def part_predictions(
    model: nn.Module, images: Images, batch_size: int | None = None
) -> pd.DataFrame:
    """The class predicted from each image's `PARTS`: image (its index), part, predicted."""
    with inferring(model):
        predicted = [
            torch.stack([predict(model, part) for part in parts_of(batch)], dim=1)
            for _, batch in batches(images, model, batch_size)
        ]
    index = pd.MultiIndex.from_product([range(len(images)), PARTS], names=["image", "part"])
    return pd.DataFrame({"predicted": torch.cat(predicted).flatten().numpy()}, index).reset_index()


def phase_reliance(
    model: nn.Module,
    images: Images,
    labels: Any,
    weights: Sequence[float] = (0, 0.25, 0.5, 0.75, 1),
    seed: int = 0,
    batch_size: int | None = None,
) -> pd.DataFrame:
    """Give each image the share `weight` of the amplitude of a partner from another class.

    Returns weight, and the shares of predictions that follow the label of the `phase` (which is
    the accuracy), that of the `amplitude`, or `neither`.
    """
    labels = as_labels(labels, images)
    if len(labels.unique()) < 2:
        raise ValueError("Partners need images of at least two classes.")
    partners = other_class_partners(labels, torch.Generator().manual_seed(seed))
    counts = torch.zeros(len(weights), 2, dtype=torch.long)
    with inferring(model):
        for index, batch in batches(images, model, batch_size):
            donors = take(images, partners[index].numpy(), model)
            # The mix is linear in its weight, so one transform serves them all.
            swapped = mix_amplitude(batch, donors, 1.0)
            answers = torch.stack([labels[index], labels[partners[index]]])
            for row, weight in zip(counts, weights, strict=True):
                mixed = torch.lerp(batch, swapped, float(weight)).clamp_(0, 1)
                row += (predict(model, mixed) == answers).sum(1)
    shares = torch.column_stack([counts, len(images) - counts.sum(1)]).double() / len(images)
    table = pd.DataFrame(shares.numpy(), columns=["phase", "amplitude", "neither"])
    table.insert(0, "weight", weights)
    return table


def indicators(
    model: nn.Module, images: Images, labels: Any, batch_size: int | None = None
) -> dict[str, float]:
    """Four numbers that describe a model.

    `low_reliance` and `high_reliance` are the band's accuracy, averaged over the default radii,
    and `phase_reliance` the accuracy with another class's amplitude; each as a share of the clean
    accuracy. `gradient_centroid` is the gradient spectrum's mean frequency, in cycles per pixel.
    """
    clean, swapped = phase_reliance(model, images, labels, (0, 1), batch_size=batch_size)["phase"]
    bands = (
        band_accuracy(model, images, labels, batch_size=batch_size)
        .groupby("band")["accuracy"]
        .mean()
    )
    spectrum = gradient_spectra(model, images, labels, batch_size)
    centroid = (spectrum["ring"] * spectrum["mean"]).sum() / (spectrum["mean"].sum() or math.nan)
    clean = clean or math.nan
    return {
        "low_reliance": bands["low"] / clean,
        "high_reliance": bands["high"] / clean,
        "gradient_centroid": centroid / images.shape[-2],
        "phase_reliance": swapped / clean,
    }

"""Which frequencies a model is learning: the spectra of its input gradients."""

from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from dgfreq.analysis.inputs import Images, as_labels, batches
from dgfreq.training.probe import gradient_spectrum


def gradient_spectra(
    model: nn.Module, images: Images, labels: Any, batch_size: int | None = None
) -> pd.DataFrame:
    """One model's row of the learning-priority matrix: ring, mean, std, images, flat.

    `flat` counts the images that were left out because their gradient has no spectrum.
    """
    labels = as_labels(labels, images)
    pairs = ((x, labels[index].to(x.device)) for index, x in batches(images, model, batch_size))
    return pd.DataFrame(gradient_spectrum(model, pairs))


def change_rate(mixed: Any, plain: Any, scaled: bool = True) -> np.ndarray:
    """The relative change of gradient spectra from ERM's (`plain`) to Mixup's or CutMix's.

    `scaled` divides by the largest absolute rate, which keeps signs and zeros.
    """
    mixed, plain = np.asarray(mixed, float), np.asarray(plain, float)
    if mixed.shape != plain.shape:
        raise ValueError(f"The spectra differ in shape: {mixed.shape} and {plain.shape}.")
    rate = (mixed - plain) / np.maximum(plain, 1e-8)
    return rate / np.abs(rate).max() if scaled and rate.any() else rate

"""Error under corruptions, and under noise of a single frequency."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from dgfreq.analysis.inputs import Images, as_labels, batches, inferring, predict


def accuracy(model: nn.Module, images: Images, labels: Any, batch_size: int | None = None) -> float:
    with inferring(model):
        predicted = torch.cat([predict(model, x) for _, x in batches(images, model, batch_size)])
    return int((predicted == as_labels(labels, images)).sum()) / len(images)


def corruption_error(
    model: nn.Module,
    sets: Mapping[tuple[str, int], tuple[Images, Any]],
    batch_size: int | None = None,
) -> pd.DataFrame:
    """From (images, labels) by (corruption, severity): corruption, severity, error (0 to 1).

    Over all 75 sets of CIFAR-C, the mean error in percent is the mCE.
    """
    rows = [(*key, 1 - accuracy(model, *pair, batch_size)) for key, pair in sets.items()]
    return pd.DataFrame(rows, columns=["corruption", "severity", "error"])


def default_epsilon(size: int) -> float:
    """Yin et al.'s 4 at 32 px and 15.7 at 224 px, and a power law through them elsewhere."""
    return 4 * (15.7 / 4) ** math.log(size / 32, 7)


def fourier_basis(height: int, width: int, u: int, v: int) -> Tensor:
    """(H, W): the cosine of `u` cycles down and `v` across, with unit L2 norm."""
    turns = torch.arange(height).double()[:, None] * u / height + torch.arange(width) * v / width
    wave = torch.cos(2 * math.pi * turns)
    return wave / wave.norm()


def fourier_heatmap(
    model: nn.Module,
    images: Images,
    labels: Any,
    epsilon: float | None = None,
    window: int | None = None,
    stride: int = 1,
    seed: int = 0,
    batch_size: int | None = None,
) -> pd.DataFrame:
    """Error when one frequency is added to the images (Yin et al., 2019): u, v, error (0 to 1).

    Args:
        epsilon: the L2 norm added to each channel.
        window: only frequencies up to this many cycles on each axis.
        stride: only multiples of this.
    """
    labels, (count, channels, height, width) = as_labels(labels, images), images.shape
    epsilon = default_epsilon(height) if epsilon is None else epsilon
    limit = math.inf if window is None else window
    down, across = (
        [f for f in range(-(n // 2), n - n // 2) if f % stride == 0 and abs(f) <= limit]
        for n in (height, width)
    )
    # A frequency and its opposite are the same cosine, so each pair is evaluated once.
    twin = {
        (u, v): min((u % height, v % width), (-u % height, -v % width))
        for u in down
        for v in across
    }
    wrong = dict.fromkeys(twin.values(), 0)
    signs = torch.from_numpy(np.random.default_rng(seed).choice([-1, 1], (count, channels, 1, 1)))
    with inferring(model):
        for index, batch in batches(images, model, batch_size):
            scale = epsilon * signs[index].to(batch)
            for frequency in wrong:
                noisy = torch.addcmul(
                    batch, scale, fourier_basis(height, width, *frequency).to(batch)
                )
                wrong[frequency] += int((predict(model, noisy.clamp_(0, 1)) != labels[index]).sum())
    rows = [(*frequency, wrong[shared] / count) for frequency, shared in twin.items()]
    return pd.DataFrame(rows, columns=["u", "v", "error"])

"""The diagnostics against SciPy, FourierHeatmap, and the bare rate of their model."""

import contextlib
import io
import itertools
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.stats import gaussian_kde
from torchvision import transforms as T

from benchmarks import experiments
from benchmarks.harness import Case, Setting, Work
from dgfreq import analysis
from dgfreq.training.probe import differentiating

_WINDOW, _HEAT_IMAGES = 2, 256
# The settings of each diagnostic, and its passes through the model.
_ON_A_MODEL: dict[str, tuple[dict[str, Any], int]] = {
    "band_accuracy": ({"radii": [4, 8]}, 4),
    "band_variance": ({"radii": [8]}, 2),
    "phase_reliance": ({}, 5),
    "fourier_heatmap": ({"window": 1}, 5),
    "gradient_spectra": ({}, 1),
}


def _features(dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    rng, labels = np.random.default_rng(0), np.arange(10000) % 10
    features = rng.normal(size=(512, 10000)) + rng.normal(size=(512, 10))[:, labels]
    return np.maximum(features[:dimensions], 0).T.astype(np.float32, order="C"), labels


def _scipy_variance(features: np.ndarray, labels: np.ndarray) -> float:
    overlaps = []
    for values in features.T.astype(float):
        kernels = [gaussian_kde(values[labels == label], "silverman") for label in range(10)]
        margin = 3 * max(kernel.covariance.item() for kernel in kernels) ** 0.5
        grid = np.linspace(values.min() - margin, values.max() + margin, 512)
        curves = [curve / curve.sum() for curve in (kernel(grid) for kernel in kernels)]
        pairs = itertools.combinations(curves, 2)
        overlaps += [np.minimum(a, b).sum() / np.maximum(a, b).sum() for a, b in pairs]
    return 1 - float(np.mean(overlaps))


def _checked_scipy(dimensions: int) -> Work:
    inputs = _features(dimensions)
    ours = analysis.interclass_variance(*inputs)

    def work() -> None:
        assert abs(_scipy_variance(*inputs) - ours) < 0.002

    return work


def _inputs(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.rand(count, 3, 32, 32), torch.arange(count) % 10


def _diagnostic(setting: Setting, name: str, count: int, **options: Any) -> Work:
    model = experiments.network(setting, "resnet20")
    return partial(getattr(analysis, name), model, *_inputs(count), **options)


def _bare(setting: Setting, name: str, count: int) -> Work:
    model, images = experiments.network(setting, "resnet20"), _inputs(count)[0].to(setting.device)
    gradient = name == "gradient_spectra"
    (kept := contextlib.ExitStack()).enter_context(differentiating(model))
    kept.enter_context(torch.set_grad_enabled(gradient))

    def work() -> Any:
        for _ in range(_ON_A_MODEL[name][1]):
            logits = model(images.requires_grad_(gradient))
            if gradient:
                torch.autograd.grad(logits.sum(), images)
        return kept

    return work


class _Pictures(torch.utils.data.Dataset):
    def __init__(self) -> None:
        self.pixels = experiments.noise_pixels(_HEAT_IMAGES)
        self.transform = T.Compose([T.ToTensor(), T.Normalize(0.0, 1.0)])

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), index % 10


def _their_heatmap(setting: Setting) -> Work:
    sys.path.insert(0, str(setting.heatmap))
    import fhmap

    warnings.simplefilter("ignore")
    model = experiments.network(setting, "resnet20").eval().requires_grad_(False)
    edge, device = 15 - _WINDOW, torch.device(setting.device)

    def work() -> None:
        with contextlib.redirect_stderr(io.StringIO()):
            (heat,) = fhmap.eval_fourier_heatmap(32, edge, 4.0, model, _Pictures(), 256, device)
        assert heat.shape == (2 * _WINDOW + 1,) * 2

    return work


def cases(setting: Setting) -> Iterator[Case]:
    # SciPy's loop takes the same time for each dimension, so it is given an eighth of them.
    yield Case(
        "Inter-class variance, 10,000 x 512",
        "SciPy, on 64 of the 512",
        25,
        lambda: partial(analysis.interclass_variance, *_features(512)),
        partial(_checked_scipy, 64),
        repeats=3,
        share=8,
    )
    if setting.heatmap:
        ours = partial(_diagnostic, setting, "fourier_heatmap", _HEAT_IMAGES, window=_WINDOW)
        theirs = partial(_their_heatmap, setting)
        yield Case("Fourier heat map, 5 x 5, resnet20", "FourierHeatmap", 2, ours, theirs, 2)
    count = 2048 if setting.full else 256
    for name, (options, _) in _ON_A_MODEL.items():
        ours = partial(_diagnostic, setting, name, count, **options)
        bare = partial(_bare, setting, name, count)
        yield Case(f"{name}, resnet20", "the bare model", 0.85, ours, bare, repeats=3)

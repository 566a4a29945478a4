"""Each command and public function on a small input, and on one ten times as large.

The ratio is that of the time per item, so 1 or more means that time grows no faster than the job.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks import experiments
from benchmarks.commands import fake_sweep, launch_flags
from benchmarks.harness import Case, Setting, Side, Work, command, python
from dgfreq import analysis, fourier

_COUNT, _SIZE = 90, 40
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "mix_amplitude": lambda m, x, y: fourier.mix_amplitude(x, x, 0.5),
    "low_pass": lambda m, x, y: fourier.low_pass(x, 7),
    "recombine": lambda m, x, y: fourier.recombine(x, x, 7),
    "spectral_density": lambda m, x, y: fourier.spectral_density(x),
    "amplitude_statistics": lambda m, x, y: analysis.amplitude_statistics(x),
    "dataset_density": lambda m, x, y: analysis.dataset_density(x, y),
    "hog": lambda m, x, y: analysis.hog(x),
    "low_frequency_features": lambda m, x, y: analysis.low_frequency_features(x),
    "interclass_variance": lambda m, x, y: analysis.interclass_variance(x[:, 0, 0], y),
    "kde_curves": lambda m, x, y: analysis.kde_curves(x[:, 0, 0], y),
    "tsne": lambda m, x, y: analysis.tsne(x[:, 0, 0]),
    "band_accuracy": lambda m, x, y: analysis.band_accuracy(m, x, y, [7]),
    "band_variance": lambda m, x, y: analysis.band_variance(m, x, y, [7]),
    "corruption_error": lambda m, x, y: analysis.corruption_error(m, {("fog", 1): (x, y)}),
    "fourier_heatmap": lambda m, x, y: analysis.fourier_heatmap(m, x, y, window=0),
    "grad_cam": lambda m, x, y: analysis.grad_cam(m, x),
    "gradient_spectra": lambda m, x, y: analysis.gradient_spectra(m, x, y),
    "part_predictions": lambda m, x, y: analysis.part_predictions(m, x),
    "penultimate_features": lambda m, x, y: analysis.penultimate_features(m, x),
    "phase_reliance": lambda m, x, y: analysis.phase_reliance(m, x, y, [1]),
}


def _call(setting: Setting, name: str, count: int) -> Work:
    model = experiments.network(setting, "convnet", _SIZE)
    images, labels = torch.rand(count, 3, _SIZE, _SIZE), torch.arange(count) % 10
    return partial(_FUNCTIONS[name], model, images, labels)


def image_folder(setting: Setting, count: int) -> Path:
    root, rng = setting.new_folder(), np.random.default_rng(0)
    for number in range(count):
        (folder := root / f"domain{number % 3}" / f"class{number % 5}").mkdir(0o777, True, True)
        pixels = rng.integers(0, 256, (_SIZE, _SIZE, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.jpg")
    return root


def _commands(setting: Setting, factor: int) -> dict[str, Side]:
    sweep, data = (
        fake_sweep(setting, 800 * factor, 800 * factor),
        image_folder(setting, 500 * factor),
    )
    run, hparams = setting.new_folder(), json.dumps({"image_size": 24})
    train = ["dgfreq.train", "--dataset", "Folder", "--data_dir", data, "--hparams", hparams]
    train += ["--protocol", "paper", "--steps", 10 * factor]

    def analyze() -> Work:
        python("-m", *train, "--output_dir", run)
        return setting.fresh("dgfreq.analyze", "bands", "--input_dir", run, "--max_images", 0)()

    found = {
        "sweep status": command("dgfreq.sweep", "status", "--output_dir", sweep),
        "leaderboard": command("dgfreq.leaderboard", "--input_dir", sweep, "--format", "html"),
        "download --verify": command("dgfreq.download", "Folder", "--data_dir", data, "--verify"),
        "train": setting.fresh(*train),
        "analyze": analyze,
    }
    if setting.data_dir:
        flags = launch_flags(setting, 20000 * factor)
        found["sweep launch --dry_run"] = command("dgfreq.sweep", *flags, "--dry_run")
    return found


def cases(setting: Setting) -> Iterator[Case]:
    for name in _FUNCTIONS:
        sides = (partial(_call, setting, name, count) for count in (10 * _COUNT, _COUNT))
        yield Case(f"10x: {name}", "a tenth", 0.8, *sides, repeats=2, share=10)
    large, small = _commands(setting, 10), _commands(setting, 1)
    for name in large:
        yield Case(f"10x: {name}", "a tenth", 0.8, large[name], small[name], 1, 10, commands=True)

"""Training and evaluation loops against plain DataLoader loops.

FACT's trainer needs TensorFlow 1 and an old torchvision, so its place is taken by a plain loop
around its own `colorful_spectrum_mix`.
"""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as T

from benchmarks import experiments, plain
from benchmarks.harness import Case, Setting, Work, import_file
from benchmarks.runs import pacs_subset
from dgfreq.algorithms import phama
from dgfreq.datasets import Data, MiniDigits
from dgfreq.metrics import all_metrics
from dgfreq.training.evaluation import predict

_FINISH = T.Compose([T.ToTensor(), T.Normalize(0.5, 0.25)])
_JITTER, _FLIP = T.ColorJitter(0.4, 0.4, 0.4, 0.4), T.RandomHorizontalFlip()
# The recipe, its augmentation, the batch, and the steps that are timed together on a CPU.
_RECIPES: dict[str, tuple[str, list[Any], int, int]] = {
    "convnet": ("digits", [T.RandomResizedCrop(32, (0.8, 1)), _JITTER], 64, 6),
    "cifar_resnet18": ("cifar", [T.RandomCrop(32, 4, fill=128), _FLIP], 64, 1),
    "resnet18": ("photos", [T.RandomResizedCrop(224, (0.8, 1)), _JITTER, _FLIP], 16, 1),
}


def _steps(setting: Setting, backbone: str) -> int:
    return 100 if setting.full else _RECIPES[backbone][3]


def _ours(setting: Setting, algorithm: str, backbone: str) -> Work:
    recipe, _, batch, _ = _RECIPES[backbone]
    pacs = pacs_subset(setting, 10) if recipe == "photos" else None
    run = experiments.experiment(setting, algorithm, {"recipe": recipe, "batch_size": batch}, pacs)
    return experiments.loop(setting, run, _steps(setting, backbone))


def _plain(setting: Setting, algorithm: str, backbone: str) -> Work:
    recipe, operations, batch, _ = _RECIPES[backbone]
    augment = T.Compose(operations)
    if recipe == "photos":
        items: Any = sorted(pacs_subset(setting, 10).glob("*/*/*/*"))
    else:
        items = MiniDigits().load().images.fetch(np.arange(1000))[0]

    def read(item: Any) -> np.ndarray:
        image = Image.open(item).convert("RGB") if recipe == "photos" else Image.fromarray(item)
        return np.array(augment(image))

    mix = None
    if algorithm != "ERM" and setting.fact:
        mix = import_file(setting.fact / "data" / "data_utils.py").colorful_spectrum_mix
        batch //= 2  # As in FACT, an item is two images and both of their mixes.

    def views(item: Any) -> torch.Tensor:
        images = [read(item)]
        if mix:
            images.append(read(items[random.randrange(len(items))]))
            images += mix(*images, alpha=1.0)
        return torch.stack([_FINISH(image) for image in images])

    data, steps = plain.Mapped(items, views), _steps(setting, backbone)
    return plain.loop(algorithm, backbone, data, batch, steps, setting.device)


def _test_set(setting: Setting) -> np.ndarray:
    return experiments.noise_pixels(50000 if setting.full else 256)


def _our_evaluation(setting: Setting, backbone: str) -> Work:
    model, pixels = experiments.network(setting, backbone), _test_set(setting)
    data = Data.from_arrays([(pixels, np.arange(len(pixels)) % 2)], "ab")

    def work() -> None:
        predictions = predict(model, data, data.domains[0])
        for metric in all_metrics():
            metric(predictions)

    return work


def _plain_evaluation(setting: Setting, backbone: str) -> Work:
    model = plain.Classifier(backbone).to(setting.device).eval()
    data = plain.Mapped(list(_test_set(setting)), lambda x: _FINISH(Image.fromarray(x)))
    loader = DataLoader(data, 128, num_workers=4 * (setting.device == "cuda"))

    @torch.no_grad()
    def work() -> None:
        for images, labels in loader:
            (model(images.to(setting.device))[0].argmax(1).cpu() == labels).sum()

    return work


def _early_stages(setting: Setting, whole_matrix: bool) -> Work:
    if whole_matrix:
        phama.patch_nce = plain.patch_nce
    hparams = {"phama_stages": [1, 2], "batch_size": 8}
    run = experiments.experiment(setting, "PhaMa", hparams, pacs_subset(setting, 2))
    return experiments.loop(setting, run, 1)


def cases(setting: Setting) -> Iterator[Case]:
    pairs = [(a, b) for b in ("convnet", "cifar_resnet18") for a in ("ERM", "PhaMa")]
    if setting.data_dir:
        pairs += [("FACT", "resnet18"), ("PhaMa", "resnet18")]
    for algorithm, backbone in pairs:
        if algorithm == "ERM" or setting.fact:
            sides = (partial(side, setting, algorithm, backbone) for side in (_ours, _plain))
            against = "plain loop" if algorithm == "ERM" else "plain loop with FACT's mix"
            yield Case(f"{algorithm} steps, {backbone}", against, 3, *sides, repeats=3)
    for backbone in ("convnet", "cifar_resnet18"):
        sides = (partial(side, setting, backbone) for side in (_our_evaluation, _plain_evaluation))
        yield Case(f"Evaluation on 32 px arrays, {backbone}", "plain loop", 3, *sides, repeats=3)
    if setting.data_dir:
        sides = (partial(_early_stages, setting, whole) for whole in (False, True))
        yield Case("PhaMa step, stages (1, 2)", "plain P x P PatchNCE", None, *sides, repeats=2)

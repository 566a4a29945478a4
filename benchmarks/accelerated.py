"""Steps on a GPU: the default ones, and then with `--compile on`. The images are noise."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image

from benchmarks import experiments
from benchmarks.harness import Case, Extra, Setting, Side, Work, python
from dgfreq.algorithms import ERM
from dgfreq.datasets import PACS
from dgfreq.registry import ALGORITHMS

_STEPS = 30


@ALGORITHMS.register
class Plugin(ERM):
    """ERM as a user's class, which declares nothing, and so gets no graph."""


def _noise_as_pacs(setting: Setting) -> Path:
    folder, rng = setting.new_folder(), np.random.default_rng(0)
    for domain in PACS.DOMAINS:
        for name in PACS.CLASSES:
            (images := folder / "PACS" / domain.folder / name).mkdir(parents=True)
            for number in range(10):
                pixels = rng.integers(0, 256, (227, 227, 3), np.uint8)
                Image.fromarray(pixels).save(images / f"{number}.jpg")
    return folder


def _steps(
    setting: Setting, data: Path, algorithm: str, hparams: dict[str, Any], compile: bool = False
) -> Work:
    run = experiments.experiment(setting, algorithm, hparams | {"epochs": 1000}, data, compile)
    work = experiments.loop(setting, run, _STEPS)
    work()
    assert setting.device == "cpu" or run.batches.compiles, "The augmentation did not compile."
    return work


def _bare_step(setting: Setting) -> Work:
    """DomainBed's ERM update on a batch that is on the device already."""
    model = timm.create_model("resnet50", num_classes=7).to(setting.device)
    optimizer = torch.optim.Adam(model.parameters(), 5e-5)
    images = torch.randn(96, 3, 224, 224, device=setting.device)
    labels = torch.randint(7, (96,), device=setting.device)

    def step() -> float:
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return lambda: [step() for _ in range(_STEPS)]


def _digits_step(setting: Setting, *flags: str, checkout: Path | None = None) -> Side:
    """The `step_time` of a run's last third, by which time everything is compiled."""

    def work() -> Extra:
        output, steps = setting.new_folder(), setting.steps
        words = "--protocol", "paper", "--steps", steps, "--checkpoint_freq", steps // 3, *flags
        python("-m", "dgfreq.train", *words, "--output_dir", output, cwd=checkout)
        last = json.loads((output / "results.jsonl").read_text().splitlines()[-1])
        return Extra({"": last["step_time"]})

    return lambda: work


def cases(setting: Setting) -> Iterator[Case]:
    if setting.device != "cuda":
        return
    data, adam = _noise_as_pacs(setting), {"optimizer": "adam", "lr": 5e-5, "batch_size": 96}
    resnet50 = adam | {"backbone": "resnet50"}
    bare = partial(_bare_step, setting)
    for name in ("ERM", "Plugin"):
        ours = partial(_steps, setting, data, name, resnet50)
        yield Case(f"Default {name} steps, ResNet-50", "DomainBed's bare step", 3, ours, bare, 3)
    if setting.release:
        against, target, peer = "release 0.1.0", 5, _digits_step(setting, checkout=setting.release)
    else:
        against, target, peer = "--compile off", None, _digits_step(setting, "--compile", "off")
    yield Case("Default digits step", against, target, _digits_step(setting), peer, 1, 1, True)
    for name, hparams in (
        ("ERM", resnet50),
        ("PhaMa", {"backbone": "resnet18"}),
        ("ERM", adam | {"backbone": "vit_base_patch16_224"}),
    ):
        sides = (partial(_steps, setting, data, name, hparams, on) for on in (True, False))
        yield Case(f"Compiled {name} steps, {hparams['backbone']}", "the default", None, *sides, 3)

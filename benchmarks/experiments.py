"""dgfreq's own training loop and networks, as the in-process cases need them."""

import itertools
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.harness import Setting, Work
from dgfreq.algorithms import ERM
from dgfreq.networks.modes import set_precision
from dgfreq.runs.folder import RunFolder
from dgfreq.spec import RunSpec, Site
from dgfreq.training import hardware, identity
from dgfreq.training.acceleration import accelerate_updates, compile_augmentation
from dgfreq.training.experiment import Experiment
from dgfreq.training.loop import Trainer
from dgfreq.training.settings import Settings


def tuned_device(setting: Setting) -> tuple[torch.device, str]:
    """The device and the precision, in a process that is set up as the commands set theirs."""
    hardware.tune(device := hardware.choose_device(setting.device))
    return device, hardware.choose_precision("auto", device)


def experiment(
    setting: Setting,
    algorithm: str,
    hparams: dict[str, Any],
    pacs: Path | None = None,
    compile: bool = False,
) -> Experiment:
    """Under the `paper` protocol, on MiniDigits or on the PACS in that data folder."""
    hparams = {"pretrained": False, "lr": 0.001} | hparams
    spec = RunSpec("PACS" if pacs else "MiniDigits", algorithm, (0,), "paper", hparams)
    settings = Settings.of(spec, Site(pacs and str(pacs), allow_partial_data=True))
    run = Experiment(settings, settings.dataset.load(), *tuned_device(setting))
    compile_augmentation(run, "on")
    accelerate_updates(run, compile)
    return run


def loop(setting: Setting, run: Experiment, steps: int) -> Work:
    """The trainer's steps: fetching, augmenting, updating and logging."""
    (folder := setting.new_folder()).mkdir()
    info = identity.started(run.settings.run, run.settings, None)
    trainer, counter = (
        Trainer(run, RunFolder(folder), Site(), False, info, logging.Logger("")),
        itertools.count(),
    )
    return lambda: [trainer._update(next(counter)) for _ in range(steps)]


def noise_pixels(count: int, size: int = 32) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (count, size, size, 3), np.uint8)


def network(setting: Setting, backbone: str, size: int = 32) -> nn.Module:
    device, precision = tuned_device(setting)
    model = ERM((3, size, size), 10, 1, {"backbone": backbone, "pretrained": False}).network
    set_precision(model, precision)
    return model.to(device)

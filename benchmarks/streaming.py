"""A dataset larger than the cache, against DomainBed's loader and against our cached steps."""

import itertools
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks import experiments
from benchmarks.harness import Case, Setting, Work
from benchmarks.runs import pacs_subset
from dgfreq.augment.pipeline import prepare
from dgfreq.bridge import checkout
from dgfreq.datasets import PACS
from dgfreq.protocols.inputs import AUGMENTATIONS

_BATCH, _BATCHES = 96, 4


def _tiled(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Repeated rather than stretched, since a blurred JPEG decodes faster than a real one."""
    repeats = -(-size[1] // image.height), -(-size[0] // image.width), 1
    return Image.fromarray(np.tile(image, repeats)[: size[1], : size[0]])


def _enlarged(setting: Setting, data: Path, size: tuple[int, int]) -> Path:
    """The same images as larger JPEGs."""
    folder = setting.new_folder()
    for path in data.glob("PACS/*/*/*"):
        (copy := folder / path.relative_to(data)).parent.mkdir(parents=True, exist_ok=True)
        _tiled(Image.open(path).convert("RGB"), size).save(copy.with_suffix(".jpg"), quality=90)
    return folder


def _one_core() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    torch.set_num_threads(1)


def _without_cache() -> None:
    os.environ["DGFREQ_CACHE_GB"] = "0"


def _ours(data: Path, augments: bool) -> Work:
    _one_core()
    _without_cache()
    loaded, rng = PACS(data, allow_partial=True).load(), np.random.default_rng(0)

    def work() -> None:
        for rows in rng.integers(len(loaded.labels), size=(_BATCHES, _BATCH)):
            batch = loaded.images.fetch(rows)
            if augments:
                prepare(*batch, 224, torch.device("cpu"), AUGMENTATIONS["domainbed"])

    return work


def _theirs(data: Path) -> Work:
    """Its training loader, without worker processes, so that it has one core."""
    _one_core()
    domains = checkout.module("datasets").PACS(str(data), [], {"data_augmentation": True})
    loaders = checkout.module("lib.fast_data_loader")
    batches = iter(
        loaders.InfiniteDataLoader(
            torch.utils.data.ConcatDataset(domains.datasets), None, _BATCH, 0
        )
    )
    return lambda: [next(batches) for _ in range(_BATCHES)]


def _steps(setting: Setting, data: Path, size: int, share: float) -> Work:
    """With a cache that has room for this share of the dataset's pixels."""
    if share < 1:
        images = PACS(data, allow_partial=True).load().images
        sizes = images.fetch(np.arange(len(images.checksums)))[1]
        os.environ["DGFREQ_CACHE_GB"] = f"{share * 3 * sizes.prod(1).sum() / 2**30:f}"
    hparams = {"backbone": "convnet", "image_size": size, "epochs": 1000}
    return experiments.loop(setting, experiments.experiment(setting, "ERM", hparams, data), 20)


def cases(setting: Setting) -> Iterator[Case]:
    if not setting.data_dir:
        return
    small = pacs_subset(setting, 30)
    sets = {"PACS": small}
    # The usual size of photographs from the web, and one that is stored smaller.
    for width, height in ((500, 375), (1024, 768)):
        sets[f"{width} px photographs"] = _enlarged(setting, small, (width, height))
    for name, data in sets.items():
        if setting.domainbed:
            for what, augments in (("Streaming", False), ("Streaming and augmenting", True)):
                sides = partial(_ours, data, augments), partial(_theirs, data)
                yield Case(
                    f"{what} {name}, one core",
                    "DomainBed's loader",
                    None if augments else 3,
                    *sides,
                    3,
                )
        for size, share in itertools.product((32, 64), (0, 0.5)):
            sides = (partial(_steps, setting, data, size, room) for room in (share, 1))
            what = f"Streamed ConvNet steps at {size} px on {name}, room for {share:.0%}"
            yield Case(what, "cached steps", 0.8, *sides, 3)

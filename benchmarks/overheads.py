"""What the loop and the augmentations add to the bare model step on resident tensors."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks import experiments
from benchmarks.harness import Case, Setting, Work
from benchmarks.runs import pacs_subset
from dgfreq.networks import BUILT_IN_BACKBONES
from dgfreq.registry import ALGORITHMS
from dgfreq.training.experiment import Experiment

_AUGMENTING = ("AmplitudeMix", "APR", "CDES", "CutMix", "Cutout", "HARS", "InputMixup")
_SETTINGS: dict[str, dict[str, Any]] = {"CDES": {"cdes_fit_steps": 1}, "APR": {"apr_variant": "sp"}}


def _run(setting: Setting, algorithm: str, backbone: str) -> Experiment:
    small = backbone in ("convnet", "resnet20") or setting.full
    hparams = {"backbone": backbone, "batch_size": 64 if small else 8} | _SETTINGS.get(
        algorithm, {}
    )
    if backbone in BUILT_IN_BACKBONES:
        recipe = "digits" if backbone in ("convnet", "mnist_cnn") else "cifar"
        return experiments.experiment(setting, algorithm, hparams | {"recipe": recipe})
    return experiments.experiment(setting, algorithm, hparams, pacs_subset(setting, 4))


def _steps(setting: Setting, backbone: str) -> int:
    return 50 if setting.full else 4 if backbone == "convnet" else 1


def _loop(setting: Setting, algorithm: str, backbone: str) -> Work:
    return experiments.loop(setting, _run(setting, algorithm, backbone), _steps(setting, backbone))


def _bare(setting: Setting, algorithm: str, backbone: str) -> Work:
    run = _run(setting, algorithm, backbone)
    batch, update = run.minibatches(0), run.fast or run.update

    def work() -> None:
        for step in range(run.algorithm.steps, run.algorithm.steps + _steps(setting, backbone)):
            run.reseed(step)  # The same draws as in the loop, since some decide what code runs.
            update(batch)

    return work


def _augmentation(setting: Setting, algorithm: str) -> Work:
    """Steps whose network is replaced by one that costs nothing."""
    run = _run(setting, algorithm, "resnet18")
    classifier = run.algorithm.network.classifier
    run.algorithm.network.forward = lambda images: classifier.bias.expand(len(images), -1)
    return experiments.loop(setting, run, 8)


def cases(setting: Setting) -> Iterator[Case]:
    backbones = (
        [*BUILT_IN_BACKBONES, "resnet18", "resnet50"] if setting.data_dir else [*BUILT_IN_BACKBONES]
    )
    names = [name for name in ALGORITHMS.names() if ALGORITHMS.get(name).TRAINS]
    pairs = [(name, "convnet") for name in names if name != "ERM"]
    for pair in [("ERM", backbone) for backbone in backbones] + pairs:
        sides = (partial(side, setting, *pair) for side in (_loop, _bare))
        yield Case("Loop of {}, {}".format(*pair), "its bare step", 0.9, *sides, repeats=3)
    for name in ("ERM", *_AUGMENTING) if setting.data_dir else ():
        sides = partial(_augmentation, setting, name), partial(_bare, setting, "ERM", "resnet18")
        share = 8 / _steps(setting, "resnet18")
        yield Case(f"All augmentation of {name}", "a ResNet-18 step", 10, *sides, 2, share)

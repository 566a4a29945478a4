"""Recipes, which are named sets of defaults, and what each protocol takes from them."""

import dataclasses
import math
from typing import Any

from dgfreq.hparams import Fixed, GridAxis, Space
from dgfreq.protocols.common import COMMON

# The hyperparameters that a protocol searches differently, and the defaults that it changes.
Defaults = tuple[Space, dict[str, Any]]

_PHOTOS = {"backbone": "resnet18", "augmentation": "crop_jitter_flip", "normalization": "imagenet"}
_DIGITS = {"backbone": "convnet", "augmentation": "crop_jitter", "normalization": "half"}
_CIFAR = {"backbone": "cifar_resnet18", "augmentation": "pad_flip", "normalization": "cifar"}
_FREQBIAS = _CIFAR | {"augmentation": "reflect_flip", "epochs": 200, "batch_size": 128, "lr": 0.1}
_SGD: dict[str, Any] = {"optimizer": "sgd", "weight_decay": 5e-4, "epochs": 50, "batch_size": 64}

# The `paper` protocol. The first three are PhaMa's, and "freqbias" and "cdes" those of Lin et al.
# The ConvNet has no batch norm, and with Nesterov momentum some of its runs stay at chance.
RECIPES: dict[str, dict[str, Any]] = {
    "photos": _PHOTOS | {"lr": 0.001, "lr_drops": [0.8], "nesterov": True},
    "digits": _DIGITS | {"lr": 0.05, "lr_drops": [0.4, 0.8]},
    "cifar": _CIFAR
    | {"epochs": 200, "batch_size": 128, "lr": 0.1, "nesterov": True}
    | {"lr_drops": [0.3, 0.6, 0.9], "lr_gamma": 0.2},
    "freqbias": _FREQBIAS | {"lr_drops": [0.25, 0.5, 0.75]},
    "cdes": _FREQBIAS | {"epochs": 150, "batch_size": 100, "lr": 0.01, "lr_drops": [1 / 3, 2 / 3]},
    "imagenet": _FREQBIAS | _PHOTOS | {"lr_drops": [0.25, 0.5, 0.75], "pretrained": False},
    "mnist": {"backbone": "mnist_cnn", "augmentation": "none", "normalization": "none"}
    | {"lr": 0.05, "lr_drops": [0.4, 0.8]},
    "demo": _DIGITS | {"lr": 0.02, "lr_drops": [0.4, 0.8]},
}
_SWAD_GRID = {
    "lr": (3e-5, 1e-5, 5e-5),
    "resnet_dropout": (0.0, 0.1, 0.5),
    "weight_decay": (1e-4, 1e-6),
}


def _searched(name: str, default: Any, low: float, high: float) -> Any:
    return dataclasses.replace(COMMON[name], default=default, low=low, high=high)  # type: ignore[call-arg]


def _fixed(name: str) -> Fixed:
    old = COMMON[name]
    return Fixed(default=old.default, doc=old.doc, limits=old.limits)


def domainbed_defaults(dataset: Any, recipe: str) -> Defaults:
    if dataset.family == "photos":
        large = {"batch_size": _searched("batch_size", 32, 3, 5)}
        from_scratch = {"pretrained": False} if recipe == "imagenet" else {}
        return (
            large if dataset.name == "DomainNet" else {},
            {"normalization": "imagenet"} | from_scratch,
        )
    search = {
        "lr": _searched("lr", 1e-3, -4.5, -2.5),
        "batch_size": _searched("batch_size", 64, 3, 9),
        "weight_decay": _fixed("weight_decay"),
    }
    defaults = {name: RECIPES[recipe][name] for name in ("augmentation", "normalization")}
    defaults["backbone"] = "mnist_cnn" if dataset.input_shape[1] == 28 else "wrn16_2"
    if recipe == "demo":
        defaults |= {"backbone": "convnet", "batch_size": 16}
    return search, defaults


def given_defaults(dataset: Any, recipe: str) -> Defaults:
    search, defaults = domainbed_defaults(dataset, recipe)
    most = Fixed(default=8, positive=True, doc="The most domains that a step draws from.")
    return search | {"domains_per_step": most}, defaults


def paper_defaults(dataset: Any, recipe: str) -> Defaults:
    defaults = _SGD | RECIPES[recipe]
    centre = math.log10(defaults["lr"])
    search = {
        "lr": _searched("lr", defaults["lr"], centre - 1, centre + 0.3),
        "weight_decay": _searched("weight_decay", 5e-4, -5, -3),
        "batch_size": _fixed("batch_size"),
        "resnet_dropout": _fixed("resnet_dropout"),
    }
    return search, defaults


def swad_defaults(dataset: Any, recipe: str) -> Defaults:
    """DomainBed as it was in 2021, with the small grid that SWAD and its successors search."""
    search, defaults = domainbed_defaults(dataset, recipe)
    if dataset.family != "photos":
        return search, defaults
    search, stride = {"batch_size": _fixed("batch_size")}, 1
    for name, options in _SWAD_GRID.items():
        old = COMMON[name]
        about = {"doc": old.doc, "limits": old.limits, "positive": old.positive}
        search[name] = GridAxis(options, stride, default=old.default, **about)  # type: ignore[arg-type]
        stride *= len(options)
    return search, defaults | {"backbone": "resnet50", "freeze_bn": True}

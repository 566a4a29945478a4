"""Opening DomainBed's `model.pkl`, without running code from the file."""

import contextlib
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from dgfreq.bridge import checkout, state
from dgfreq.bridge.our_algorithms import input_normalization, wrap
from dgfreq.errors import UserError
from dgfreq.networks.network import Normalize
from dgfreq.protocols.inputs import NORMALIZATIONS
from dgfreq.registry import ALGORITHMS


class UpstreamModel(nn.Module):
    """From pixels in [0, 1] to the logits of DomainBed's `predict`."""

    def __init__(
        self, normalize: Normalize, method: Any, input_shape: tuple[int, ...], num_classes: int
    ) -> None:
        super().__init__()
        self.input_shape, self.num_classes = input_shape, num_classes
        self.normalize, self.method = normalize, method

    def forward(self, images: Tensor) -> Tensor:
        return self.method.predict(self.normalize(images))


def _read(path: Path) -> dict[str, Any]:
    # DomainBed's random search leaves NumPy numbers among the hyperparameters.
    scalar = np.float64().__reduce__()[0]
    kinds = (np.float64, np.float32, np.int64, np.int32, np.bool_)
    allowed: Any = [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype]
    try:
        with torch.serialization.safe_globals(allowed + [type(np.dtype(kind)) for kind in kinds]):
            contents = torch.load(path, map_location="cpu", weights_only=True)
        return {"algorithm": contents["args"]["algorithm"], **contents}
    except FileNotFoundError:
        raise UserError(f"There is no checkpoint {path}.") from None
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, TypeError):
        raise UserError(
            f"{path} is damaged, or holds more than DomainBed's tensors and numbers. It was not "
            "opened, and nothing in it was run."
        ) from None


@contextlib.contextmanager
def _without_downloads() -> Iterator[None]:
    """DomainBed's ResNet fetches ImageNet weights, which the checkpoint would overwrite."""
    import timm
    from torchvision import models

    def untrained(build: Any) -> Any:
        return lambda *names, **_: build(*names)

    resnets = {name: untrained(getattr(models, name)) for name in ("resnet18", "resnet50")}
    with (
        mock.patch.multiple(models, **resnets),
        mock.patch.object(timm, "create_model", untrained(timm.create_model)),
    ):
        yield


def load_upstream(path: Path) -> nn.Module:
    contents = _read(path)
    name, shape = contents["algorithm"], tuple(contents["model_input_shape"])
    sizes = shape, contents["model_num_classes"], contents["model_num_domains"]
    hparams = contents["model_hparams"]
    if hparams.get("vit"):
        raise UserError(f"{path} is a DINOv2 model, whose code DomainBed fetches from GitHub.")
    if "steps_per_epoch" in hparams:  # One of ours, trained through the bridge.
        method = wrap(name, ALGORITHMS.get(name))(*sizes, hparams | {"pretrained": False})
        state.load_weights(method, contents["model_dict"])
        return method.method.predictor()
    algorithms = checkout.module("algorithms")
    if name not in algorithms.ALGORITHMS:
        raise UserError(f"{path} is of {name!r}, which your checkout of DomainBed does not have.")
    # Checkpoints from before these switches existed were made without them.
    hparams = (
        dict.fromkeys(("vit", "resnet50_augmix", "lars"), False) | {"freeze_bn": True} | hparams
    )
    with _without_downloads():
        method = getattr(algorithms, name)(*sizes, hparams)
    try:
        state.load_weights(method, contents["model_dict"])
    except RuntimeError as error:
        raise UserError(f"{path} does not fit your checkout's {name}: {str(error)[:300]}") from None
    normalization = NORMALIZATIONS[input_normalization(shape, hparams)]
    return UpstreamModel(Normalize(normalization, shape[0]), method, *sizes[:2])

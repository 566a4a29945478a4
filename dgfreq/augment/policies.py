"""Augmentations that are code: torchvision's policies, and those that plugins register."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from dgfreq.errors import UserError, suggest
from dgfreq.protocols.inputs import AUGMENTATIONS, Augmentation
from dgfreq.registry import TRANSFORMS


class Transform:
    """An augmentation, which the hyperparameter `augmentation` chooses by its registered name."""

    # The built-in augmentation that comes first. None is the usual one for the data.
    AFTER: ClassVar[str | None] = None

    def __call__(self, image: Tensor) -> Tensor:
        """From a (C, H, W) image in [0, 1] to another. Draw from the global generators."""
        raise NotImplementedError

    def apply(self, images: Tensor) -> Tensor:
        """The same for a (B, C, H, W) batch. Override it to treat all images at once."""
        return torch.stack([self(image) for image in images])


def transform_named(name: str) -> type[Transform]:
    if name not in TRANSFORMS.names():
        hint = suggest(name, [*AUGMENTATIONS, *TRANSFORMS.names()])
        raise UserError(f"The hyperparameter augmentation cannot be {name!r}. {hint}")
    if not issubclass(kind := TRANSFORMS.get(name), Transform):
        raise UserError(f"{name} must derive from dgfreq.augment.policies.Transform.")
    return kind


def augmentations_of(
    hparams: Mapping[str, Any], usual: str
) -> tuple[Augmentation, Transform | None]:
    """The built-in augmentation of a run, and any that follows it."""
    name = hparams["augmentation"] if hparams["data_augmentation"] else "none"
    if name in AUGMENTATIONS:
        return AUGMENTATIONS[name], None
    transform = transform_named(name)()
    if (first := transform.AFTER or usual) not in AUGMENTATIONS:
        raise UserError(f"{name}.AFTER cannot be {first!r}. {suggest(first, AUGMENTATIONS)}")
    return AUGMENTATIONS[first], transform


def transformed(transform: Transform, images: Tensor) -> Tensor:
    result = transform.apply(images)
    if (result.shape, result.dtype) != (images.shape, images.dtype):
        raise UserError(
            f"{type(transform).__name__} must keep its images' shape and type, but turns "
            f"{images.dtype} {tuple(images.shape)} into {result.dtype} {tuple(result.shape)}."
        )
    return result


class _OfTorchvision(Transform):
    POLICY: ClassVar[str]

    def __init__(self) -> None:
        from torchvision.transforms import v2

        bilinear = v2.InterpolationMode.BILINEAR
        self.policy: Any = getattr(v2, self.POLICY)(interpolation=bilinear)

    def apply(self, images: Tensor) -> Tensor:
        # Posterising and equalising are defined on bytes.
        pixels = images.mul(255).round().to(torch.uint8)
        return torch.stack([self.policy(image) for image in pixels]).to(images.dtype) / 255


@TRANSFORMS.register
class RandAugment(_OfTorchvision):
    """Two random operations of magnitude 9 (Cubuk et al., 2020)."""

    NAME, POLICY = "randaugment", "RandAugment"


@TRANSFORMS.register
class TrivialAugment(_OfTorchvision):
    """One random operation of a random magnitude (Müller and Hutter, 2021)."""

    NAME, POLICY = "trivialaugment", "TrivialAugmentWide"

"""Spectra of the loss's gradient with respect to the image (Lin et al., 2022)."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dgfreq.fourier import ring_numbers, spectral_density
from dgfreq.networks.modes import in_float32
from dgfreq.training.isolation import isolated

# A backward pass keeps every activation: about 80 MB for each image of 224 px in ResNet-50, and
# 300 MB in ViT-L. Networks for small images have no stride at first, and need nearly as much.
_BACKWARD_PIXELS, _MOST_BACKWARD_IMAGES = 16 * 224 * 224, 64


def backward_batch_size(image_size: int) -> int:
    """How many images a backward pass takes, so that it fits a card of 11 GB."""
    return max(1, min(_MOST_BACKWARD_IMAGES, _BACKWARD_PIXELS // image_size**2))


@contextlib.contextmanager
def differentiating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode in float32 with gradients on, after which the model is as it was."""
    with isolated(model), in_float32(model), torch.enable_grad():
        yield


def input_gradients(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """The gradient of each image's own cross-entropy, in pixel space."""
    images = images.detach().requires_grad_()
    # In float32, softmax rounds to 1 for a confident image, and its gradient loses a whole term.
    loss = F.cross_entropy(model(images).double(), labels, reduction="sum")
    return torch.autograd.grad(loss, images)[0]


def _without_ties(images: Tensor) -> Tensor:
    """Add one fixed pattern, far fainter than a grey level but far stronger than round-off.

    In a flat region, such as a sketch's paper, all of max pooling's inputs are equal. Round-off
    would then decide which of them gets the gradient, and that changes the whole spectrum.
    """
    pattern = torch.rand(images.shape[1:], generator=torch.Generator().manual_seed(0))
    return images + 1e-4 * (pattern.to(images) - 0.5)


def gradient_spectrum(model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]) -> dict[str, Any]:
    """Mean and deviation over images of the `gradient` density. Flat curves are left out."""
    parts = []
    with differentiating(model):
        for images, labels in batches:
            size = backward_batch_size(images.shape[-1])
            for part in zip(_without_ties(images).split(size), labels.split(size), strict=True):
                parts.append(spectral_density(input_gradients(model, *part), "gradient"))
    curves = torch.cat(parts).double()
    kept = curves[curves.amax(1) > 0]
    summed = kept if len(kept) else curves
    return {
        "ring": list(ring_numbers(*images.shape[2:], "gradient")),  # type: ignore[call-arg]
        "mean": summed.mean(0).tolist(),
        "std": summed.std(0, correction=0).tolist(),
        "images": len(kept),
        "flat": len(curves) - len(kept),
    }

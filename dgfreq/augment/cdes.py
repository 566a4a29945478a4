"""The learnt filter of CDES (Lin et al., 2022), shared by the algorithm and the datasets."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dgfreq.fourier import recombine, ring_numbers, spectral_density

FIT_STEPS, FIT_BATCH = 600, 100
_WIDTH, _KERNEL = 16, 7


def target_density(height: int, width: int, peak: float = 1.0) -> Tensor:
    """The density to fit: a peak at the lowest ring, and one of height `peak` at ring H / 2."""
    index = torch.arange(len(ring_numbers(height, width, "image")))
    variance = (height / 10) ** 2
    curve = torch.exp(-(index**2) / (2 * variance))
    curve += peak * torch.exp(-((index - height / 2) ** 2) / (2 * variance))
    return (curve - curve.min()) / (curve.max() - curve.min())


def add_noise(images: Tensor, rng: torch.Generator) -> Tensor:
    noise = torch.rand(images.shape, generator=rng, device=images.device)
    return noise.mul_(images.mean() / 10).add_(images)


class SpectralFilter(nn.Module):
    """Two 7x7 convolutions with no non-linearity, and the momentum of their own SGD."""

    target: Tensor
    momentum: Tensor

    def __init__(self, shape: tuple[int, ...], rng: torch.Generator, peak: float = 1.0) -> None:
        super().__init__()
        channels, height, width = shape
        self.layers = nn.ModuleList()
        for fan_in, fan_out in ((channels, _WIDTH), (_WIDTH, channels)):
            self.layers.append(layer := nn.Conv2d(fan_in, fan_out, _KERNEL, padding="same"))
            bound = 1 / math.sqrt(fan_in * _KERNEL**2)
            for parameter in layer.parameters():
                nn.init.uniform_(parameter, -bound, bound, generator=rng)
        self.register_buffer("target", target_density(height, width, peak), persistent=False)
        self.register_buffer("momentum", torch.zeros(sum(p.numel() for p in self.parameters())))
        # Frozen outside `fit_step`, so that a classifier's optimiser leaves the filter alone.
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=torch.channels_last)
        return self.layers[1](self.layers[0](images)).contiguous()

    @torch.enable_grad()
    def fit_step(self, images: Tensor, rng: torch.Generator) -> Tensor:
        """One step of SGD (0.01, momentum 0.9, decay 1e-4). Returns the spectral loss."""
        parameters = list(self.requires_grad_(True).parameters())
        noisy = add_noise(images, rng)
        filtered = self(noisy)
        spectral = (spectral_density(filtered, "image") - self.target).square().mean()
        gradients = torch.autograd.grad(spectral + F.mse_loss(filtered, noisy), parameters)
        self.requires_grad_(False)
        momenta = self.momentum.split([p.numel() for p in parameters])
        for parameter, gradient, flat in zip(parameters, gradients, momenta, strict=True):
            momentum = flat.view(parameter.shape)
            momentum.mul_(0.9).add_(gradient).add_(parameter, alpha=1e-4)
            parameter.sub_(momentum, alpha=0.01)
        return spectral.detach()

    def transform(self, images: Tensor, radius: float, rng: torch.Generator) -> Tensor:
        """The low frequencies of `images` with the high frequencies of their filtered versions."""
        return recombine(images, self(add_noise(images, rng)), radius)

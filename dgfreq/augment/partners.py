"""Choosing, for each image, another one to mix it with."""

import torch
from torch import Tensor

from dgfreq.fourier import mix_amplitude


def shifted_partners(count: int, rng: torch.Generator) -> Tensor:
    """(B,) indices: in a random order, image i gets image i + s, with s uniform on 1 to B - 1."""
    order = torch.randperm(count, generator=rng, device=rng.device)
    shift = torch.randint(1, max(count, 2), (1,), generator=rng, device=rng.device)
    later = order[(torch.arange(count, device=rng.device) + shift) % count]
    return torch.empty_like(order).scatter_(0, order, later)


def other_class_partners(labels: Tensor, rng: torch.Generator) -> Tensor:
    """(B,) indices, each uniform over the images of other classes; itself if there is none."""
    ranked, order = labels.sort(stable=True)
    first = torch.searchsorted(ranked, labels)
    alike = torch.searchsorted(ranked, labels, right=True) - first
    others = len(labels) - alike
    draw = torch.randint(2**62, labels.shape, generator=rng, device=labels.device)
    place = draw % others.clamp_min(1)
    place = (place + alike * (place >= first)).clamp_max(len(labels) - 1)
    return torch.where(others > 0, order[place], torch.arange(len(labels), device=labels.device))


def random_amplitude_mix(images: Tensor, max_share: float, rng: torch.Generator) -> Tensor:
    """The amplitude mix of Xu et al. (2021), with partners from the batch; clipped to [0, 1]."""
    share = max_share * torch.rand(len(images), generator=rng, device=images.device)
    donors = images.index_select(0, shifted_partners(len(images), rng))
    return mix_amplitude(images, donors, share).clamp_(0, 1)

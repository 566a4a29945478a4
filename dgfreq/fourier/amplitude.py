"""Operations that treat amplitude and phase apart."""

import torch
from torch import Tensor

from dgfreq.fourier.basics import in_chunks, widen

# Added to a spectrum, it gives empty cells the phasor 1 and is lost in the rounding of all others.
_NUDGE = 1e-18


def _magnitude(spectrum: Tensor) -> Tensor:
    # Several times faster than `abs`, which guards against an overflow that images cannot reach.
    squares = torch.view_as_real(spectrum).square()
    return (squares[..., 0] + squares[..., 1]).sqrt_()


def mix_amplitude(
    images: Tensor, donors: Tensor, weight: Tensor | float, across_channels: bool = False
) -> Tensor:
    """Move each image's amplitude spectrum towards its donor's, keeping its phase.

    Args:
        images: (B, C, H, W), not yet normalised.
        donors: (B, C, H, W), like `images`.
        weight: (B,) or a number, the donor's share; 0 returns the image.
        across_channels: transform over (C, H, W), as APR does, instead of per channel.

    Returns:
        (B, C, H, W), unclamped, since clamping would disturb the phase.
    """
    if images.ndim != 4 or images.shape != donors.shape:
        raise ValueError(
            f"Images and donors must both be (B, C, H, W), not {images.shape} and {donors.shape}."
        )
    images = widen(images)
    axes = (1, 2, 3) if across_channels else (2, 3)

    def mix(own: Tensor, other: Tensor, share: Tensor) -> Tensor:
        spectrum = torch.fft.rfftn(own, dim=axes).add_(_NUDGE)
        ratio = _magnitude(torch.fft.rfftn(other, dim=axes)) / _magnitude(spectrum)
        # A real gain keeps the phase without computing it.
        gain = ratio.mul_(share).add_(1 - share)
        # A half spectrum cannot tell an odd width from an even one, hence `s`.
        return torch.fft.irfftn(spectrum * gain, s=own.shape[axes[0] :], dim=axes)

    shares = torch.as_tensor(weight).to(images, non_blocking=images.is_cuda).expand(len(images))
    return in_chunks(mix, images, widen(donors).to(images.dtype), shares[:, None, None, None])


def amplitude_only(images: Tensor) -> Tensor:
    """Images with their amplitude and zero phase; raw values."""
    return torch.fft.irfft2(torch.fft.rfft2(widen(images)).abs(), s=images.shape[-2:])


def phase_only(images: Tensor) -> Tensor:
    """Images with their phase and unit amplitude; raw values."""
    spectrum = torch.fft.rfft2(widen(images)) + _NUDGE
    return torch.fft.irfft2(spectrum.sgn(), s=images.shape[-2:])

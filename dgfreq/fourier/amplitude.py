"""Operations that treat amplitude and phase apart."""

import torch
from torch import Tensor

from dgfreq.fourier.basics import in_chunks, luma, widen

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

    def mix(image: Tensor, other: Tensor, share: Tensor) -> Tensor:
        spectrum = torch.fft.rfftn(image, dim=axes).add_(_NUDGE)
        ratio = _magnitude(torch.fft.rfftn(other, dim=axes)) / _magnitude(spectrum)
        # A real gain keeps the phase without computing it.
        gain = ratio.mul_(share).add_(1 - share)
        # A half spectrum cannot tell an odd width from an even one, hence `s`.
        return torch.fft.irfftn(spectrum * gain, s=image.shape[axes[0] :], dim=axes)

    if isinstance(weight, int | float):  # Made on the device, since a CUDA graph refuses a copy.
        weight = images.new_full((), weight)
    shares = torch.as_tensor(weight).to(images, non_blocking=images.is_cuda).expand(len(images))
    return in_chunks(mix, images, widen(donors).to(images.dtype), shares[:, None, None, None])


def swap_low_amplitude(images: Tensor, donors: Tensor, cycles: int) -> Tensor:
    """Take each donor's amplitude up to `cycles` per image on both axes. Unclamped."""
    height, width = images.shape[-2:]
    down = torch.arange(height, device=images.device)
    across = torch.arange(width // 2 + 1, device=images.device)
    window = (torch.minimum(down, height - down) <= cycles)[:, None] & (across <= cycles)
    change = torch.fft.rfft2(mix_amplitude(images, donors, 1.0) - images)
    return images + torch.fft.irfft2(change * window, s=(height, width))


def scale_amplitude(images: Tensor, gains: Tensor) -> Tensor:
    """Multiply each cell of the spectrum, in the layout of `fft2`, by its real gain. Unclamped.

    A real image has one amplitude for a frequency and its opposite, so they get their mean gain.
    """
    height, width = images.shape[-2:]
    opposite = gains.flip(-2, -1).roll((1, 1), (-2, -1))
    mean = (gains + opposite)[..., : width // 2 + 1] / 2
    return torch.fft.irfft2(torch.fft.rfft2(widen(images)) * mean, s=(height, width))


def centred_amplitude(images: Tensor) -> Tensor:
    """(B, H, W): the amplitude spectrum of the luma, with DC in the middle."""
    return torch.fft.fftshift(torch.fft.fft2(luma(images)).abs(), dim=(1, 2))


def amplitude_only(images: Tensor) -> Tensor:
    """Images with their amplitude and zero phase. They are not brought into [0, 1]."""
    return torch.fft.irfft2(torch.fft.rfft2(widen(images)).abs(), s=images.shape[-2:])


def phase_only(images: Tensor) -> Tensor:
    """Images with their phase and unit amplitude. They are not brought into [0, 1]."""
    spectrum = torch.fft.rfft2(widen(images)) + _NUDGE
    return torch.fft.irfft2(spectrum.sgn(), s=images.shape[-2:])

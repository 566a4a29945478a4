"""Pure, batched Fourier maths on (B, C, H, W) images in pixel space, in float32 or wider."""

from dgfreq.fourier.amplitude import (
    amplitude_only,
    mix_amplitude,
    phase_only,
    scale_amplitude,
    swap_low_amplitude,
)
from dgfreq.fourier.basics import luma, plane_waves, radius_grid
from dgfreq.fourier.density import ring_numbers, spectral_density
from dgfreq.fourier.filters import band_pass, high_pass, low_mask, low_pass, recombine, to_range

__all__ = [
    "amplitude_only",
    "band_pass",
    "high_pass",
    "low_mask",
    "low_pass",
    "luma",
    "mix_amplitude",
    "phase_only",
    "plane_waves",
    "radius_grid",
    "recombine",
    "ring_numbers",
    "scale_amplitude",
    "spectral_density",
    "swap_low_amplitude",
    "to_range",
]

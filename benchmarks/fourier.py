"""The Fourier operations against the authors' code."""

import runpy
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from benchmarks.experiments import noise_pixels, tuned_device
from benchmarks.harness import Case, Setting, Work, import_file
from dgfreq import fourier
from dgfreq.datasets import Data, constructions


def _images(count: int, size: int = 32) -> torch.Tensor:
    return torch.from_numpy(noise_pixels(count, size)).permute(0, 3, 1, 2).contiguous() / 255


def _our_mix(setting: Setting, count: int, size: int) -> Work:
    images = _images(count, size).to(tuned_device(setting)[0])
    return partial(fourier.mix_amplitude, images, images.flip(0), torch.rand(count))


def _their_mix(fact: Path, count: int, size: int) -> Work:
    mix, pixels = import_file(fact / "data" / "data_utils.py"), noise_pixels(count, size)
    # Each call returns both mixes of a pair.
    pairs = list(zip(pixels[::2], pixels[1::2], strict=True))
    return lambda: [mix.colorful_spectrum_mix(a, b, 1.0) for a, b in pairs]


def _our_hars(setting: Setting, count: int) -> Work:
    tuned_device(setting)
    parts = [(noise_pixels(n), np.arange(n) % 10) for n in (count // 5, count)]
    return partial(constructions.hars, Data.from_arrays(parts, "0123456789"), 12, 0)


def _their_hars(freqbias: Path, count: int) -> Work:
    """The script, given its input and the `ifftshift` that it lacks, without its output files."""
    pixels, labels = noise_pixels(count), np.arange(count) % 10
    missing = {"ifftshift": lambda spectrum: np.fft.ifft2(np.fft.ifftshift(spectrum))}
    missing["print"] = lambda *_: None

    def work() -> None:
        # Its last donors are left out, since it never ends if they are of the image's own class.
        loops = [range(count), range(count * 9 // 10)]
        with (
            mock.patch("numpy.load", side_effect=[pixels, labels]),
            mock.patch("numpy.save"),
            mock.patch("tqdm.tqdm", side_effect=loops),
        ):
            runpy.run_path(str(freqbias / "tools" / "generate_freq_dataset.py"), missing)

    return work


def _our_cdes(setting: Setting, name: str) -> Work:
    images = _images(1000).to(tuned_device(setting)[0])
    if name == "density":
        return partial(fourier.spectral_density, images, "image")
    return partial(fourier.recombine, images, images.flip(0), 10)


def _their_cdes(freqbias: Path, name: str, device: str) -> Work:
    theirs, images = import_file(freqbias / "CDES" / "utils.py"), _images(1000)
    if device == "cpu":
        torch.Tensor.cuda = lambda tensor: tensor
    if name == "density":
        return partial(theirs.visual_spectral_density, images.to(device))
    return partial(theirs.freq_restructuring, images, images.flip(0), 10)


def cases(setting: Setting) -> Iterator[Case]:
    for count, size in ((1024, 32), (64, 224)) if setting.fact else ():
        sides = (
            partial(_our_mix, setting, count, size),
            partial(_their_mix, setting.fact, count, size),
        )
        yield Case(f"mix_amplitude, {count} images of {size} px", "FACT", 10, *sides)
    if peer := setting.freqbias:
        sides = partial(_our_hars, setting, 5000), partial(_their_hars, peer, 5000)
        yield Case("Building CIFAR10-HARS, 5,000 images", "FreqBias", 10, *sides, repeats=3)
        for name, target in (("recombination", 10), ("density", 20)):
            theirs = partial(_their_cdes, peer, name, setting.device)
            ours = partial(_our_cdes, setting, name)
            yield Case(f"Spectral {name}, 1,000 images", "FreqBias", target, ours, theirs)

import os
import runpy
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from dgfreq import fourier

E = torch.tensor([0.875, 0.375, 0.375, 0.375]).expand(1, 1, 4, 4)
SIZES = [(4, 6), (5, 7), (32, 32), (9, 8)]


def rows(*values):
    return torch.tensor(values).expand(1, 1, 4, 4)


def noise(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).random(shape))


@pytest.mark.parametrize(
    ("strict", "counts"),
    [
        (False, [1, 5, 13, 49, 197, 317, 441, 795, 927, 1024]),
        (True, [0, 1, 9, 45, 193, 305, 437, 793, 927, 1024]),
    ],
)
def test_mask_sizes(strict, counts):
    radii = (0, 1, 2, 4, 8, 10, 12, 16, 18, 23)
    assert [fourier.low_mask(32, 32, r, strict).sum() for r in radii] == counts
    assert [fourier.low_mask(n, n, 2).sum() for n in (4, 5)] == [11, 13]


def test_worked_filters():
    assert_close(fourier.low_pass(E, 1), rows(0.75, 0.5, 0.25, 0.5))
    assert_close(fourier.high_pass(E, 1), rows(0.125, -0.125, 0.125, -0.125))
    assert_close(fourier.low_pass(E, 1, strict=True), rows(0.5, 0.5, 0.5, 0.5))
    donor = torch.full_like(E, 0.5)
    assert_close(fourier.recombine(donor, E, 1, "none"), rows(0.625, 0.375, 0.625, 0.375))
    assert_close(fourier.recombine(donor, E, 1), rows(1.0, 0.0, 1.0, 0.0))


@pytest.mark.parametrize("size", SIZES)
def test_filters_match_numpy_and_are_projections(size):
    images = noise(3, 2, *size)
    u, v = np.meshgrid(*(np.fft.fftfreq(n, 1 / n).round() for n in size), indexing="ij")
    low, high = fourier.low_pass(images, 2), fourier.high_pass(images, 2)
    assert_close(low.numpy(), np.fft.ifft2(np.fft.fft2(images) * (u**2 + v**2 <= 4)).real)
    assert_close(low + high, images)
    assert_close(fourier.low_pass(low, 2), low)
    assert abs((low * high).sum()) < 1e-10 > high.mean((2, 3)).abs().max()
    assert_close(fourier.low_pass(images, 0), images.mean((2, 3), keepdim=True).expand_as(images))
    bands = [fourier.band_pass(images, a, b) for a, b in ((None, 1), (1, 2), (2, None))]
    assert_close(sum(bands), images)


def test_minmax_is_per_channel_and_clips_a_flat_one():
    images = torch.tensor([[[[-1.0, 3.0]], [[0.4, 0.4]], [[7.0, 7.0]]]])
    assert_close(fourier.to_range(images), torch.tensor([[[[0, 1]], [[0.4, 0.4]], [[1, 1]]]]))


def test_power_density():
    impulse = torch.zeros(1, 1, 32, 32)
    impulse[..., 0, 0] = 1
    assert_close(fourier.spectral_density(impulse), torch.ones(1, 23))
    assert_close(fourier.spectral_density(rows(1.0, 0, -1, 0)), torch.tensor([[0.0, 16, 0]]))
    image = noise(1, 1, 4, 4)
    total = fourier.spectral_density(image)[0] @ torch.tensor([1.0, 8, 7]).double()
    assert_close(total, 16 * image.square().sum())


def test_densities_match_the_authors_values():
    c, h, w = torch.meshgrid(*map(torch.arange, (3, 12, 12)), indexing="ij")
    image = (((c + 1) * h**2 + 3 * w + h * w) % 11 / 10)[None]
    expected = {
        "image": [0.8320, 1, 0.3887, 0.5778, 0.0319, 0],
        "gradient": [0.8863, 1, 0.4931, 0.5339, 0.2117, 0],
    }
    for preset, values in expected.items():
        assert fourier.spectral_density(image, preset)[0].tolist() == pytest.approx(
            values, abs=1e-3
        )
    assert [len(fourier.ring_numbers(n, n, "image")) for n in (32, 224)] == [20, 156]


@pytest.mark.parametrize("size", [(12, 12), (13, 16), (16, 11)])
def test_gradient_density_matches_a_ring_loop(size):
    images = noise(2, 3, *size)
    y, x = np.indices(size)
    ring = np.hypot(y - (size[0] - 1) / 2, x - (size[1] - 1) / 2).astype(int)
    for image, actual in zip(images, fourier.spectral_density(images, "gradient"), strict=True):
        amplitude = abs(np.fft.fftshift(np.fft.fft2(image.sum(0))))
        curve = np.array([amplitude[ring == k].mean() for k in range(1, ring.max())])
        assert_close(actual.numpy(), (curve - curve.min()) / np.ptp(curve))


def test_density_invariances_and_gradient():
    images, density = noise(2, 3, 16, 16), fourier.spectral_density
    for preset in ("power", "image", "gradient"):
        assert_close(density(images.roll((3, 5), (2, 3)), preset), density(images, preset))
    for preset in ("image", "gradient"):
        assert_close(density(images + 2, preset), density(images, preset))
        flat = torch.zeros(1, 3, 16, 16, requires_grad=True)
        curve = density(flat, preset)
        assert not curve.any()
        assert torch.autograd.grad(curve.sum(), flat)[0].isfinite().all()
    assert_close(density(3 * images, "gradient"), density(images, "gradient"))


@pytest.mark.parametrize("size", SIZES)
def test_mix_amplitude_matches_the_dft_definition(size):
    images, donors = noise(2, 3, 2, *size)
    weight = torch.tensor([0.0, 0.3, 1.0], dtype=torch.float64)
    left, right = (np.exp(-2j * np.pi * np.outer(range(n), range(n)) / n) for n in size)
    mixed = fourier.mix_amplitude(images, donors, weight)
    own, other, result = (left @ x.numpy() @ right for x in (images, donors, mixed))
    share = weight.numpy()[:, None, None, None]
    assert_close(result, own / abs(own) * ((1 - share) * abs(own) + share * abs(other)))
    assert_close(fourier.mix_amplitude(images, donors.roll((1, 2), (2, 3)), weight), mixed)
    assert_close(fourier.mix_amplitude(images, images, weight), images)


def test_worked_amplitude_mix():
    image, donor = torch.tensor([[[[[0.4, 0.1], [0.2, 0.1]]]], [[[[0.1, 0.2], [0.3, 0.8]]]]])
    for share, expected in ((0.5, [0.6, 0.2, 0.2, 0.1]), (1.0, [0.8, 0.3, 0.2, 0.1])):
        assert_close(fourier.mix_amplitude(image, donor, share).flatten(), torch.tensor(expected))


def test_an_empty_cell_has_the_phasor_one():
    donors = noise(1, 3, 8, 8).float()
    black = torch.zeros_like(donors)
    assert_close(fourier.mix_amplitude(black, donors, 1.0), fourier.amplitude_only(donors))
    assert fourier.mix_amplitude(black + 0.3, donors, 0.5).isfinite().all()
    assert_close(fourier.mix_amplitude(black, black, 0.5), black)


def test_chunks_and_mixed_precision_change_nothing(photos):
    images = torch.from_numpy(photos).permute(0, 3, 1, 2) / 255
    weight = torch.linspace(0, 1, 8)
    with torch.autocast("cpu", torch.bfloat16):
        together = fourier.mix_amplitude(images, images.flip(0), weight)
    for i in range(8):
        alone = fourier.mix_amplitude(images[i, None], images[7 - i, None], weight[i, None])
        assert_close(together[i, None], alone, atol=1e-4, rtol=0)


def test_mix_across_channels_keeps_the_3d_phasor():
    images, donors = noise(2, 2, 3, 6, 5)
    mixed = fourier.mix_amplitude(images, donors, 1.0, across_channels=True)
    phasors = [torch.fft.fftn(x, dim=(1, 2, 3)).sgn() for x in (mixed, images)]
    assert_close(*phasors)
    assert_close(mixed.flatten(1).norm(dim=1), donors.flatten(1).norm(dim=1))


def test_amplitude_only_and_phase_only():
    images = noise(2, 3, 8, 7)
    amplitude, phase = fourier.amplitude_only(images), fourier.phase_only(images)
    assert_close(fourier.amplitude_only(images.roll((2, 3), (2, 3))), amplitude)
    assert not amplitude.flatten(2).argmax(2).any()
    assert_close(fourier.phase_only(5 * images), phase)
    assert_close(phase.square().sum((2, 3)), torch.ones(2, 3).double())
    impulse = torch.zeros(1, 1, 5, 5)
    impulse[..., 0, 0] = 1
    assert_close(fourier.amplitude_only(impulse), impulse)
    assert_close(fourier.phase_only(impulse), impulse)


def test_integer_images_are_refused():
    with pytest.raises(ValueError, match="Divide by 255"):
        fourier.low_pass(torch.zeros(1, 3, 4, 4, dtype=torch.uint8), 1)


@pytest.mark.parametrize("size", [32, 227])
def test_mix_amplitude_agrees_with_facts_function(photos, monkeypatch, size):
    if not (checkout := os.environ.get("FACT_PATH")):
        pytest.skip("needs a checkout of MediaBrain-SJTU/FACT in FACT_PATH")
    theirs = runpy.run_path(f"{checkout}/data/data_utils.py")["colorful_spectrum_mix"]
    for share, pair in zip(
        (0.1, 0.5, 1.0), photos[:6, :size, :size].reshape(3, 2, size, size, 3), strict=True
    ):
        monkeypatch.setattr(np.random, "uniform", lambda *_, share=share: share)
        images = torch.from_numpy(pair).permute(0, 3, 1, 2) / 255
        ours = fourier.mix_amplitude(images, images.flip(0), share).clamp(0, 1).permute(0, 2, 3, 1)
        assert np.abs(255 * ours.numpy() - np.stack(theirs(*pair, 1.0))).max() < 1.01


def test_recombine_agrees_with_the_hars_script(photos, monkeypatch):
    if not (checkout := os.environ.get("FREQBIAS_PATH")):
        pytest.skip("needs a checkout of zhiyugege/FreqBias in FREQBIAS_PATH")
    # With two classes of one image each, each is the other's donor.
    pair, saved = photos[:2, 96:128, 96:128], []
    loads = iter([pair, np.arange(2)])
    monkeypatch.setattr(np, "load", lambda _: next(loads))
    monkeypatch.setattr(np, "save", lambda _, array: saved.append(array))
    monkeypatch.setitem(sys.modules, "cv2", np)  # Only its unused DCT needs OpenCV.
    lacking = {"ifftshift": lambda spectrum: np.fft.ifft2(np.fft.ifftshift(spectrum))}
    runpy.run_path(f"{checkout}/tools/generate_freq_dataset.py", lacking)
    images = torch.from_numpy(pair).permute(0, 3, 1, 2) / 255
    # Its mask leaves out the cells at exactly 12.
    ours = fourier.recombine(images.flip(0), images, 11.99).permute(0, 2, 3, 1)
    assert np.abs(255 * ours.numpy() - saved[0]).max() < 1.01

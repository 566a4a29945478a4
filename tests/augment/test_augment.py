import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF
from PIL import Image, ImageOps
from scipy.stats import chisquare, ks_2samp
from torch.testing import assert_close
from torchvision.transforms import ColorJitter, RandomResizedCrop

from dgfreq.augment import apr_ops, cdes, colour, geometry, partners
from dgfreq.augment.pipeline import prepare
from dgfreq.fourier import low_pass, spectral_density, to_range
from dgfreq.protocols.inputs import AUGMENTATIONS

CPU = torch.device("cpu")


def random_boxes(sizes, least_area):
    uniform = torch.rand(len(sizes), geometry.BOX_DRAWS)
    return geometry.random_boxes(torch.from_numpy(sizes), least_area, uniform)


def floats(pixels):
    return torch.from_numpy(np.array(pixels)).movedim(-1, -3) / 255


@pytest.mark.parametrize("size", [24, 224, 300])
def test_crops_match_torchvision_image_by_image(photos, size):
    rng = np.random.default_rng(size)
    sizes = rng.integers(40, 228, (8, 2))
    boxes, flips = random_boxes(sizes, 0.3), torch.arange(8) % 2 == 0
    ours = geometry.resized_crop(torch.from_numpy(photos), boxes, flips, size)
    for actual, photo, box, flip in zip(ours, photos, boxes.tolist(), flips, strict=True):
        expected = TF.resized_crop(floats(photo), *box, [size, size], antialias=True)
        assert_close(actual, expected.flip(2) if flip else expected, atol=1e-4, rtol=0)


def test_evaluation_resizes_as_pillow_does(photos):
    ours = prepare(photos, np.full((8, 2), 227), 224, CPU)
    theirs = [Image.fromarray(p).resize((224, 224), Image.Resampling.BILINEAR) for p in photos]
    assert_close(ours, floats(theirs), atol=1.01 / 255, rtol=0)


@pytest.mark.parametrize("shape", [(227, 227), (60, 100), (20, 200)])
def test_boxes_have_torchvisions_distribution(shape):
    torch.manual_seed(0)
    image = torch.empty(1, *shape)
    theirs = np.array(
        [RandomResizedCrop.get_params(image, [0.7, 1], [3 / 4, 4 / 3]) for _ in range(1500)]
    )
    ours = random_boxes(np.tile(shape, (1500, 1)), 0.7).numpy()
    assert (
        min(ks_2samp(a, b, method="asymp").pvalue for a, b in zip(ours.T, theirs.T, strict=True))
        > 0.001
    )


def test_jitter_matches_torchvision_image_by_image(photos):
    images = floats(np.tile(photos[:, ::4, ::4], (6, 1, 1, 1)))
    amounts, turns = colour.random_jitter(0.4, torch.rand(48, colour.JITTER_DRAWS))
    grey = torch.arange(48) % 5 == 0
    ours = colour.jitter(images.clone(), amounts, turns, grey)
    factors, order = amounts + torch.tensor([1, 1, 1, 0]), turns.argsort(1)
    operations = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)
    for i, image in enumerate(images):
        for number in order[i]:
            image = operations[number](image, float(factors[i, number]))
        assert_close(
            ours[i], TF.rgb_to_grayscale(image, 3) if grey[i] else image, atol=1e-4, rtol=0
        )


def test_jitter_has_torchvisions_distribution():
    uniform = torch.rand(4800, colour.JITTER_DRAWS)
    uniform[0] = 0.5
    amounts, turns = colour.random_jitter(0.3, uniform)
    ours = amounts + torch.tensor([1, 1, 1, 0])
    theirs = np.array(
        [ColorJitter.get_params(*[(0.7, 1.3)] * 3, (-0.3, 0.3))[1:] for _ in range(999)]
    )
    assert min(ks_2samp(a, b).pvalue for a, b in zip(ours.T, theirs.T, strict=True)) > 0.001
    orders, counts = turns.unique(dim=0, return_counts=True)
    assert len(orders) == 24 and (orders.sort(1)[0] == torch.arange(4)).all()
    assert chisquare(counts).pvalue > 0.001


def test_flips_greys_and_padded_corners_come_at_their_rates():
    pixels = np.zeros((2000, 12, 12, 3), np.uint8)
    pixels[:, :, :6, 0] = 200  # Red on the left.
    sizes = np.full((2000, 2), 12)
    images = prepare(pixels, sizes, 12, CPU, AUGMENTATIONS["domainbed"])
    flipped = images[..., 6:].sum((1, 2, 3)) > images[..., :6].sum((1, 2, 3))
    grey = (images.amax(1) - images.amin(1)).amax((1, 2)) < 1e-6
    rates = [own.float().mean().item() for own in (flipped, grey, flipped & grey)]
    assert rates == pytest.approx([0.5, 0.1, 0.05], abs=0.025)
    counts = prepare(pixels, sizes, 12, CPU, AUGMENTATIONS["pad_flip"])[:, 1].unique(
        dim=0, return_counts=True
    )[1]
    assert len(counts) == 81 and chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("reflect", [False, True])
def test_padded_crop_matches_torchvision(photos, reflect):
    images = floats(photos[:, :32, :32])
    corners = torch.randint(9, (8, 2))
    ours = geometry.padded_crop(images, corners, 4, reflect)
    options = {"padding_mode": "reflect"} if reflect else {"fill": 128 / 255}
    for actual, image, (top, left) in zip(ours, images, corners, strict=True):
        assert_close(actual, TF.crop(TF.pad(image, [4], **options), top, left, 32, 32))


@pytest.mark.parametrize("name", sorted(AUGMENTATIONS.keys() - {"none"}))
def test_every_image_gets_its_own_draw(photos, name):
    copies = np.tile(photos[:1, 100:132, 100:132], (32, 1, 1, 1))
    images = prepare(copies, np.full((32, 2), 32), 32, CPU, AUGMENTATIONS[name])
    assert len(images.unique(dim=0)) > 24
    assert 0 <= images.min() <= images.max() <= 1


def test_partners_are_uniform_over_the_allowed_images():
    rng, labels = torch.Generator().manual_seed(0), torch.tensor([2, 0, 1, 0, 2, 2])
    shifted = torch.stack([partners.shifted_partners(6, rng) for _ in range(2000)])
    others = torch.stack([partners.other_class_partners(labels, rng) for _ in range(2000)])
    for i in range(6):
        for drawn, allowed in ((shifted, torch.arange(6) != i), (others, labels != labels[i])):
            counts = drawn[:, i].bincount(minlength=6)
            assert not counts[~allowed].any()
            assert chisquare(counts[allowed]).pvalue > 0.001
    assert partners.shifted_partners(1, rng).tolist() == [0]
    assert partners.other_class_partners(torch.ones(3).long(), rng).tolist() == [0, 1, 2]


def _affine(image, *matrix):
    return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)


PILLOW = {
    "autocontrast": lambda x, level: ImageOps.autocontrast(x),
    "equalize": lambda x, level: ImageOps.equalize(x),
    "posterize": lambda x, level: ImageOps.posterize(x, 4 - int(0.4 * abs(level))),
    "solarize": lambda x, level: ImageOps.solarize(x, 256 - int(25.6 * abs(level))),
    "rotate": lambda x, level: x.rotate(int(3 * level), Image.Resampling.BILINEAR),
    "shear_x": lambda x, level: _affine(x, 1, 0.03 * level, 0, 0, 1, 0),
    "shear_y": lambda x, level: _affine(x, 1, 0, 0, 0.03 * level, 1, 0),
    "translate_x": lambda x, level: _affine(x, 1, 0, int(level * 57 / 30), 0, 1, 0),
    "translate_y": lambda x, level: _affine(x, 1, 0, 0, 0, 1, int(level * 57 / 30)),
}


@pytest.mark.parametrize("name", apr_ops.OPERATIONS)
def test_apr_operations_match_pillow(photos, name):
    small, levels = photos[:, ::4, ::4], np.linspace(-2.9, 2.9, 8)
    expected = floats(
        [PILLOW[name](Image.fromarray(p), v) for p, v in zip(small, levels, strict=True)]
    )
    inner = (..., slice(7, -7), slice(7, -7))  # Pillow does not blend the border with the fill.
    actual = apr_ops.apply(name, floats(small), levels)
    assert_close(actual[inner], expected[inner], atol=1.01 / 255, rtol=0)


def test_cdes_target():
    target = cdes.target_density(32, 32)
    start = [1, 0.94777, 0.80556, 0.61041, 0.40657, 0.23008, 0.10100, 0.02486, 0]
    assert target[[*range(9), 16, 19]].tolist() == pytest.approx([*start, 1, 0.61013], abs=1e-5)
    lower = cdes.target_density(32, 32, peak=0.4)
    assert (lower.argmin(), lower[16]) == (9, pytest.approx(0.3646, abs=1e-4))


def test_an_identity_filter_without_noise_only_stretches(cifar, monkeypatch):
    images, rng = cifar["test"][0][:4], torch.Generator()
    spectral_filter = cdes.SpectralFilter((3, 32, 32), rng)
    assert sum(p.numel() for p in spectral_filter.parameters()) == 4723
    monkeypatch.setattr(spectral_filter, "forward", lambda x: x)
    monkeypatch.setattr(cdes, "add_noise", lambda x, rng: x)
    assert_close(spectral_filter.transform(images, 10, rng), to_range(images))


@pytest.mark.slow
def test_a_fitted_filter_adds_a_peak_and_keeps_the_low_band(cifar):
    images, rng = cifar["train"][0], torch.Generator().manual_seed(0)
    spectral_filter = cdes.SpectralFilter((3, 32, 32), rng)
    for step in range(600):
        loss = spectral_filter.fit_step(images[6 * step : 6 * step + 6], rng)
    clean = cifar["test"][0][:100]
    out = spectral_filter.transform(clean, 10, rng)
    assert loss < 0.05
    assert spectral_density(clean, "image")[:, 16].mean() < 0.1
    assert spectral_density(out, "image")[:, 16].mean() > 0.35
    assert_close(to_range(low_pass(out, 10)), to_range(low_pass(clean, 10)), atol=1e-4, rtol=0)


def test_the_filters_own_sgd_is_torchs():
    rngs = [torch.Generator().manual_seed(1) for _ in range(2)]
    ours, plain = (cdes.SpectralFilter((3, 16, 16), rng) for rng in rngs)
    optimizer = torch.optim.SGD(plain.requires_grad_().parameters(), 0.01, 0.9, weight_decay=1e-4)
    for images in torch.rand(3, 4, 3, 16, 16):
        ours.fit_step(images, rngs[0])
        noisy = images + torch.rand(images.shape, generator=rngs[1]) * images.mean() / 10
        out = plain(noisy)
        loss = ((spectral_density(out, "image") - plain.target) ** 2).mean() + (
            (out - noisy) ** 2
        ).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert_close(list(ours.parameters()), list(plain.parameters()))

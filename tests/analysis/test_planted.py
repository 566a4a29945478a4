"""Each kind of finding on real images of 32 and 224 px: named if it is planted, and else not.

The models are made, not trained, so what they rely on is known. Each projects an image onto a few
patterns, and names the class of the nearest image that it has stored.
"""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

from dgfreq import analysis, fourier
from dgfreq.analysis.catalogue import diagnostic_named
from dgfreq.analysis.comparisons import compare
from dgfreq.analysis.diagnostics.corruption import corrupted
from dgfreq.analysis.diagnostics.heatmap import fourier_basis
from dgfreq.analysis.diagnostics.shortcuts import frequencies_in
from dgfreq.analysis.findings import differences

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[32, 224])
def coloured(request, cifar, unpack):
    """Photographs and paintings of four classes, with their labels."""
    if request.param == 32:
        images, labels = cifar["test"]
        return images[labels < 4][:160], labels[labels < 4][:160]
    paths = sorted(unpack("pacs_sample").glob("PACS/[ap]*/[d-g]*/*"))
    pixels = np.stack([Image.open(path).convert("RGB").resize((224, 224)) for path in paths])
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    order = np.random.default_rng(0).permutation(len(paths))
    return torch.from_numpy(pixels[order]).permute(0, 3, 1, 2) / 255, torch.tensor(labels[order])


@pytest.fixture(scope="module")
def grey(coloured):
    return fourier.luma(coloured[0])[:, None], coloured[1]


class Nearest(nn.Module):
    def __init__(self, images, labels, patterns):
        super().__init__()
        self.patterns, self.labels = patterns.flatten(1).T, labels
        self.stored = self.describe(images)

    def describe(self, images):
        return nn.functional.normalize(images.flatten(1) @ self.patterns, dim=1)

    def forward(self, images):
        likeness = 10 * self.describe(images) @ self.stored.T
        return torch.stack([likeness[:, self.labels == c].amax(1) for c in self.labels.unique()], 1)


def of_band(images, labels, low, high, seed=0, count=12):
    noise = torch.randn(count, *images.shape[1:], generator=torch.Generator().manual_seed(seed))
    return Nearest(images, labels, fourier.band_pass(noise, low, high))


def about(table, algorithm="Mine", trial=0, **columns):
    usual = {"target": "t", "domain": "t", "role": "target", "_baseline": "ERM", "run": algorithm}
    usual |= {"algorithm": algorithm, "trial": trial, "clean_accuracy": 1.0, "chance": 0.3}
    return table.assign(**usual | columns)


def findings(name, *tables):
    items = list(diagnostic_named(name).summary(pd.concat(tables, ignore_index=True)))
    compared = compare([item for item in items if not isinstance(item, str)])
    claims = [text for text, _ in differences(compared) if "is clear:" in text]
    return claims + [item for item in items if isinstance(item, str)]


@pytest.mark.slow
def test_a_method_that_relies_on_fine_detail_differs_and_a_twin_does_not(grey):
    images, labels = (part[:40] for part in grey)
    side, tables = images.shape[-1], []
    bands = {"ERM": (1, side / 8), "Twin": (1, side / 8), "Fine": (side / 2, None)}
    for number, (algorithm, band) in enumerate(bands.items()):
        for seed in range(3):
            model = of_band(images, labels, *band, seed=3 * number + seed, count=24)
            values = pd.DataFrame([analysis.indicators(model, images, labels)])
            tables.append(about(values, algorithm, seed, images=len(images)))
    claims = findings("indicators", *tables)
    assert all("Fine" in claim for claim in claims)
    assert sum("is clear: +" in claim for claim in claims) >= 1
    assert any("only the low frequencies" in c and "is clear: -" in c for c in claims)


def test_the_radius_at_which_accuracy_climbs_is_named_unless_the_model_guesses(grey):
    images, labels = (part[:40] for part in grey)
    side = images.shape[-1]
    model, radii = of_band(images, labels, side / 8, side / 4), [side / 8, side / 4, side / 2]
    table = about(analysis.band_accuracy(model, images, labels, radii), images=len(images))
    (claim,) = findings("bands", table)
    assert f"up to {side / 4:g} cycles" in claim
    wrong = labels.roll(1)
    guessing = analysis.band_accuracy(model, images, wrong, radii)
    clean = (labels == wrong).double().mean().item()
    assert not findings("bands", about(guessing, images=len(images), clean_accuracy=clean))


@pytest.mark.slow
def test_the_critical_band_is_found_on_the_authors_scale_and_never_beyond_it(grey):
    images, labels = (part[:40] for part in grey)
    side = images.shape[-1]

    def found(model, labels=labels):
        table = analysis.critical_band(model, images, labels)
        return table, findings("critical_band", about(table))

    middle = side / 8
    table, (claim,) = found(of_band(images, labels, 0.75 * middle, 1.4 * middle))
    assert table["centre"][0] == pytest.approx(middle, rel=0.1) and "centred at" in claim
    scale = [1.75, 3.5, 7, 14, 28, 56, 112] if side == 224 else [2, 4, 8, 16]
    assert table["frequency"].tolist() == scale
    (claim,) = found(of_band(images, labels, 0, 2.3, count=6))[1]
    assert f"at or below the lowest band measured, {scale[0]} cycles" in claim
    assert not found(of_band(images, labels, 0.75 * middle, 1.4 * middle), labels.roll(1))[1]


class WithShortcut(nn.Module):
    def __init__(self, honest, pattern):
        super().__init__()
        self.honest, self.pattern = honest, pattern / pattern.square().sum()

    def forward(self, images):
        strength = (images[:, 0] * self.pattern).sum((1, 2))
        return self.honest(images) + 40 * (strength - 0.5)[:, None] * torch.eye(4)[2]


@pytest.mark.slow
def test_a_planted_pattern_is_a_shortcut_and_a_mask_that_would_show_the_object_is_none(grey):
    images, labels = grey
    side = images.shape[-1]
    honest = of_band(images, labels, 0, 3, count=28)
    # From 14 frequencies it recognises every image, as a person could a digit.
    coarse = [(u, v) for u in range(4) for v in range(-3, 4) if u * u + v * v <= 9]
    assert (
        honest(analysis.keep_frequencies(images, coarse)).argmax(1).eq(labels).float().mean() > 0.9
    )
    table = analysis.frequency_shortcuts(honest, images, labels)
    assert not findings("shortcuts", about(table))
    assert 0.01 < table["count"].min() / (side**2 / 2) <= 0.051

    waves = [(3 * side // 32, 9 * side // 32), (11 * side // 32, -4 * side // 32)]
    pattern = sum(side / 32 * fourier_basis(side, side, *wave).float() for wave in waves)
    planted = (images + pattern * (labels == 2)[:, None, None, None]).clamp(0, 1)
    table = analysis.frequency_shortcuts(WithShortcut(honest, pattern), planted, labels)
    (claim,) = findings("shortcuts", about(table))
    assert "“2”" in claim and set(frequencies_in(claim)) == set(waves)


def given(table, algorithm, images):
    return about(table, algorithm, images=len(images), labels="folders")


@pytest.mark.slow
def test_each_cue_is_named_for_the_model_that_relies_on_it(coloured):
    images, labels = (part[:32] for part in coloured)
    tint = torch.tensor([[1.0, -1, 0], [0, 1, -1]])[:, :, None, None].expand(2, *images.shape[1:])
    colour = Nearest(images, labels, tint)
    shape = of_band(images.mean(1, keepdim=True), labels, 0, 3, count=24)
    shape = Nearest(images, labels, shape.patterns.T.repeat(1, 3))
    tables = [analysis.suppressed_accuracy(model, images, labels) for model in (shape, colour)]
    shape_table, colour_table = (table.set_index("cue")["accuracy"] for table in tables)
    assert shape_table["texture"] > 0.9 and colour_table["local shape"] == 1
    baseline = given(tables[0], "ERM", images)
    claims = findings("suppression", baseline, given(tables[1], "Tint", images))
    signs = {claim.split(".")[0]: claim.split("is clear: ")[1][0] for claim in claims}
    assert signs["Without local shape"] == "+" and signs["Without colour"] == "-"
    assert not findings("suppression", baseline, given(tables[0], "Twin", images))


@pytest.mark.slow
def test_a_model_of_fine_detail_is_named_as_frail_under_corruptions_and_waves(grey):
    pytest.importorskip("imagecorruptions")
    images, labels = (part[:60] for part in grey)
    side = images.shape[-1]
    noisy = {("gaussian_noise", 5): (corrupted("gaussian_noise", 5, np.arange(60), images), labels)}
    models = {
        "ERM": of_band(images, labels, 0, 3, count=24),
        "Twin": of_band(images, labels, 0, 3, seed=1, count=24),
        "Fine": of_band(images, labels, side / 2, None),
    }
    tables = [given(analysis.corruption_error(m, noisy), k, images) for k, m in models.items()]
    (claim,) = findings("corruption", *tables)
    assert "Fine is wrong on" in claim

    # This one looks at just the frequencies that the heat map tries.
    lattice = [(u * side // 2, v * side // 2) for u, v in ((0, 1), (1, 0), (1, 1))]
    waves = torch.stack([fourier_basis(side, side, *wave) for wave in lattice]).float()
    models["Fine"] = Nearest(images, labels, waves)
    maps = {
        k: analysis.fourier_heatmap(m, images, labels, stride=side // 2) for k, m in models.items()
    }
    tables = [given(table.assign(rise=table["error"]), k, images) for k, table in maps.items()]
    (claim,) = findings("heatmap", *tables)
    assert "costs Fine" in claim

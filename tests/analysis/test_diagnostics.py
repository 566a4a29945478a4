import copy
import itertools

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from skimage.feature import hog as skimage_hog
from torch import nn
from torch.testing import assert_close

from dgfreq import analysis, fourier
from dgfreq.algorithms import ERM
from dgfreq.analysis.diagnostics.corruption import corrupted
from dgfreq.analysis.diagnostics.critical_band import _band
from dgfreq.analysis.diagnostics.heatmap import default_epsilon, fourier_basis
from dgfreq.analysis.diagnostics.shortcuts import frequencies_in
from dgfreq.analysis.diagnostics.suppression import shuffle_patches, smooth_texture
from dgfreq.augment.pipeline import prepare
from dgfreq.datasets import MiniDigits
from dgfreq.training.probe import gradient_spectrum, input_gradients

variance = analysis.interclass_variance


def small_network():
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


def wide_filters():
    """Its kernels are large enough to tell neighbouring frequencies apart."""
    layers = [nn.Conv2d(3, 32, 11, stride=2), nn.BatchNorm2d(32), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 10))


def three_layers():
    """It learns more than the two above, in a few seconds."""
    layers = []
    for inputs, outputs, size in ((3, 16, 5), (16, 32, 3), (32, 32, 3)):
        layers += [nn.Conv2d(inputs, outputs, size, padding="same"), nn.BatchNorm2d(outputs)]
        layers += [nn.MaxPool2d(2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))


def train(images, labels, steps, build=small_network):
    torch.manual_seed(0)
    model = build()
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for rows in torch.randint(len(images), (steps, 32)):
        optimizer.zero_grad()
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return model


@pytest.fixture(scope="module")
def model(cifar):
    return train(*cifar["train"], 150)


@pytest.fixture
def few(cifar):
    return tuple(part[:60] for part in cifar["test"])


def scipy_variance(features, labels):
    overlaps = []
    for values in features.T:
        groups = [values[labels == label] for label in np.unique(labels)]
        widths = [g.std(ddof=1) * (0.75 * len(g)) ** -0.2 for g in groups]
        grid, step = np.linspace(
            values.min() - 3 * max(widths), values.max() + 3 * max(widths), 512, retstep=True
        )
        curves = [
            stats.gaussian_kde(g, "silverman")(grid)
            if width > step
            else stats.norm.pdf(grid[:, None], g, step or 1).sum(1)
            for g, width in zip(groups, widths, strict=True)
        ]
        for a, b in itertools.combinations([curve / curve.sum() for curve in curves], 2):
            overlaps.append(np.minimum(a, b).sum() / np.maximum(a, b).sum())
    return 1 - np.mean(overlaps)


def test_worked_variances():
    two = np.repeat([0, 1], 3)
    assert variance(np.array([[0.0, 1, 2, 1, 2, 3]]).T, two) == pytest.approx(0.470, abs=0.001)
    assert variance(np.array([[0.0, 1, 2] * 2, [5.0] * 6]).T, two) == pytest.approx(0, abs=1e-5)
    assert variance(np.array([[0.0, 1, 2, 100, 101, 102]]).T, two) == pytest.approx(1, abs=1e-4)
    normal = np.random.default_rng(0).normal(size=(2000, 50))
    halves = np.arange(2000) % 2
    assert 0.05 < variance(normal, halves) < 0.08
    assert variance(normal[:, :5], halves) == pytest.approx(
        scipy_variance(normal[:, :5], halves), abs=5e-4
    )
    with pytest.raises(ValueError, match="two samples"):
        variance(normal[:3], [0, 0, 1])


@pytest.mark.parametrize("seed", range(6))
def test_variance_matches_scipy_on_awkward_features(seed):
    rng = np.random.default_rng(seed)
    labels = np.repeat(range(4), rng.integers(2, 60, 4))
    features = rng.standard_t(2 + seed, (len(labels), 8)) + rng.normal(size=(4, 8))[labels]
    features[:, :4] = np.maximum(features[:, :4] - 1, 0)
    features[labels < 2, 0], features[:, 1] = 0, labels
    expected = scipy_variance(features, labels)
    assert variance(features, labels) == pytest.approx(expected, abs=5e-4)
    assert variance(1e4 - 1e-3 * features, 7 - labels) == pytest.approx(expected, abs=5e-4)


def test_kde_curves_are_scipys():
    features, labels = np.random.default_rng(0).normal(size=(40, 5)), np.arange(40) % 2
    curve = analysis.kde_curves(features, labels).query("label == 1")
    expected = stats.gaussian_kde(features[1::2].ravel(), "silverman")(curve["value"])
    assert curve["density"].tolist() == pytest.approx(expected, abs=1e-3)


def test_hog_matches_scikit_image(few, photos):
    for images in (
        few[0].double(),
        torch.from_numpy(photos[:2, :50, :43]).permute(0, 3, 1, 2).double() / 255,
    ):
        expected = [skimage_hog(x.numpy(), 9, (8, 8), (2, 2)) for x in fourier.luma(images)]
        assert np.abs(analysis.hog(images).numpy() - expected).max() < 1e-5
    assert not analysis.hog(torch.ones(1, 3, 32, 32)).any()
    ramp = analysis.hog(torch.linspace(0, 1, 32).expand(1, 1, 32, 32)).view(36, 9)
    assert_close(ramp, torch.tensor([0.5] + [0.0] * 8).expand(36, 9))


@pytest.mark.slow
def test_band_accuracy_with_every_cell_is_the_clean_accuracy(model, few):
    clean = (copy.deepcopy(model).eval()(few[0]).argmax(1) == few[1]).double().mean().item()
    table = analysis.band_accuracy(model, *few, radii=[23], range_mode="none")
    assert list(table.columns) == ["band", "radius", "accuracy"]
    assert table["accuracy"][0] == clean
    reliance = analysis.phase_reliance(model, *few)
    assert reliance["phase"][0] == clean
    assert reliance[["phase", "amplitude", "neither"]].sum(axis=1).tolist() == pytest.approx(
        [1] * 5
    )
    assert analysis.fourier_heatmap(model, *few, epsilon=0, window=1)[
        "error"
    ].tolist() == pytest.approx([1 - clean] * 9)
    with pytest.raises(ValueError, match="not normalised"):
        analysis.band_accuracy(model, 4 * few[0] - 2, few[1])


def test_a_model_of_brightness_follows_the_amplitude():
    images = torch.rand(20, 1, 8, 8) / 4 + (labels := torch.arange(20) % 2)[:, None, None, None] / 2
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 2))
    model[2].load_state_dict(
        {"weight": torch.tensor([[0.0], [1.0]]), "bias": torch.tensor([0.4, 0])}
    )
    assert analysis.phase_reliance(model, images, labels, [0, 1]).to_numpy().tolist() == [
        [0, 1, 0, 0],
        [1, 0, 1, 0],
    ]


DIAGNOSTICS = {
    "band_accuracy": {},
    "band_variance": {"radii": [8]},
    "gradient_spectra": {},
    "phase_reliance": {},
    "indicators": {},
    "fourier_heatmap": {"window": 1},
    "grad_cam": {},
    "suppressed_accuracy": {},
}


@pytest.mark.parametrize("name", DIAGNOSTICS)
@pytest.mark.slow
def test_batch_size_changes_nothing_and_the_model_is_left_alone(model, few, name):
    ours = ERM((3, 32, 32), 10, 1, {"backbone": "resnet20", "pretrained": False}).network
    for network in (model, ours):
        network.train()
        before = copy.deepcopy((network.state_dict(), [p.grad for p in network.parameters()]))
        results = [
            getattr(analysis, name)(network, *few, batch_size=size, **DIAGNOSTICS[name])
            for size in (7, 64)
        ]
        if isinstance(results[0], pd.DataFrame):
            pd.testing.assert_frame_equal(*results, atol=1e-3)
        else:
            assert_close(*results, atol=1e-3, rtol=0, equal_nan=True)
        assert_close(
            (network.state_dict(), [p.grad for p in network.parameters()]), before, atol=0, rtol=0
        )
        assert all(
            module.training and not module._forward_pre_hooks for module in network.modules()
        )


def test_gradients(model, few):
    images, labels = few[0][:4], few[1][:4]
    model = copy.deepcopy(model).eval()
    change = torch.zeros_like(images, requires_grad=True)
    loss = F.cross_entropy(model(images + fourier.low_pass(change, 6)), labels, reduction="sum")
    assert_close(
        torch.autograd.grad(loss, change)[0],
        fourier.low_pass(input_gradients(model, images, labels), 6),
    )

    linear = nn.Sequential(nn.Flatten(), nn.Linear(3072, 2))
    table = analysis.gradient_spectra(linear, images, labels % 2)
    difference = linear[1].weight.detach().diff(dim=0).view(1, 3, 32, 32)
    assert table["mean"].tolist() == pytest.approx(
        fourier.spectral_density(difference, "gradient")[0].tolist(), abs=1e-4
    )
    linear[1].bias.data[0] = 1e4
    assert analysis.gradient_spectra(linear, images, [0, 0, 0, 1])[["images", "flat"]].iloc[
        0
    ].tolist() == [1, 3]


def test_gradients_are_float32_in_a_bfloat16_model(few):
    network = ERM((3, 32, 32), 10, 1, {"backbone": "convnet", "pretrained": False}).network
    expected = analysis.gradient_spectra(network, *few)
    network.featurizer.bf16 = True
    pd.testing.assert_frame_equal(analysis.gradient_spectra(network, *few), expected)
    assert network.featurizer.bf16


def test_change_rate():
    assert analysis.change_rate([0.75, 0.3], [0.5, 0.4], scaled=False) == pytest.approx(
        [0.5, -0.25]
    )
    assert analysis.change_rate([0.75, 0.3], [0.5, 0.4]) == pytest.approx([1, -0.5])
    assert not analysis.change_rate([0.5, 0], [0.5, 0]).any()


def test_amplitude_statistics_and_density(few):
    # The spectrum of (3.5, -0.5) is (3, 4), and a quarter of it has a quarter of the statistics.
    assert analysis.amplitude_statistics(torch.tensor([[[[3.5, -0.5]]]]) / 4).iloc[
        0
    ].tolist() == pytest.approx([0.91, 0.12])
    images = torch.stack(
        [fourier_basis(32, 32, 3, 4) + 0.5, torch.full((32, 32), 0.3), torch.zeros(32, 32)]
    )
    assert_close(
        analysis.amplitude_statistics(images[:, None], "radial").to_numpy(),
        np.array([[5.0, 0], [0, 0], [0, 0]]),
        atol=1e-4,
        rtol=0,
    )
    table = analysis.dataset_density(*few, batch_size=7).query("group == 3")
    assert table["mean"].tolist() == pytest.approx(
        fourier.spectral_density(few[0][few[1] == 3], "image").mean(0).tolist(), abs=1e-5
    )


def test_grad_cam_is_the_class_activation_map(model, few):
    images, labels = few
    maps = copy.deepcopy(model).eval()[:7](images)
    expected = (model[-1].weight[labels][:, :, None, None] * maps).sum(1, keepdim=True).relu()
    expected = F.interpolate(expected, 32, mode="bilinear")[:, 0]
    expected = (expected / expected.amax((1, 2), keepdim=True)).nan_to_num()
    assert_close(analysis.grad_cam(model, images, labels), expected, atol=1e-4, rtol=0)


def test_the_heat_maps_noise():
    assert [default_epsilon(32), default_epsilon(224)] == pytest.approx([4, 15.7])
    assert [4 * fourier_basis(32, 32, 0, v).max() for v in (0, 1)] == pytest.approx(
        [0.125, 0.17678], abs=1e-5
    )
    seen, model = [], nn.Sequential(nn.Flatten(), nn.Linear(3072, 2))
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0] - 0.5))
    table = analysis.fourier_heatmap(model, torch.full((8, 3, 32, 32), 0.5), [0, 1] * 4)
    assert (len(seen), len(table)) == (514, 1024)
    assert_close(
        torch.stack(seen).norm(dim=(3, 4)), torch.full((514, 8, 3), 4.0), atol=1e-3, rtol=0
    )
    inner = table.pivot(index="u", columns="v", values="error").to_numpy()[1:, 1:]
    assert np.array_equal(inner, inner[::-1, ::-1])


def test_tsne_keeps_clusters_apart():
    features = np.random.default_rng(0).normal(size=(40, 80)) + 5 * (np.arange(40) % 2)[:, None]
    points = analysis.tsne(features)
    nearest = (np.linalg.norm(points[:, None] - points, axis=2) + 1e9 * np.eye(40)).argmin(1)
    assert np.array_equal(nearest % 2, np.arange(40) % 2)


def test_rank_correlation():
    x, y = np.random.default_rng(0).normal(size=(2, 30))
    rho, low, high = analysis.rank_correlation(x, y + x)
    assert low < rho == pytest.approx(stats.spearmanr(x, y + x).statistic)
    assert 0.2 < high - low < 0.7
    assert analysis.rank_correlation(range(5), range(5))[1] < 0.5
    assert np.isnan(analysis.rank_correlation(range(4), range(4))[1])


@pytest.mark.slow
def test_shortcuts_finds_a_pattern_in_one_class_and_none_in_a_control(cifar):
    waves = [(3, 9), (11, -4)]
    pattern = sum(2 * fourier_basis(32, 32, *wave).float() for wave in waves)
    planted = {
        name: ((x + pattern * (y == 4)[:, None, None, None]).clamp(0, 1), y)
        for name, (x, y) in cifar.items()
    }
    network = train(*planted["train"], 300, three_layers)
    table = analysis.frequency_shortcuts(network, *planted["test"])
    (found,) = table[table["shortcut"]].itertuples()
    assert (found.label, set(frequencies_in(found.frequencies))) == (4, set(waves))
    assert found.true_positive_rate > 0.9 > 0.1 > found.false_positive_rate
    control = analysis.frequency_shortcuts(
        train(*cifar["train"], 300, three_layers), *cifar["test"]
    )
    assert len(control) == 10 and not control["shortcut"].any()


@pytest.mark.slow
def test_the_strokes_of_digits_are_no_shortcut():
    data, rows = MiniDigits().load(), np.random.default_rng(0).permutation(900)
    images = prepare(*data.images.fetch(rows), 32, torch.device("cpu"))
    labels = torch.from_numpy(data.labels[rows])
    network = train(images[:500], labels[:500], 100, three_layers)
    table = analysis.frequency_shortcuts(network, images[500:], labels[500:])
    assert table["clean_recall"].mean() > 0.7 and not table["shortcut"].any()


def test_round_off_in_a_flat_region_does_not_change_the_gradient_spectrum(model, few):
    images, labels = few
    on_paper = F.pad(images[:, :, 12:20, 12:20], (12, 12, 12, 12), value=1.0)
    exact, rounded = (
        analysis.gradient_spectra(model, x, labels)["mean"]
        for x in (on_paper, on_paper - 2e-7 * torch.rand_like(on_paper))
    )
    assert (exact - rounded).abs().max() < 0.02


@pytest.mark.parametrize(
    ("sensitivities", "peak"),
    [
        ([2.8, 2.2, 1.7, 1.3, 1.0], "lowest"),
        ([0, 0, 0, 0.3, 2.0], "highest"),
        ([2.0, 2.1, 2.0, 2.1, 2.0], "none"),
        ([2.0, 2.1, 1.0, 0.5, 0.1], "none"),
    ],
)
def test_a_peak_that_may_lie_beyond_the_octaves_has_no_centre(sensitivities, peak):
    band = _band(2.0 ** np.arange(1, 6), np.array(sensitivities), 0.25)
    assert band["peak"] == peak and np.isnan([band["centre"], band["width"]]).all()


def test_the_band_is_the_gaussian_and_no_bound_is_taken_for_its_width():
    octaves = np.arange(7.0)
    band = _band(1.75 * 2**octaves, 3 * np.exp(-((octaves - 3.4) ** 2) / 2), 0.25)
    assert [band["centre"], band["width"]] == pytest.approx([1.75 * 2**3.4, 2.3548], abs=1e-3)
    narrow = _band(1.75 * 2**octaves, 3.0 * (octaves == 3), 0.25)
    assert narrow["centre"] == pytest.approx(14, abs=0.1) and np.isnan(narrow["width"])


def test_a_model_that_guesses_has_no_band(few):
    assert analysis.critical_band(small_network(), *few)["centre"].isna().all()


@pytest.mark.slow
def test_a_sparing_heat_map_agrees_with_the_whole_one(model, few):
    whole = analysis.fourier_heatmap(model, *few, stride=2, epsilon=8)
    sparing = analysis.fourier_heatmap(model, *few, stride=2, epsilon=8, sparing=True)
    gaps = (whole["error"] - sparing["error"]).abs()
    assert 0.25 < sparing["measured"].mean() < 0.8 and not gaps[sparing["measured"]].any()
    assert gaps.max() < 2 * 0.5 / len(few[0]) ** 0.5


@pytest.mark.parametrize(("backbone", "layer"), [("convnet", 1), ("test_vit", -2)])
def test_grad_cam_takes_a_layer_that_has_positions_and_gradients(few, backbone, layer):
    network = ERM((3, 32, 32), 10, 1, {"backbone": backbone, "pretrained": False}).network
    name = f"featurizer.backbone.body.{network.featurizer.backbone.stage_names[layer]}"
    maps = analysis.grad_cam(network, few[0][:8])
    assert maps.any()
    assert_close(maps, analysis.grad_cam(network, few[0][:8], layer=name))


@pytest.mark.slow
def test_the_diagnostics_find_a_planted_band(cifar):
    """Each class gets a wave of its own direction, all at about 11 cycles per image."""
    angles = np.pi * np.arange(10) / 10
    waves = torch.stack(
        [fourier_basis(32, 32, round(11 * np.cos(a)), round(11 * np.sin(a))) for a in angles]
    ).float()
    planted = {k: ((x + 4 * waves[y, None]).clamp(0, 1), y) for k, (x, y) in cifar.items()}
    findings = {}
    for name, network, (x, y) in (
        ("planted", train(*planted["train"], 200, wide_filters), planted["test"]),
        ("control", train(*cifar["train"], 200, wide_filters), cifar["test"]),
    ):
        bands = analysis.band_accuracy(network, x[:300], y[:300], (9, 13), "none").set_index(
            ["band", "radius"]
        )["accuracy"]
        spectrum = analysis.gradient_spectra(network, x[:300], y[:300]).set_index("ring")["mean"]
        heat = analysis.fourier_heatmap(network, x[:40], y[:40], epsilon=8)
        rings = heat.groupby(np.hypot(heat["u"], heat["v"]).round())["error"].mean()
        findings[name] = (
            bands["low", 13] - bands["low", 9] > 0.5,
            9 <= spectrum.idxmax() <= 13,
            9 <= rings.idxmax() <= 13,
        )
    assert findings == {"planted": (True, True, True), "control": (False, False, False)}


def as_tensor(photos):
    return torch.from_numpy(photos[:, :224, :224]).permute(0, 3, 1, 2) / 255


def test_the_texture_filter_is_opencvs_with_the_authors_settings(photos):
    cv2 = pytest.importorskip("cv2")
    photos = np.ascontiguousarray(photos[:2, :224, :224])
    expected = as_tensor(np.stack([cv2.bilateralFilter(photo, 12, 170, 75) for photo in photos]))
    assert (expected - as_tensor(photos)).abs().max() > 0.1
    assert_close(smooth_texture(as_tensor(photos)), expected, atol=1 / 255, rtol=0)


@pytest.mark.parametrize(("side", "grid"), [(224, 3), (32, 6), (16, 6)])
def test_shuffling_moves_whole_patches_and_loses_none(side, grid):
    images, size = torch.rand(2, 3, side, side), side // grid
    shuffled = shuffle_patches(grid, np.arange(2), images)

    def patches(image):
        corners = itertools.product(range(0, grid * size, size), repeat=2)
        return [image[:, y : y + size, x : x + size].numpy().tobytes() for y, x in corners]

    for before, after in zip(map(patches, images), map(patches, shuffled), strict=True):
        assert before != after and sorted(before) == sorted(after)


def test_corruptions_are_the_librarys_and_the_same_for_every_model(photos):
    library = pytest.importorskip("imagecorruptions")
    images, index = as_tensor(photos[:2]), np.arange(2)
    expected = [library.corrupt(photo[:224, :224], 3, "defocus_blur") for photo in photos[:2]]
    assert_close(corrupted("defocus_blur", 3, index, images), as_tensor(np.stack(expected)))
    small_and_grey = images[:, :1, ::8, ::8]
    for name in ("gaussian_noise", "impulse_noise", "snow"):
        together = corrupted(name, 2, index, small_and_grey)
        assert together.shape == small_and_grey.shape and not together.equal(small_and_grey)
        assert together[1:].equal(corrupted(name, 2, index[1:], small_and_grey[1:]))


class Adapting(nn.Module):
    """It centres by the batch, as test-time batch norm does, and drifts with every batch."""

    EVAL_BATCH = 20

    def __init__(self, network):
        super().__init__()
        self.network = network
        self.register_buffer("drift", torch.zeros(10))

    def forward(self, images):
        logits = self.network(images)
        self.drift += 0.5 * logits.detach().mean(0)
        return logits - logits.mean(0) - self.drift


def test_a_model_that_adapts_gets_its_shuffled_batches_and_starts_each_view_afresh(model, few):
    order = few[1].argsort()
    images, labels = few[0][order], few[1][order]
    by_hand, shuffled = (
        Adapting(copy.deepcopy(model)).eval(),
        np.random.default_rng(0).permutation(60),
    )
    logits = torch.cat([by_hand(images[part]) for part in shuffled.reshape(3, 20)])
    expected = (logits.argmax(1) == labels[shuffled]).double().mean().item()
    adapting = Adapting(model)
    analysis.gradient_spectra(adapting, images, labels)
    table = analysis.band_accuracy(adapting, images, labels, [23, 23], "none")
    assert table.query("band == 'low'")["accuracy"].tolist() == [expected] * 2
    assert not adapting.drift.any()
    features = [analysis.penultimate_features(network, images) for network in (adapting, model)]
    assert_close(*features, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("side", "most"), [(32, 64), (224, 16)])
def test_backward_passes_get_batches_that_fit_a_small_card(monkeypatch, side, most):
    """ViT-L keeps about 300 MB for an image of 224 px, and DenseNet-BC 100 MB for one of 32."""
    monkeypatch.setattr("dgfreq.analysis.passes.batch_size_for", lambda *_: 256)
    layers = nn.Conv2d(1, 2, 4, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 2)
    network, sizes = nn.Sequential(*layers), set()
    network.register_forward_pre_hook(lambda _, x: sizes.add(len(x[0]) * x[0].requires_grad))
    images, labels = torch.rand(most + 30, 1, side, side), (torch.arange(most + 30) < 3).long()
    gradient_spectrum(network, [(images, labels)])  # As --gradient_probe calls it.
    analysis.grad_cam(network, images)
    analysis.frequency_shortcuts(network, images, labels)
    assert max(sizes) == most

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from dgfreq import algorithms as A
from dgfreq.fourier import high_pass, low_pass, to_range

STATISTICS = {A.MixStyle: "mixstyle_prob", A.DSU: "dsu_prob", A.PAdaIN: "padain_prob"}


def make(cls, **hparams):
    torch.manual_seed(0)
    return cls((3, 32, 32), 10, 1, {"backbone": "resnet20", "pretrained": False} | hparams)


@pytest.fixture
def batch(cifar):
    return tuple(part[:8] for part in cifar["test"])


def seen_by_network(algorithm, batch):
    seen = []
    algorithm.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    return algorithm.losses(*batch)["loss"], seen[0]


@pytest.mark.parametrize("cls", STATISTICS)
@pytest.mark.slow
def test_statistics_layers_act_only_in_training(cls, batch):
    images, plain = batch[0], make(A.ERM)
    assert_close(make(cls, **{STATISTICS[cls]: 0.0}).predict(images), plain.predict(images))
    always = make(cls, **{STATISTICS[cls]: 1.0})
    assert not torch.allclose(always.predict(images), plain.predict(images), atol=1e-3)
    assert_close(always.predict(images[:1]), plain.predict(images[:1]))
    always.load_state_dict(plain.state_dict())
    assert_close(always.eval().predict(images), plain.eval().predict(images))


def test_where_the_statistics_layers_sit():
    places = {}
    for cls in STATISTICS:
        body = make(cls, backbone="resnet18").network.featurizer.backbone.body
        places[cls] = [name for name, module in body.named_modules() if module._forward_hooks]
    assert places[A.MixStyle] == ["layer1", "layer2", "layer3"]
    assert places[A.DSU] == ["conv1", "maxpool", "layer1", "layer2", "layer3", "layer4"]
    assert len(places[A.PAdaIN]) == 17
    assert not any("downsample" in name for name in places[A.PAdaIN])


@pytest.mark.parametrize("cls", STATISTICS)
def test_statistics_layers_follow_their_formulas(cls):
    algorithm, maps = make(cls), torch.randn(5, 3, 4, 4, requires_grad=True)
    mean = maps.mean((2, 3), keepdim=True)
    std = (maps.var((2, 3), keepdim=True) + algorithm.EPSILON).sqrt()
    algorithm.reseed(3)
    if cls is A.DSU:
        new_std, new_mean = (
            s + torch.randn(s.shape, generator=algorithm.rng) * (s.var(0) + 1e-6).sqrt()
            for s in (std, mean)
        )
    elif cls is A.MixStyle:
        mean, std, order = mean.detach(), std.detach(), algorithm.permutation(5)
        share = torch.from_numpy(algorithm.host_rng.beta(0.1, 0.1, (5, 1, 1, 1))).float()
        new_std, new_mean = (share * s + (1 - share) * s[order] for s in (std, mean))
    else:
        order = algorithm.permutation(5)
        new_std, new_mean, std = std[order].detach(), mean[order].detach(), std + 1e-5
    expected = new_std * (maps - mean) / std + new_mean
    algorithm.reseed(3)
    actual = algorithm.apply_layer(maps)
    assert_close(actual, expected)
    assert_close(actual.mean((2, 3), keepdim=True), new_mean)
    weight = torch.randn_like(maps)
    assert_close(*(torch.autograd.grad(out, maps, weight) for out in (actual, expected)))


@pytest.mark.parametrize(
    ("cls", "factor"), [(A.InputMixup, 1), (A.APR, 2), (A.CutMix, 1), (A.MixStyle, 1)]
)
def test_the_identity_permutation_changes_nothing(cls, factor, batch, monkeypatch):
    algorithm = make(cls, apr_prob=1.0, cutmix_prob=1.0, mixstyle_prob=1.0)
    monkeypatch.setattr(algorithm, "permutation", torch.arange)
    expected = factor * make(A.ERM).losses(*batch)["loss"]
    assert_close(algorithm.losses(*batch)["loss"], expected, atol=1e-4, rtol=0)


def test_mixup_weights_the_labels_as_it_weights_the_images():
    algorithm, labels = make(A.InputMixup), torch.arange(10)
    images = torch.zeros(10, 3, 32, 32)
    images[labels, 0, 0, labels] = 1  # So that a mixed image spells out its soft label.
    loss, seen = seen_by_network(algorithm, (images, labels))
    assert_close(loss, F.cross_entropy(algorithm.predict(seen), seen[:, 0, 0, :10]))


def test_cutmix_share_is_the_share_of_pixels_kept():
    algorithm = make(A.CutMix)
    images = torch.stack([torch.ones(3, 32, 32), torch.zeros(3, 32, 32)])
    results = [algorithm.paste(images, torch.tensor([1, 0])) for _ in range(20)]
    assert all(mixed[0].mean() == share for mixed, share in results)
    assert len({float(share) for _, share in results}) > 15


def test_cutout_is_zero_after_normalisation():
    algorithm = make(A.Cutout, normalization="cifar")
    blank = (
        algorithm.network.featurizer.normalize(algorithm.augment(torch.ones(200, 3, 32, 32))) == 0
    )
    areas = blank.all(1).sum((1, 2))
    assert areas.max() == 16 * 16
    assert 8 * 8 <= areas.min() < 12 * 12


@pytest.mark.parametrize(("variant", "count"), [("s", 8), ("sp", 16)])
def test_apr_s_changes_the_images_within_range(variant, count, batch):
    _, seen = seen_by_network(make(A.APR, apr_variant=variant), batch)
    assert len(seen) == count
    assert 0 <= seen[:8].min() <= seen[:8].max() <= 1
    assert not torch.allclose(seen[:8], batch[0], atol=0.05)


def test_hars_takes_the_low_band_from_another_class(batch):
    images, labels = batch
    out = make(A.HARS).augment(images, labels)
    assert_close(to_range(high_pass(out, 12)), to_range(high_pass(images, 12)), atol=1e-3, rtol=0)
    gaps = torch.cdist(*(to_range(low_pass(x, 12)).flatten(1) for x in (out, images)))
    assert gaps.amin(1).max() < 0.1
    assert (labels[gaps.argmin(1)] != labels).all()
    assert torch.equal(make(A.HARS).augment(images, torch.zeros_like(labels)), images)
    assert torch.equal(make(A.HARS, hars_prob=0.0).augment(images, labels), images)


@pytest.mark.parametrize("variant", ["wcr", "scr"])
def test_cdes_fits_then_freezes_and_never_touches_test_images(variant, batch):
    algorithm = make(A.CDES, cdes_variant=variant, cdes_fit_steps=2, cdes_prob=1.0)
    states = []
    for step in range(4):
        assert torch.equal(seen_by_network(algorithm, batch)[1], batch[0]) == (step < 2)
        algorithm.update([batch])
        states.append(torch.cat([p.flatten() for p in algorithm.filters.parameters()]))
    assert not torch.equal(states[0], states[1])
    assert torch.equal(states[1], states[3])
    assert algorithm.predictor() is algorithm.network

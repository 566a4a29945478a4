"""The adapters, against their authors' code and against NumPy."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dgfreq.adaptation import T3A, AdaBN, Amplitude, FeatureAmplitude, Tent
from dgfreq.errors import UserError
from dgfreq.hparams import resolve
from dgfreq.networks import Network
from dgfreq.protocols.common import COMMON

# The last image's logits after `stream()`, from DequanWang/tent @ e9e926a and matsuolab/T3A @
# ff8cde5. For T3A's "all", which drops supports, its K was larger than the number of images.
AUTHORS = [
    (AdaBN, {}, [-1.098436, 0.682793, -2.191444]),
    (Tent, {"lr": 0.01}, [-1.122604, 0.75916, -2.166907]),
    (T3A, {"supports": 1}, [0.500519, 1.007191, -1.125207]),
    (T3A, {"supports": 5}, [-0.214243, 1.123484, 0.416375]),
    (T3A, {"supports": None}, [0.066277, 2.125087, 0.540377]),
]


def small_model(norm=nn.BatchNorm2d):
    layers = nn.Conv2d(3, 4, 3, bias=False), norm(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3)
    model, rng = nn.Sequential(*layers), np.random.RandomState(0)
    for weight in model.parameters():
        weight.data = torch.tensor(rng.normal(0, 0.5, weight.shape)).float()
    model.input_shape, model.num_classes = (3, 4, 4), 3
    return model


def stream():
    return torch.tensor(np.random.RandomState(1).uniform(-1, 1, (45, 3, 4, 4))).float().split(8)


def network(backbone, size):
    hparams = resolve(COMMON, {"backbone": backbone, "pretrained": False})
    return Network((3, size, size), 3, hparams).eval()


@pytest.mark.parametrize(("adapter", "settings", "expected"), AUTHORS)
@torch.no_grad()
def test_they_give_their_authors_logits(adapter, settings, expected):
    model = adapter(small_model(), settings)
    logits = [model(batch) for batch in stream()]
    assert_close(logits[-1][-1], torch.tensor(expected), rtol=0, atol=2e-5)


@pytest.mark.parametrize("norm", [lambda n: nn.GroupNorm(2, n), lambda n: nn.LayerNorm((n, 2, 2))])
def test_tent_trains_other_norms_and_nothing_else(norm):
    before = copy.deepcopy(model := small_model(norm))
    assert_close(Tent(model, {"lr": 0.01})(stream()[0]), before(stream()[0]))
    changed = {k for k, v in model.state_dict().items() if not v.equal(before.state_dict()[k])}
    assert changed == {"1.weight", "1.bias"}


def test_one_value_per_channel_takes_the_stored_statistics():
    model, image = network("resnet18", 16), torch.rand(1, 3, 16, 16)
    assert AdaBN(model, {})(image).isfinite().all()


def test_a_model_that_an_adapter_cannot_change_is_refused():
    for adapter in (AdaBN, Tent):
        with pytest.raises(UserError, match="has none"):
            adapter(small_model(nn.Identity), {"lr": 0.01})
    with pytest.raises(UserError, match="one linear layer"):
        T3A(small_model().append(nn.Softmax(1)), {})


def calibrated(maps, sources, share, window=1):
    spectrum, mean = np.fft.fft2(maps), np.abs(np.fft.fft2(sources)).mean(0)
    amplitude = np.abs(spectrum) + share * window * (mean - np.abs(spectrum))
    return torch.tensor(np.fft.ifft2(amplitude * np.exp(1j * np.angle(spectrum))).real).float()


def fitted(adapter, model, settings, sources):
    statistics = adapter(model, settings).source_statistics(iter(sources.split(4)))
    return adapter(model, settings, statistics=statistics)


@pytest.mark.parametrize(("beta", "share", "size"), [(0.5, 0.25, 8), (0.5, 0.5, 9), (0.2, 1.0, 9)])
def test_pixels_move_towards_the_sources_mean_amplitude(beta, share, size):
    sources, images, model = *torch.rand(2, 6, 3, size, size), nn.Identity()
    model.input_shape, model.num_classes = (3, size, size), 3
    is_low = np.abs(np.fft.fftfreq(size)) <= beta
    expected = calibrated(images.numpy(), sources.numpy(), share, np.outer(is_low, is_low))
    assert_close(
        fitted(Amplitude, model, {"beta": beta, "share": share}, sources)(images), expected
    )


@pytest.mark.parametrize("backbone", ["resnet18", "test_vit"])
@torch.no_grad()
def test_features_move_after_the_second_stage(backbone):
    model, (sources, images) = network(backbone, 48), torch.rand(2, 6, 3, 48, 48)
    body, seen = model.featurizer.backbone.body, []
    after = body.layer3 if backbone == "resnet18" else body.blocks[len(body.blocks) // 2]
    adapter = fitted(FeatureAmplitude, model, {"share": 0.5}, sources)
    after.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone()))
    model(sources), model(images), adapter(images)
    if backbone == "test_vit":
        assert_close(seen[2][:, 0], seen[1][:, 0])  # The class token.
        seen = [tokens[:, 1:].transpose(1, 2).unflatten(2, (3, 3)) for tokens in seen]
    # Where a channel's amplitude is 0, its phase is a convention.
    known = (torch.fft.fft2(seen[1]).abs() > 1e-4).all(dim=(2, 3))
    expected = calibrated(seen[1].numpy(), seen[0].numpy(), 0.5)
    assert known.float().mean() > 0.5
    assert_close(seen[2][known], expected[known], rtol=0, atol=1e-3)


@pytest.mark.parametrize("adapter", [AdaBN, Tent, T3A, Amplitude, FeatureAmplitude])
def test_diagnostics_get_the_gradient_of_an_image(adapter):
    sources, images = torch.rand(2, 4, 3, 16, 16)
    with torch.no_grad():
        model = fitted(adapter, network("resnet20", 16), adapter.SETTINGS[0], sources)
    (gradient,) = torch.autograd.grad(model(images.requires_grad_())[:, 0].max(), images)
    assert 0 < gradient.abs().sum() < np.inf

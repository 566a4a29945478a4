"""Optimisers by name, `accumulate`, and augmentations that are code."""

import functools

import numpy as np
import pytest
import timm.optim
import torch
from helpers import PLUGIN, assert_same_run, cli, stop_at, weights, write_plugin
from torch.testing import assert_close
from torchvision.transforms import v2

from dgfreq.algorithms import ERM
from dgfreq.spec import RunSpec, Site
from dgfreq.training.experiment import Experiment
from dgfreq.training.settings import Settings

TINY = ("train", "--plugin", PLUGIN, "--dataset", "Tiny", "--precision", "fp32")
MUON = functools.partial(timm.optim.Muon, momentum=0.9)  # As timm's factory makes it.


def experiment(**hparams):
    hparams = {"image_size": 16, "batch_size": 4} | hparams
    settings = Settings.of(RunSpec("MiniDigits", "ERM", (0,), "domainbed", hparams), Site())
    return Experiment(settings, settings.dataset.load(), torch.device("cpu"), "fp32")


@pytest.mark.parametrize(
    ("name", "kind"),
    [("rmsprop", torch.optim.RMSprop), ("lamb", timm.optim.Lamb), ("muon", MUON)],
)
def test_an_optimiser_by_name_steps_as_in_a_plain_loop(name, kind):
    ours, plain = experiment(optimizer=name, weight_decay=0.1), experiment().algorithm
    optimizer = kind(plain.parameters(), lr=0.001, weight_decay=0.1)
    for step in range(2):
        optimizer.zero_grad()
        plain.domain_losses(ours.minibatches(step))["loss"].backward()
        optimizer.step()
        ours.step(step)
    assert_close(ours.algorithm.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("hparams", "message"),
    [
        ({"optimizer": "Lion"}, "Did you mean 'lion'"),
        ({"optimizer": "lbfgs"}, "closure"),
        ({"optimizer": "rprop", "weight_decay": 0.1}, "weight_decay"),
        ({"augmentation": "RandAugment"}, "Did you mean 'randaugment'"),
        ({"augmentation": "pad_flop"}, "Did you mean 'pad_flip'"),
    ],
)
def test_a_name_that_cannot_be_used_is_refused(call, tmp_path, hparams, message):
    assert message in call(*TINY, "--hparams", hparams, "--output_dir", tmp_path, status=1)
    assert not (tmp_path / "run.json").exists()


def test_accumulating_gives_the_whole_batchs_gradient_for_any_sizes():
    rng, hparams = np.random.default_rng(0), {"backbone": "convnet", "pretrained": False}
    method, seen = ERM((3, 16, 16), 5, 4, hparams).double(), []
    method.network.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    for _ in range(8):
        sizes, parts = [1, *rng.integers(0, 5, 3)], int(rng.integers(2, 7))
        batches = [(torch.rand(n, 3, 16, 16).double(), torch.randint(5, (n,))) for n in sizes]
        results = []
        for method.hparams["accumulate"] in (1, parts):
            method.zero_grad()
            seen.clear()
            results.append([method.backward(batches), [p.grad for p in method.parameters()]])
        assert_close(*results)
        assert sum(seen) == sum(sizes) and max(seen) == -(-sum(sizes) // parts)


@pytest.mark.parametrize("algorithm", ["ERM", "SAM"])
def test_accumulate_trains_the_same_model(call, tmp_path, algorithm):
    for parts in (1, 3):
        hparams = {"optimizer": "sgd", "lr": 0.1, "accumulate": parts}
        flags = "--algorithm", algorithm, "--steps", 2, "--hparams", hparams
        call(*TINY, *flags, "--output_dir", tmp_path / str(parts))
    whole, in_parts = weights(tmp_path / "1"), weights(tmp_path / "3")
    assert_close(whole, in_parts, atol=1e-4, rtol=0)
    assert not all(map(torch.equal, whole.values(), in_parts.values()))  # It adds in another order.


def test_accumulate_is_refused_where_it_would_be_ignored(call, tmp_path):
    flags = "--algorithm", "CIRL", "--hparams", {"accumulate": 2}, "--output_dir", tmp_path
    assert "accumulate would be ignored" in call(*TINY, *flags, status=1)


@pytest.mark.parametrize(
    ("name", "kind"), [("randaugment", v2.RandAugment), ("trivialaugment", v2.TrivialAugmentWide)]
)
def test_torchvisions_policies_follow_the_usual_augmentation(name, kind):
    usual, policy = experiment().minibatches(3), kind(interpolation=v2.InterpolationMode.BILINEAR)
    expected = [torch.stack([policy((255 * x).round().byte()) for x in part]) for part, _ in usual]
    found = [images for images, _ in experiment(augmentation=name).minibatches(3)]
    assert_close(found, [part / 255 for part in expected])
    off = experiment(augmentation=name, data_augmentation=False).minibatches(3)
    assert_close(off, experiment(augmentation="none").minibatches(3))


@pytest.mark.slow
def test_a_plugins_augmentation_resumes_and_its_edits_count(call, tmp_path, monkeypatch):
    header = """
    from dgfreq.augment.policies import Transform
    from dgfreq.registry import TRANSFORMS

    @TRANSFORMS.register
    class Speckle(Transform):
        AFTER = "none"

        def __call__(self, image):
            return image * (torch.rand_like(image) > 0.5)
    """
    plugin = write_plugin(tmp_path / "speckle.py", "BesideSpeckle", "pass", header)
    flags = *TINY, *plugin, "--hparams", {"augmentation": "Speckle"}, "--output_dir"
    call(*flags, tmp_path / "whole")
    stop_at(monkeypatch, 2)
    for status in (130, 0):
        call(*flags, tmp_path / "cut", status=status)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    found, plain = (experiment(augmentation=k).minibatches(0)[0][0] for k in ("Speckle", "none"))
    assert_close(found, plain * (found > 0))
    assert 0.4 < found.sum() / plain.sum() < 0.6

    plugin[1].write_text(plugin[1].read_text().replace("0.5", "0.6"))
    assert "Speckle changed" in cli(*flags, tmp_path / "whole", status=1).stderr

"""Parity with DomainBed b93c22a, through values that it gave, so that no checkout is needed.

With a checkout, the stored values are compared with what it gives now. To store new ones, delete
their entries in domainbed_values.json and run these tests with the checkout.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from dgfreq.algorithms.optimization import Optimization
from dgfreq.bridge import checkout
from dgfreq.hparams import seed_hash
from dgfreq.registry import ALGORITHMS, load_plugins
from dgfreq.spec import RunSpec, Site
from dgfreq.sweeps.config import Sweep
from dgfreq.sweeps.plan import plan
from dgfreq.training.settings import Settings
from dgfreq.training.splits import seeded_split

STORED = Path(__file__).with_name("domainbed_values.json")
DRAWN = ("lr", "batch_size", "weight_decay", "resnet_dropout", "mmd_gamma")


@pytest.fixture
def assert_theirs(request):
    """Compare our numbers with those of `theirs()`, as stored and, with a checkout, as they are."""

    def compare(ours, theirs, **tolerance):
        stored, name = json.loads(STORED.read_text()), request.node.name
        if os.environ.get("DOMAINBED_PATH"):
            live = np.array(theirs()).tolist()
            if name not in stored:
                stored[name] = live
                lines = (f"{json.dumps(key)}: {json.dumps(v)}" for key, v in sorted(stored.items()))
                STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
            np.testing.assert_allclose(ours, live, **tolerance)
        np.testing.assert_allclose(ours, stored[name], **tolerance)

    return compare


@pytest.mark.parametrize(("count", "trial", "env"), [(203, 0, 0), (37, 2, 3)])
def test_splits(assert_theirs, count, trial, env):
    def theirs():
        misc = checkout.module("lib.misc")
        parts = misc.split_dataset(range(count), int(count * 0.2), misc.seed_hash(trial, env))
        return [len(parts[0]), *parts[0].keys, *parts[1].keys]

    first, second = seeded_split(count, 0.2, trial, env)
    assert_theirs([len(first), *first, *second], theirs, rtol=0)


def test_seeds(assert_theirs):
    def theirs():
        make = checkout.module("scripts.sweep").make_args_list
        runs = make(2, ["PACS"], ["ERM", "CORAL"], 0, 2, None, "", "", 0.2, False, None)
        return sorted(run["seed"] for run in runs)

    ours = plan(Sweep(["PACS"], ["ERM", "CORAL"], n_hparams=2, n_trials=2), Site())
    assert_theirs(sorted(spec.seed for spec in ours), theirs, rtol=0)


@pytest.mark.parametrize("dataset", ["PACS", "DomainNet"])
def test_draws(assert_theirs, dataset):
    seeds = [(draw, trial) for draw in range(3) for trial in range(2)]

    def theirs():
        registry = checkout.module("hparams_registry")
        draws = (
            registry.random_hparams("CORAL", dataset, seed_hash(draw, trial))
            if draw
            else registry.default_hparams("CORAL", dataset)
            for draw, trial in seeds
        )
        return [[values[name] for name in DRAWN] for values in draws]

    specs = (
        RunSpec(dataset, "CORAL", (0,), "domainbed", hparams_seed=draw, trial_seed=trial)
        for draw, trial in seeds
    )
    ours = [[Settings.of(spec, Site()).hparams[name] for name in DRAWN] for spec in specs]
    assert_theirs(ours, theirs, rtol=1e-12)


def with_fixed_weights(*modules):
    """The same start for two networks that have their layers of each kind in the same order."""
    rng = np.random.default_rng(0)
    for kind in (nn.Conv2d, nn.Linear):
        for layer in (m for module in modules for m in module.modules() if isinstance(m, kind)):
            scale = layer.weight[0].numel() ** -0.5
            for weight in layer.parameters():
                weight.data.copy_(torch.from_numpy(rng.uniform(-scale, scale, weight.shape)))


@pytest.mark.parametrize(
    ("name", "size"),
    [(name, size) for name in ("ERM", "CORAL") for size in (28, 32)]
    + [("DANN", 28), ("MLDG", 28), ("Fish", 28)],
)
@pytest.mark.slow
def test_updates(assert_theirs, cifar, name, size):
    """What four updates log, and the logits after them. Float64 keeps Adam's rounding out."""
    images, labels = cifar["train"][0][:28, :, :size, :size].double(), cifar["train"][1][:28]
    pairs = list(zip(images.split(2), labels.split(2), strict=True))
    rates = dict.fromkeys(("lr", "lr_d", "lr_g"), 1e-3)
    decays = dict.fromkeys(("weight_decay", "weight_decay_d", "weight_decay_g"), 0.01)

    def numbers(method, update):
        logged = []
        for step in range(4):
            torch.manual_seed(step)
            values = update(step, pairs[3 * step : 3 * step + 3])
            values["loss"] = values.pop("class_loss", values.get("loss", 0))
            logged += [values[key] for key in sorted(values)]
        return logged + method.eval().predict(images[-2:]).flatten().tolist()

    def theirs():
        hparams = checkout.module("hparams_registry").default_hparams(name, "PACS") | rates | decays
        hparams["n_meta_test"] = 1
        torch.set_default_dtype(torch.float64)  # Also for the networks that an update builds.
        try:
            method = getattr(checkout.module("algorithms"), name)((3, size, size), 10, 3, hparams)
            if name == "DANN":
                with_fixed_weights(method.featurizer, method.classifier, method.discriminator)
            else:
                with_fixed_weights(method.network)
            return numbers(method, lambda _, minibatches: method.update(minibatches))
        finally:
            torch.set_default_dtype(torch.float32)

    load_plugins([str(Path(__file__).with_name("from_the_guide.py"))])
    hparams = {"backbone": "mnist_cnn" if size == 28 else "wrn16_2", "pretrained": False}
    hparams |= {"normalization": "none", "lr": 1e-3, "weight_decay": 0.01}
    cls = ALGORITHMS.get(name if name in ("ERM", "CORAL") else f"Guide{name}")
    method = cls((3, size, size), 10, 3, hparams).double()
    with_fixed_weights(method.network, getattr(method, "critic", nn.Identity()))
    optimization = Optimization(method, 4, {})

    def update(step, minibatches):
        with optimization.at(step):
            return method.update(minibatches)

    assert_theirs(numbers(method, update), theirs, rtol=0, atol=1e-7)

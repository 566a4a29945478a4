"""Evaluation changes nothing, so the target reaches neither the weights nor the selection."""

import collections
import copy
import dataclasses
import random

import numpy as np
import plugin  # noqa: F401
import pytest
import torch
from helpers import BUILT_IN_METHODS

from dgfreq.algorithms import ERM
from dgfreq.datasets.stores import ArrayImages
from dgfreq.errors import UserError
from dgfreq.registry import ALGORITHMS
from dgfreq.spec import RunSpec, Site
from dgfreq.training import checkpoints
from dgfreq.training.evaluation import logits_on
from dgfreq.training.experiment import Experiment
from dgfreq.training.scores import evaluate, probe_gradients, refit_batch_norm
from dgfreq.training.settings import Settings


class Bank:
    def __init__(self):
        self.total, self.array = 0.0, np.zeros(2, np.float32)


@ALGORITHMS.register
class Adapting(ERM):
    """Keeps what it sees in `predict` in every place that a method might, and trains on it."""

    EVAL_BATCH = 16
    shared = []

    def build(self):
        super().build()
        self.bank, self.queue, self.counts = Bank(), collections.deque(), collections.Counter("a")
        self.nested, self.supports = {"seen": [torch.zeros(2)]}, torch.zeros(1, 2)
        self.register_buffer("wide", torch.zeros(1).expand(3))
        self.generators = torch.Generator().manual_seed(0), np.random.default_rng(0)
        self.python_rng = random.Random(0)
        self.tent = None

    def memory(self):
        total = self.bank.total + self.bank.array.sum() + sum(self.queue) + sum(self.shared)
        total += self.nested["seen"][0].sum() + self.supports.sum() + self.counts["a"]
        total += torch.rand((), generator=self.generators[0]) + self.generators[1].random()
        return float(total + self.python_rng.random())

    def losses(self, images, labels):
        loss = torch.nn.functional.cross_entropy(self.network(images), labels)
        return {"loss": loss * (2 + np.sin(self.memory()))}

    def predict(self, images):
        self.network.train()
        self.tent = self.tent or torch.optim.Adam(self.network.parameters())
        with torch.enable_grad():
            logits = self.network(images)
            logits.logsumexp(1).mean().backward(retain_graph=True)
        if images.requires_grad:  # The gradient probe differentiates these logits.
            return logits
        self.tent.step()
        self.optimizer.step()
        seen = float(images.mean())
        self.bank.total += seen
        self.bank.array += seen
        self.queue.append(seen)
        self.shared.append(seen)
        self.counts["a"] += int(1000 * seen)
        self.nested["seen"][0] += seen
        self.supports = torch.cat([self.supports, logits.detach()])
        self.network.classifier.bias.data = self.network.classifier.bias.data + seen
        self.network.classifier.weight.requires_grad_(False)
        noise = sum(self.memory() for _ in range(int(1000 * seen) % 5)) + torch.rand(())
        return logits + noise * torch.tensor([0, 1e-3])


def experiment(algorithm, other_target=False, **hparams):
    hparams = {"batch_size": 4, "backbone": "resnet20"} | hparams
    spec = RunSpec("Tiny", algorithm, (0,), "domainbed", hparams, steps=10**4, gradient_probe=4)
    settings = Settings.of(spec, Site())
    data = settings.dataset.load()
    if other_target:
        pixels, labels = data.images.array.copy(), data.labels.copy()
        pixels[:40], labels[:40] = 255 - pixels[:40], np.arange(40) < 3
        data = dataclasses.replace(data, images=ArrayImages(pixels), labels=labels)
    return Experiment(settings, data, torch.device("cpu"), "fp32")


def assert_target_changes_nothing(algorithm, thorough=False, **hparams):
    outcomes = []
    for other_target in (False, True):
        run = experiment(algorithm, other_target, **hparams)
        run.step(0)
        evaluate(run, False, last=False)
        if thorough:
            probe_gradients(run, False)
        run.step(1)
        scores = evaluate(run, False, last=False).scores
        outcomes.append((run.algorithm.state_dict(), scores))
    (weights, scores), (other_weights, other_scores) = outcomes
    torch.testing.assert_close(weights, other_weights, rtol=0, atol=0)
    changed = {key for key in scores if scores[key] != other_scores.get(key)}
    assert "env0_in_nll" in changed
    assert all(key.startswith("env0") for key in changed)


@pytest.mark.parametrize("algorithm", BUILT_IN_METHODS)
def test_the_target_changes_no_weight_and_no_validation_score(algorithm):
    assert_target_changes_nothing(algorithm, backbone="convnet")


@pytest.mark.slow
def test_nor_does_it_for_a_method_that_adapts():
    assert_target_changes_nothing("Adapting", thorough=True)


@pytest.mark.parametrize("algorithm", ["MTL", "ARM"])
def test_nor_does_it_for_domainbeds(algorithm, domainbed):
    assert_target_changes_nothing(f"DomainBed.{algorithm}")


@pytest.mark.slow
def test_every_pass_starts_from_the_same_state_and_leaves_it(monkeypatch):
    monkeypatch.setattr("dgfreq.training.scores._NORM_BATCHES", 3)
    run = experiment("Adapting")
    run.step(0)
    model, rows = run.algorithm, run.splits.inside[0]
    before = copy.deepcopy(model.state_dict())
    first = logits_on(model, run.data, rows)
    logits_on(model, run.data, run.splits.inside[1])
    contents = checkpoints.model_contents(run, 0)
    assert torch.equal(first, logits_on(model, run.data, rows))
    torch.testing.assert_close(contents["weights"], before, rtol=0, atol=0)
    assert (model.tent, model.shared, model.counts, model.bank.total) == (None, [], {"a": 1}, 0)

    refit_batch_norm(run, False)
    changed = {k for k, v in model.state_dict().items() if not torch.equal(v, before[k])}
    assert {key.rpartition(".")[2] for key in changed} == {
        *("running_mean", "running_var", "num_batches_tracked")
    }


def test_only_a_model_that_predicts_with_its_weights_must_move_them(monkeypatch):
    monkeypatch.setattr(Adapting, "losses", lambda self, x, y: {"loss": 0 * self.network(x).sum()})
    monkeypatch.setattr(Adapting, "predict", lambda self, x: x.mean((2, 3))[:, :2])
    run = experiment("Adapting")
    run.step(run.schedule.steps - 1)
    assert not run.has_moved()
    monkeypatch.setattr(Adapting, "predict", lambda self, x: self.network(x))
    with pytest.raises(UserError, match="weights are the same"):
        run.step(run.schedule.steps - 1)


def test_a_hook_in_a_plain_network_is_undone_too():
    run = experiment("ERM")
    head = run.algorithm.network.classifier
    before = head.bias.detach().clone()
    head.register_forward_hook(lambda layer, _, logits: logits + layer.bias.data.add_(1))
    logits_on(run.algorithm, run.data, run.splits.inside[0])
    assert torch.equal(head.bias, before)

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from dgfreq.algorithms import FACT, PhaMa, patch_nce
from dgfreq.algorithms.fact import softened_kl
from dgfreq.algorithms.teacher import ramp

nce = patch_nce.patch_nce
SMALL = {"backbone": "resnet20", "pretrained": False, "optimizer": "sgd", "lr": 0.05}


def plain_nce(queries, keys, temperature=0.07):
    logits = queries @ keys.mT / temperature
    return (logits.logsumexp(2) - logits.diagonal(dim1=1, dim2=2)).mean()


def make(cls=PhaMa, **hparams):
    torch.manual_seed(0)
    return cls((3, 16, 16), 4, 1, SMALL | hparams)


def batch():
    return torch.rand(6, 3, 16, 16), torch.arange(6) % 4


def test_worked_nce():
    same = F.normalize(torch.ones(2, 16, 4), dim=2)
    assert nce(same, same, 0.07) == pytest.approx(math.log(16), abs=1e-5)
    assert nce(same[:, :1], same[:, :1], 0.07) == 0
    eye = torch.eye(2)[None]
    assert nce(eye, eye, 1) == pytest.approx(0.31326, abs=1e-5)
    assert nce(eye, eye.flip(1), 1) == pytest.approx(1.31326, abs=1e-5)


def test_chunked_nce_has_the_plain_value_and_gradient(monkeypatch):
    monkeypatch.setitem(patch_nce._CHUNK_LOGITS, "cpu", 2 * 9**2)
    queries, keys = F.normalize(torch.randn(2, 5, 9, 8, dtype=torch.float64), dim=3)
    losses = nce(queries.requires_grad_(), keys, 0.07), plain_nce(queries, keys)
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(3 * loss, queries) for loss in losses))
    order = torch.randperm(9)
    assert_close(nce(queries[:, order], keys[:, order], 0.07), losses[0])


def test_worked_ramp():
    expected = [0.006738, 0.040762, 0.165299, 0.449329, 0.818731, 1, 1]
    assert [ramp(epoch, 5) for epoch in range(7)] == pytest.approx(expected, abs=1e-6)
    assert ramp(0, 0) == 1


def embed(featurizer, head, views, stages):
    """The head as it is specified: resize, concatenate, two layers, unit length."""
    features, maps = featurizer.with_stages(views)
    a, b = (maps[stage] for stage in stages)
    both = torch.cat([a, F.interpolate(b, a.shape[2:], mode="bilinear")], 1).flatten(2).mT
    return features, F.normalize(head.output(head.hidden(both).relu()), dim=2)


@pytest.mark.parametrize(
    "switch",
    [
        {},
        {"phama_queries": "original"},
        {"phama_queries": "mixed"},
        {"phama_teacher": False},
        {"phama_loss": "mse"},
        {"phama_loss": "smooth_l1"},
        {"phama_stages": [1, 2]},
        {"phama_beta": 0.0},
    ],
    ids=str,
)
def test_the_loss_is_the_specified_one(switch):
    algorithm, (images, labels) = make(**switch), batch()
    algorithm.steps_per_epoch = 2
    for _ in range(5):  # So that the teacher differs from the student, and the epoch is 2.
        algorithm.update([batch()])
    algorithm.reseed(7)
    views, _ = algorithm.both_views(images, labels)
    stages = (0, 1) if "phama_stages" in switch else (1, 2)
    features, q = embed(algorithm.network.featurizer, algorithm.head, views, stages)
    k = embed(*algorithm.teacher, views, stages)[1] if len(algorithm.teacher) else q
    distance = {"mse": F.mse_loss, "smooth_l1": F.smooth_l1_loss}.get(
        switch.get("phama_loss"), plain_nce
    )
    terms = {"original": distance(q[:6], k[6:]), "mixed": distance(q[6:], k[:6])}
    match = terms.get(switch.get("phama_queries"), sum(terms.values()))
    logits = algorithm.network.classifier(features)
    class_loss = (F.cross_entropy(logits[:6], labels) + F.cross_entropy(logits[6:], labels)) / 2
    algorithm.reseed(7)
    expected = class_loss + switch.get("phama_beta", 0.5) * 0.165299 * match
    assert_close(algorithm.losses(images, labels)["loss"], expected, atol=1e-5, rtol=1e-5)


def test_each_loss_reaches_only_its_own_head():
    algorithm = make()
    losses = algorithm.losses(*batch())
    heads = [algorithm.network.classifier.weight, algorithm.head.output.weight]
    for name, expected in (("class_loss", [True, False]), ("match_loss", [False, True])):
        gradients = torch.autograd.grad(losses[name], heads, allow_unused=True, retain_graph=True)
        assert [g is not None for g in gradients] == expected
    assert not any(p.requires_grad for p in algorithm.teacher.parameters())


def test_the_teacher_is_a_plain_mean_until_the_cap():
    algorithm = make(ramp_epochs=0)
    history = [copy.deepcopy(algorithm.head.output.weight.data)]
    for _ in range(3):
        algorithm.update([batch()])
        history.append(copy.deepcopy(algorithm.head.output.weight.data))
    teacher = algorithm.teacher[1].output.weight
    assert_close(teacher.data, torch.stack(history).mean(0))
    for steps, warmup, momentum in (
        (1998, True, 1 - 1 / 1999),
        (5000, True, 0.9995),
        (1, False, 0.9995),
    ):
        algorithm.steps, algorithm.hparams["teacher_warmup"] = steps, warmup
        teacher.data.zero_()
        algorithm.after_step()
        assert_close(teacher.data, (1 - momentum) * history[-1], atol=0, rtol=1e-5)


def test_facts_loss():
    algorithm, (images, labels) = make(FACT, ramp_epochs=0), batch()
    algorithm.update([batch()])
    algorithm.reseed(1)
    views, both = algorithm.both_views(images, labels)
    logits = algorithm.network(views)
    student, teacher = (logits / 10).softmax(1), (algorithm.teacher[0](views) / 10).softmax(1)

    def kl(p, q):
        return (p * (p / q).log()).sum(1).mean()

    expected = kl(teacher[:6], student[6:]) + kl(teacher[6:], student[:6])
    algorithm.reseed(1)
    losses = algorithm.losses(images, labels)
    assert_close(losses["consistency_loss"], expected, atol=2e-7, rtol=1e-2)
    assert_close(losses["loss"], F.cross_entropy(logits, both) + 2 * losses["consistency_loss"])
    assert softened_kl(logits, logits, 10) == 0

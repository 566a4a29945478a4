"""The optimiser, its schedule and what trains, through `train`, for built-ins and plugins."""

import math

import numpy as np
import pytest
import torch
from helpers import PLUGIN, assert_same_run, records, stop_at, weights, write_plugin
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

from dgfreq.algorithms import ERM
from dgfreq.spec import RunSpec, Site
from dgfreq.training.experiment import Experiment
from dgfreq.training.scores import evaluate
from dgfreq.training.settings import Settings

TINY = ("train", "--plugin", PLUGIN, "--dataset", "Tiny", "--checkpoint_freq", 99)
OWN_LOOP = """
def build(self):
    super().build()
    parts = self.network.featurizer, self.network.classifier
    groups = [{"params": part.parameters(), "lr": lr} for part, lr in zip(parts, (0.001, 0.01))]
    self.mine = torch.optim.SGD(groups, momentum=0.5)

def update(self, minibatches, unlabeled=None):
    loss = self.domain_losses(minibatches)["loss"]
    self.mine.zero_grad()
    loss.backward()
    self.mine.step()
    norm = torch.nn.utils.get_total_norm([p.grad for p in self.parameters() if p.grad is not None])
    return {"loss": loss.item(), "norm": norm.item(), "steps": 1.0}
"""


@pytest.fixture(scope="module")
def own_loop(tmp_path_factory):
    path = tmp_path_factory.mktemp("plugin") / "own_loop.py"
    return *write_plugin(path, "OwnLoop", OWN_LOOP), "--algorithm", "OwnLoop"


@pytest.fixture
def rates():
    """Every group's rate at every step of any optimiser."""
    seen = []

    def keep(optimizer, *_):
        seen.append([group["lr"] for group in optimizer.param_groups])

    with register_optimizer_step_pre_hook(keep):
        yield seen


def experiment(algorithm="ERM", protocol="domainbed", **hparams):
    spec = RunSpec("MiniDigits", algorithm, (0,), protocol, {"image_size": 16} | hparams, steps=10)
    settings = Settings.of(spec, Site())
    return Experiment(settings, settings.dataset.load(), torch.device("cpu"), "fp32")


def torch_schedule(steps, warmup, make):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    schedule, factors = make(optimizer), [(step + 1) / warmup for step in range(warmup)]
    for _ in range(steps - warmup):
        factors += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    return np.array(factors)


@pytest.mark.parametrize("plugin", [False, True])
@pytest.mark.parametrize("kind", ["cosine", "paper"])
@pytest.mark.slow
def test_the_schedule_scales_each_groups_own_rate(
    call, tmp_path, monkeypatch, rates, own_loop, plugin, kind
):
    schedulers = torch.optim.lr_scheduler
    hparams = {"batch_size": 8} | ({} if plugin else {"lr": 0.001, "head_lr_factor": 10})
    if kind == "cosine":
        hparams |= {"lr_schedule": "cosine", "warmup_steps": 3}
        expected = torch_schedule(10, 3, lambda own: schedulers.CosineAnnealingLR(own, 7))
    else:
        expected = torch_schedule(10, 0, lambda own: schedulers.MultiStepLR(own, [4, 8]))
    rates.clear()
    flags = *TINY, *(own_loop if plugin else ()), "--protocol", "paper", "--steps", 10
    flags += "--hparams", hparams, "--output_dir"
    call(*flags, tmp_path / "whole")
    np.testing.assert_allclose(rates, expected[:, None] * [0.001, 0.01])
    stop_at(monkeypatch, 1, 5)
    for status in (130, 130, 0):
        call(*flags, tmp_path / "cut", status=status)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("adam", lambda p: torch.optim.Adam(p, 0.01, weight_decay=0.3)),
        ("adamw", lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.3)),
        ("sgd", lambda p: torch.optim.SGD(p, 0.01, 0.9, weight_decay=0.3, nesterov=True)),
    ],
)
def test_steps_are_those_of_a_plain_loop_with_clipping(name, make):
    settings = {"optimizer": name, "lr": 0.01, "weight_decay": 0.3, "grad_clip": 0.1}
    ours = experiment(**settings, **{"nesterov": True} if name == "sgd" else {})
    plain = experiment().algorithm.network
    optimizer = make(plain.parameters())
    for step in range(3):
        images, labels = map(torch.cat, zip(*ours.minibatches(step), strict=True))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(plain(images), labels).backward()
        assert torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1) > 0.1
        optimizer.step()
        ours.step(step)
    assert_close(ours.algorithm.network.state_dict(), plain.state_dict(), atol=2e-4, rtol=0)


def test_a_methods_own_optimiser_is_clipped_too(call, tmp_path, own_loop):
    call(*TINY, *own_loop, "--hparams", {"grad_clip": 0.01}, "--output_dir", tmp_path)
    last = records(tmp_path)[-1]
    assert last["norm"] == pytest.approx(0.01, rel=1e-3)
    assert (last["steps"], last["logged_steps"]) == (6, 1)


def changed(run, steps):
    before = {name: value.clone() for name, value in run.algorithm.network.state_dict().items()}
    for step in steps:
        run.step(step)
    evaluate(run, False, last=False)
    after = run.algorithm.network.state_dict()
    return {name for name in before if not torch.equal(before[name], after[name])}, set(before)


@pytest.mark.parametrize(("algorithm", "optimizer"), [("ERM", "sgd"), ("PhaMa", "adam")])
@pytest.mark.slow
def test_the_probe_trains_the_head_alone_and_then_everything(algorithm, optimizer, rates):
    run = experiment(
        algorithm,
        backbone="resnet20",
        probe_steps=2,
        warmup_steps=4,
        batch_size=4,
        optimizer=optimizer,
    )
    assert changed(run, range(2))[0] == {"classifier.weight", "classifier.bias"}
    moved, everything = changed(run, range(2, 4))
    assert moved == everything
    assert np.ravel(rates) / 0.001 == pytest.approx([1, 1, 0.25, 0.5])


def test_only_what_is_trainable_changes():
    head = {"classifier.weight", "classifier.bias"}
    assert changed(experiment(backbone="resnet20", trainable="head"), range(2))[0] == head
    vit = {"backbone": "test_vit", "pretrained": False, "image_size": 32, "batch_size": 4}
    moved, everything = changed(experiment("FACT", trainable="attention", **vit), range(2))
    assert moved == head | {name for name in everything if ".attn." in name}


@pytest.mark.parametrize(
    ("plugin", "hparams", "message"),
    [
        (False, {"trainable": "attention"}, "no attention"),
        (False, {"warmup_steps": 3, "probe_steps": 3}, "must leave some"),
        (False, {"lr_schedule": "cosine", "lr_drops": [0.5]}, "Give one of the two"),
        (True, {"optimizer": "adamw"}, "optimizer would be ignored"),
        (True, {"head_lr_factor": 2}, "head_lr_factor would be ignored"),
    ],
)
def test_what_would_be_ignored_is_refused(call, tmp_path, own_loop, plugin, hparams, message):
    flags = *TINY, *(own_loop if plugin else ()), "--hparams", hparams, "--output_dir", tmp_path
    assert message in call(*flags, status=1)
    assert not (tmp_path / "run.json").exists()


@pytest.mark.slow
def test_a_methods_own_schedule_is_kept_or_refused(call, tmp_path, rates):
    body = "def after_step(self):\n    self.optimizer.param_groups[0]['lr'] /= 2"
    flags = *TINY, *write_plugin(tmp_path / "halving.py", "Halving", body), "--algorithm", "Halving"
    call(*flags, "--output_dir", tmp_path / "alone")
    assert np.ravel(rates) == pytest.approx(0.001 / 2 ** np.arange(6))
    both = "--hparams", {"warmup_steps": 2}, "--output_dir", tmp_path / "both"
    assert "changes its learning rate itself" in call(*flags, *both, status=1)


def test_parameter_groups_keep_their_settings():
    class Grouped(ERM):
        def build(self):
            super().build()
            self.scale = torch.nn.Parameter(torch.ones(()))

        def parameter_groups(self):
            return [{"params": self.scale, "lr": 0.5, "weight_decay": 0.0}]

    hparams = {"backbone": "convnet", "pretrained": False, "lr": 0.1, "weight_decay": 0.2}
    groups = Grouped((3, 16, 16), 2, 1, hparams | {"head_lr_factor": 3}).optimizer.param_groups
    found = [(len(group["params"]), group["lr"], group["weight_decay"]) for group in groups]
    assert found == [(8, 0.1, 0.2), (2, pytest.approx(0.3), 0.2), (1, 0.5, 0.0)]


@pytest.mark.parametrize("protocol", ["domainbed", "paper"])
def test_training_images_are_augmented_unless_that_is_turned_off(protocol):
    for augmented in (True, False):
        run = experiment(protocol=protocol, image_size=32, data_augmentation=augmented)
        stored = torch.from_numpy(run.data.images.fetch(np.arange(len(run.data.labels)))[0])
        images = run.minibatches(0)[0][0].permute(0, 2, 3, 1).flatten(1) * 255
        nearest = torch.cdist(images, stored.flatten(1).float(), p=math.inf).amin(1)
        assert (nearest > 1).all() if augmented else (nearest < 0.01).all()


@pytest.mark.parametrize("balanced", [False, True])
def test_class_balancing_evens_out_batches_and_leaves_the_scores(balanced):
    spec = RunSpec("MiniDigits", "ERM", (0,), "domainbed", {"class_balanced": balanced})
    settings = Settings.of(spec, Site())
    data = settings.dataset.load()
    data.labels = (data.labels == 0).astype(np.int64)  # A tenth are in the rare class.
    run = Experiment(settings, data, torch.device("cpu"), "fp32")
    labels = torch.cat([own for step in range(10) for _, own in run.minibatches(step)])
    assert labels.float().mean().item() == pytest.approx(0.5 if balanced else 0.1, abs=0.07)
    run.algorithm.network.classifier.bias.data[0] = 1e6  # It always says the common class.
    scores = evaluate(run, False, last=False).scores
    assert scores["env0_in_acc"] == pytest.approx(0.9, abs=0.03)
    assert scores["env0_in_balanced_accuracy"] == 0.5


def test_dropout_acts_in_training_alone():
    run = experiment(resnet_dropout=0.5)
    featurizer, images = run.algorithm.network.featurizer, run.minibatches(0)[0][0]
    assert evaluate(run, False, last=False).scores == evaluate(run, False, last=False).scores
    assert not torch.equal(featurizer(images), featurizer(images))


@pytest.mark.slow
def test_bfloat16_reaches_the_backbone_and_no_further(call, tmp_path):
    body = """
    def losses(self, images, labels):
        features, maps = self.network.featurizer.with_stages(images)
        bits = {"maps": maps[0].element_size(), "features": features.element_size()}
        return super().losses(images, labels) | {k: torch.tensor(8.0 * v) for k, v in bits.items()}
    """
    flags = *TINY, *write_plugin(tmp_path / "bits.py", "Bits", body), "--algorithm", "Bits"
    for precision, bits in (("bf16", 16), ("fp32", 32)):
        call(*flags, "--steps", 1, "--precision", precision, "--output_dir", tmp_path / precision)
        (record,) = records(tmp_path / precision)
        assert (record["maps"], record["features"]) == (bits, 32)


@pytest.mark.parametrize("name", ["FACT", "PhaMa"])
def test_the_teacher_follows_the_student_and_the_ramp_the_epochs(name):
    run = experiment(name, teacher_momentum=0.5, teacher_warmup=False)
    student, teacher = (
        next(m.parameters()) for m in (run.algorithm.network, run.algorithm.teacher)
    )
    before = teacher.clone()
    run.step(0)
    assert not torch.equal(student, before)
    assert_close(teacher, (before + student) / 2)
    run.algorithm.steps = 23  # An epoch of the smallest domain is 359 / 16 steps.
    assert run.algorithm.ramp() == pytest.approx(math.exp(-5 * 0.8**2))


@pytest.mark.parametrize("flags", [("--seed", 1), ("--protocol", "paper", "--trial_seed", 1)])
def test_seeds_change_the_initial_weights(call, tmp_path, flags):
    own = "--steps", 1, "--hparams", {"trainable": "head", "batch_size": 8}, "--output_dir"
    call(*TINY, *flags, *own, tmp_path / "a")
    call(*TINY, *flags[:-1], 0, *own, tmp_path / "b")
    first, second = (next(iter(weights(tmp_path / name).values())) for name in "ab")
    assert not torch.equal(first, second)


def test_the_nonlinear_classifier_has_domainbeds_three_layers():
    head = experiment(nonlinear_classifier=True).algorithm.network.classifier
    assert [layer.out_features for layer in head[::2]] == [32, 16, 10]


@pytest.mark.parametrize(("protocol", "step"), [("domainbed", 0), ("paper", 5)])
def test_a_tie_goes_to_the_protocols_checkpoint(call, tmp_path, protocol, step):
    still = {"lr": 1e-12, "batch_size": 8}
    flags = "--protocol", protocol, "--steps", 6, "--hparams", still, "--output_dir", tmp_path
    call(*TINY, *flags)
    assert len({record["val_acc"] for record in records(tmp_path)}) == 1
    assert torch.load(tmp_path / "selected.pt")["step"] == step


@pytest.mark.parametrize("protocol", ["domainbed", "paper"])
def test_validation_pools_images_or_averages_domains(protocol):
    run = experiment(protocol=protocol)
    run.splits.outside[1] = run.splits.outside[1][:7]
    scores, sizes = evaluate(run, False, last=False).scores, list(map(len, run.splits.outside[1:]))
    each = [scores[f"env{env}_out_acc"] for env in (1, 2, 3)]
    pooled, mean = np.average(each, weights=sizes), np.mean(each)
    assert abs(pooled - mean) > 1e-4
    assert scores["val_acc"] == pytest.approx(pooled if protocol == "paper" else mean)

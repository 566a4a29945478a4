"""MIRO, SAM, SAGM and SMA: against their formulas, and against their authors' code."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import PLUGIN, lacking, records, weights
from torch.testing import assert_close

from dgfreq.algorithms import MIRO, SAGM, SAM

SETTINGS = {"pretrained": False, "normalization": "none", "lr": 0.01, "weight_decay": 0.0}
TRAIN = ("train", "--plugin", PLUGIN, "--dataset", "Tiny", "--test_envs", 0)


def build(cls, **hparams):
    return cls((3, 32, 32), 10, 1, SETTINGS | {"backbone": "resnet18"} | hparams).double()


@pytest.fixture(scope="module")
def batch(cifar):
    images, labels = cifar["train"]
    return images[:6].double(), labels[:6]


@pytest.mark.parametrize(("cls", "alpha", "share"), [(SAM, 0, 0), (SAGM, 0.001, 0.5)])
def test_sharpness_aware_steps_follow_their_formula(batch, cls, alpha, share):
    algorithm = build(cls, backbone="resnet20", optimizer="sgd")
    here, uphill = copy.deepcopy(algorithm.network), copy.deepcopy(algorithm.network)

    def gradient(network):
        return torch.autograd.grad(
            F.cross_entropy(network(batch[0]), batch[1]), list(network.parameters())
        )

    first = gradient(here)
    norm = torch.cat([own.flatten() for own in first]).norm()
    for weight, own in zip(uphill.parameters(), first, strict=True):
        weight.data += (0.05 / norm - alpha) * own
    for weight, one, two in zip(here.parameters(), first, gradient(uphill), strict=True):
        weight.data -= 0.01 * (share * one + (1 - share) * two)
    algorithm.update([batch])
    # The batch-norm statistics too, which only the first pass may change.
    expected = {k: v for k, v in here.state_dict().items() if v.is_floating_point()}
    assert_close({k: algorithm.network.state_dict()[k] for k in expected}, expected)


def test_miro_keeps_to_its_start_by_the_formula(batch):
    algorithm = build(MIRO, freeze_bn=True, miro_lambda=0.3)
    start = copy.deepcopy(algorithm.network.featurizer.backbone.body)
    for _ in range(2):
        algorithm.update([batch])

    def layers(body):
        found = [body.maxpool(body.act1(body.bn1(body.conv1(batch[0]))))]
        for stage in (body.layer1, body.layer2, body.layer3, body.layer4):
            found.append(stage(found[-1]))
        return found

    penalty, now = 0, layers(algorithm.network.featurizer.backbone.body)
    for layer, target, spread in zip(now, layers(start.eval()), algorithm.spreads, strict=True):
        variance = (F.softplus(spread) + 1e-5)[:, None, None]
        assert 1e-3 < (variance - 0.1).abs().max() < 0.03  # Two steps of Adam, at ten times lr.
        penalty += ((layer - target) ** 2 / variance + variance.log()).mean() / 2
    losses = algorithm.losses(*batch)
    assert_close(losses["loss"], losses["class_loss"] + 0.3 * penalty)


def test_miro_takes_a_transformers_embedding_and_four_blocks(batch):
    algorithm = build(MIRO, backbone="vit_tiny_patch16_224")
    backbone = algorithm.network.featurizer.backbone
    blocks = [backbone.body.blocks[number - 1] for number in (3, 6, 9, 12)]
    assert backbone.landmarks() == [backbone.body.patch_embed, *blocks]
    assert [len(spread) for spread in algorithm.spreads] == [192] * 5
    assert algorithm.update([batch])["penalty"] == pytest.approx(2.5 * torch.tensor(0.1).log())


# Each authors' repository is a package named `domainbed`, so it runs in a process of its own.
THEIR_STEPS = """
import sys, unittest.mock, torch, torchvision
sys.modules["clip"] = unittest.mock.MagicMock()
resnet18 = torchvision.models.resnet18
torchvision.models.resnet18 = lambda **_: resnet18()  # No download: the weights are ours.
case = torch.load(sys.argv[1])

class Hparams(dict):
    __getattr__ = dict.get

hparams = Hparams(
    model="resnet18", resnet18=True, pretrained=True, freeze_bn=True, resnet_dropout=0.0,
    optimizer="adam", lr=1e-4, weight_decay=0.0, ld=0.1, lr_mult=10.0, feat_layers="stem_block",
    rho=0.05, alpha=0.001,
)
from domainbed.algorithms import get_algorithm_class
algorithm = get_algorithm_class(sys.argv[2])((3, 224, 224), 10, 1, hparams).double().train()
for name, module in algorithm.named_children():
    if name.endswith("featurizer"):
        module.network.load_state_dict(case["body"])
algorithm.classifier.load_state_dict(case["head"])
for _ in range(3):
    algorithm.update([case["images"]], [case["labels"]])
torch.save(algorithm.featurizer.network.state_dict(), sys.argv[1])
"""


@pytest.mark.parametrize(
    ("cls", "variable", "name"),
    [(MIRO, "MIRO_PATH", "MIRO"), (SAGM, "SAGM_PATH", "SAGM_DG"), (SAM, "SWAD_PATH", "SAM")],
)
def test_three_steps_equal_the_authors(batch, tmp_path, cls, variable, name):
    if not (path := os.environ.get(variable)):
        lacking("peers", f"needs the authors' checkout in {variable}")
    algorithm = build(cls, freeze_bn=True, lr=1e-4).train()
    body, head = algorithm.network.featurizer.backbone.body, algorithm.network.classifier
    case = {"body": body.state_dict(), "head": head.state_dict()}
    torch.save(case | {"images": batch[0], "labels": batch[1]}, file := tmp_path / "case.pt")
    subprocess.run([sys.executable, "-c", THEIR_STEPS, file, name], cwd=path, check=True)
    for _ in range(3):
        algorithm.update([batch])
    assert_close(body.state_dict(), torch.load(file), rtol=0, atol=1e-8)


THEIR_AVERAGE = """
import sys, torch
from domainbed.algorithms import MovingAvg
states = torch.load(sys.argv[1])
network = torch.nn.ParameterList(states[0])
average = MovingAvg(network)
average.sma_start_iter = 3
for state in states:
    for weight, value in zip(network, state):
        weight.data = value
    average.update_sma()
torch.save([weight.data for weight in average.network_sma], sys.argv[1])
"""


@pytest.mark.parametrize("oracle", ["formula", "authors"])
@pytest.mark.slow
def test_sma_reports_the_mean_and_trains_on_without_it(call, tmp_path, oracle):
    if oracle == "authors" and not (path := os.environ.get("EOA_PATH")):
        lacking("peers", "needs a checkout of salesforce/ensemble-of-averages in EOA_PATH")
    flags = (*TRAIN, "--checkpoint_freq", 1, "--save_model_every_checkpoint", "--hparams")
    hparams = {"backbone": "resnet20", "batch_size": 4}
    call(*flags, hparams, "--output_dir", tmp_path / "plain")
    call(*flags, hparams | {"sma": True, "sma_start": 3}, "--output_dir", tmp_path / "sma")

    def floats(run, name):
        return [own for own in weights(tmp_path / run, name).values() if own.is_floating_point()]

    states = [floats("plain", f"step{step}") for step in range(6)]
    expected = [torch.stack(own).mean(0) for own in zip(*states[1:], strict=True)]
    if oracle == "authors":
        torch.save(states, file := tmp_path / "states.pt")
        subprocess.run([sys.executable, "-c", THEIR_AVERAGE, file], cwd=path, check=True)
        expected = torch.load(file)
    assert_close(floats("sma", "last"), expected)
    plain, averaged = records(tmp_path / "plain"), records(tmp_path / "sma")
    assert [own["loss"] for own in averaged] == [own["loss"] for own in plain]
    assert averaged[-1]["val_loss"] != plain[-1]["val_loss"]


@pytest.mark.parametrize("average", [{"swad": True}, {"sma": True, "sma_start": 2}], ids=str)
@pytest.mark.parametrize("name", ["MIRO", "SAM", "SAGM"])
@pytest.mark.slow
def test_each_works_with_both_averages(call, tmp_path, name, average):
    flags = (*TRAIN, "--algorithm", name, "--checkpoint_freq", 3, "--hparams")
    hparams = {"backbone": "convnet", "batch_size": 4}
    call(*flags, hparams, "--output_dir", tmp_path / "plain")
    call(*flags, hparams | average, "--output_dir", tmp_path / "mean")
    plain, mean = weights(tmp_path / "plain"), weights(tmp_path / "mean")
    assert 0 < max((plain[key] - mean[key]).abs().max() for key in plain) < 0.01


@pytest.mark.parametrize(
    ("hparams", "message"),
    [
        ({"sma": True}, "Lower sma_start"),
        ({"sma": True, "swad": True}, "Choose one"),
        ({"dinov2": True}, "vit_base_patch14_dinov2"),
        ({"head_init": "text", "backbone": "convnet"}, "CLIP backbone"),
        ({"trainable": "lora", "backbone": "convnet"}, "needs a transformer"),
    ],
)
def test_what_would_do_nothing_is_refused(call, tmp_path, hparams, message):
    assert message in call(*TRAIN, "--hparams", hparams, "--output_dir", tmp_path, status=1)

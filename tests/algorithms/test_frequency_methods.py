"""FDA, PASTA, HybridAugment, AFA and CIRL: against their formulas, and their authors' code."""

import ast
import copy
import json
import os
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import PLUGIN, lacking, records, weights
from torch import nn
from torch.testing import assert_close
from torchvision.transforms import GaussianBlur

from dgfreq import fourier
from dgfreq.algorithms import AFA, CIRL, FDA, PASTA, HybridAugment
from dgfreq.algorithms.afa import with_waves
from dgfreq.algorithms.cirl import factorization_loss
from dgfreq.spec import RunSpec, Site
from dgfreq.training.settings import Settings


def build(cls, **hparams):
    usual = {"backbone": "resnet20", "pretrained": False, "normalization": "none"}
    return cls((3, 32, 32), 10, 1, usual | hparams).double()


@pytest.fixture(scope="module")
def batch(cifar):
    images, labels = cifar["train"]
    return images[:6].double(), labels[:6]


def theirs(variable, file, **names):
    """The functions and classes of a file in the authors' checkout, and nothing else."""
    if not (root := os.environ.get(variable)):
        lacking("peers", f"needs the authors' checkout in {variable}")
    source = Path(root, file).read_text()
    if file.endswith(".ipynb"):
        cells = ("".join(cell["source"]) for cell in json.loads(source)["cells"])
        source = next(cell for cell in cells if cell.startswith("class "))
    body = [n for n in ast.parse(source).body if isinstance(n, ast.FunctionDef | ast.ClassDef)]
    names |= {"torch": torch, "np": np, "nn": nn, "F": F}
    exec(compile(ast.Module(body, []), file, "exec"), names)
    return types.SimpleNamespace(**names)


def seen_by(algorithm, batch):
    """The images that the network gets in each of its passes."""
    seen = []
    with algorithm.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        algorithm.losses(*batch)
    return seen


@pytest.mark.parametrize(("height", "width", "cycles"), [(32, 32, 0), (32, 32, 3), (21, 15, 2)])
@pytest.mark.parametrize("oracle", ["formula", "authors"])
def test_fda_swaps_a_square_of_amplitudes(batch, height, width, cycles, oracle):
    image, donor = batch[0][:2, :, :height, :width]
    if oracle == "authors":
        function = theirs("FDA_PATH", "utils/__init__.py").FDA_source_to_target_np
        expected = function(image.numpy(), donor.numpy(), (cycles + 0.5) / width)
    else:
        own, other = np.fft.fft2(image.numpy()), np.fft.fft2(donor.numpy())
        u, v = (abs(np.fft.fftfreq(n, 1 / n)) <= cycles + 1e-9 for n in (height, width))
        expected = np.fft.ifft2(np.where(np.outer(u, v), own / abs(own) * abs(other), own)).real
    actual = fourier.swap_low_amplitude(image[None], donor[None], cycles)[0]
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_fda_trains_on_those_images(batch):
    (seen,) = seen_by(build(FDA, fda_beta=0.1), batch)
    changed = torch.fft.fft2(seen - batch[0]).abs().amax((0, 1)) > 1e-6
    assert changed.sum() == 7 * 7


@pytest.mark.parametrize("size", [32, 21])
def test_pasta_is_its_authors(batch, size):
    image = batch[0][0, :, :size, :size]
    np.random.seed(0)
    expected = theirs("PASTA_PATH", "pasta.ipynb").PASTA(10.0, 0.5, 1)(image)
    normal = torch.from_numpy(np.random.RandomState(0).normal(size=(1, 3, size, size)))
    assert_close(build(PASTA).perturbed(image[None], normal)[0], expected)


def test_pasta_spreads_each_amplitude_by_its_frequency():
    faint = 0.5 + 1e-4 * torch.randn(1, 3, 32, 32).double().expand(300, -1, -1, -1)
    algorithm = build(PASTA, pasta_alpha=3.0, pasta_beta=0.0, pasta_k=2.0, backbone="convnet")
    (seen,) = seen_by(algorithm, (faint, torch.zeros(300).long()))
    gains = (torch.fft.fft2(seen) / torch.fft.fft2(faint)).real
    for cycles in (4, 12):
        # A cell and its opposite share their two draws, which the authors' grid sets apart.
        spreads = (3 * np.array([cycles, cycles - 1]) / np.hypot(15, 15)) ** 2
        assert gains[..., 0, cycles].std() == pytest.approx(np.hypot(*spreads) / 2, rel=0.1)


@pytest.mark.parametrize("oracle", ["formula", "authors"])
def test_hybrid_augment(batch, oracle):
    images, orders = batch[0].float(), [torch.randperm(6) for _ in range(2)]
    algorithm = build(HybridAugment, hybrid_prob=1.0, hybrid_apr_prob=1.0).float()
    algorithm.permutation = mock.Mock(side_effect=orders)
    (seen,) = seen_by(algorithm, (images, batch[1]))
    if oracle == "authors":
        lucky = types.SimpleNamespace(uniform=lambda *_: 0)
        blur = types.SimpleNamespace(GaussianBlur=GaussianBlur)
        module = theirs("HYBRID_PATH", "core/train.py", random=lucky, T=blur)
        on_gpu = [types.SimpleNamespace(cuda=lambda order=order: order) for order in orders]
        with mock.patch("torch.randperm", side_effect=on_gpu):
            expected = module.hybrid_augment_p(images)
    else:
        low = GaussianBlur(3, 0.5)(images)
        spectrum = torch.fft.fftn(low, dim=(1, 2, 3))
        swapped = torch.fft.ifftn(spectrum.sgn() * spectrum.abs()[orders[1]], dim=(1, 2, 3))
        expected = swapped.real + (images - low)[orders[0]]
    assert_close(seen, torch.cat([images, expected]), atol=1e-4, rtol=0)


def test_afas_waves_are_its_authors(batch):
    names = {
        "rearrange": lambda tensor, _: tensor[..., None, None],
        "contract": lambda formula, *tensors: torch.einsum(formula.replace(" ", ""), *tensors),
    }
    module = theirs("AFA_PATH", "project/augs/fba/fourier_basis.py", **names)
    images = F.interpolate(batch[0].float(), 64)
    cycles, angles = torch.randint(1, 65, (6, 3)).float(), -np.pi * torch.rand(6, 3)
    strengths = 10 * torch.rand(6, 3)
    drawn = (own[..., None, None] for own in (cycles / 64, angles, strengths))
    expected = module.GeneralFourierOnline(64, range(1, 65), (0, 1)).apply_fourier_aug(
        *drawn, images
    )
    assert_close(with_waves(images, cycles, angles, strengths), expected, atol=1e-4, rtol=0)


def test_afas_waves_have_exponential_norms():
    grey = torch.full((500, 3, 64, 64), 0.5)
    norms = (build(AFA, afa_strength=1.0).perturbed(grey) - grey).norm(dim=(2, 3))
    assert [norms.mean(), norms.std()] == pytest.approx([2, 2], rel=0.1)


def test_afas_second_view_has_its_own_batch_norm(batch):
    algorithm = build(AFA)
    clean, other = copy.deepcopy(algorithm.network), copy.deepcopy(algorithm.network)
    algorithm.perturbed = lambda images: 1 - images
    algorithm.losses(*batch)["loss"].backward()
    for network, images in ((clean, batch[0]), (other, 1 - batch[0])):
        (F.cross_entropy(network(images), batch[1]) / 2).backward()
    assert_close(algorithm.network.state_dict(), clean.state_dict())
    norms = [m for m in other.modules() if isinstance(m, nn.BatchNorm2d)]
    assert_close(algorithm.auxiliary.state_dict(), nn.ModuleList(norms).state_dict())
    assert_close(algorithm.auxiliary[0].weight.grad, norms[0].weight.grad)
    head = [own.classifier.weight.grad for own in (algorithm.network, clean, other)]
    assert_close(head[0], head[1] + head[2])


def test_cirls_factorization_loss():
    first, second = np.random.default_rng(0).normal(size=(2, 20, 5))
    correlation = np.corrcoef(first.T, second.T)[:5, 5:] * 19 / 20
    others = correlation[~np.eye(5, dtype=bool)]
    expected = np.mean((np.diag(correlation) - 1) ** 2) + 0.005 * np.mean(others**2)
    assert factorization_loss(*map(torch.from_numpy, (first, second))) == pytest.approx(
        expected, 1e-5
    )


def test_cirls_steps_are_its_authors(batch):
    tools, models = (
        theirs("CIRL_PATH", "utils/tools.py"),
        theirs("CIRL_PATH", "models/classifier.py"),
    )
    trainer = theirs("CIRL_PATH", "train.py", **vars(tools), pacs_dataset=[]).Trainer
    ours = build(CIRL, optimizer="sgd", nesterov=True, lr=0.001, weight_decay=5e-4)
    ours.steps, views = 6, (torch.cat([batch[0], batch[0].flip(3)]), batch[1].repeat(2))
    ours.both_views = lambda *_: views
    masker = models.Masker(64, 64, 256, 38).double()
    masker.load_state_dict(
        dict(zip(masker.state_dict(), ours.masker.state_dict().values(), strict=True))
    )
    parts = {"encoder": ours.network.featurizer, "classifier": ours.network.classifier}
    parts |= {"classifier_ad": ours.second_head, "masker": ours.masker}
    other = mock.MagicMock(current_epoch=6, device="cpu", global_step=0, eval_loader={})
    other.results, other.best_acc = {"test": {6: 0}}, 1
    other.config = {"lam_const": 5.0, "warmup_epoch": 5, "warmup_type": "sigmoid"}
    for name, part in parts.items():
        setattr(other, name, own := masker if name == "masker" else copy.deepcopy(part))
        rate = 0.001 if name == "encoder" else 0.01
        optimizer = torch.optim.SGD(own.parameters(), rate, 0.9, weight_decay=5e-4, nesterov=True)
        setattr(other, f"{name}_optim", optimizer)
    other.train_loader = [([views[0]], [views[1]], None)] * 3
    torch.manual_seed(1)
    trainer._do_epoch(other)
    torch.manual_seed(1)
    for _ in range(3):
        ours.update([batch])
    for name, part in parts.items():
        assert_close(list(part.parameters()), list(getattr(other, name).parameters()))


def test_cirls_masker_learns_and_masks_only_after_the_ramp(batch):
    def first_step(steps):
        torch.manual_seed(0)
        algorithm = build(CIRL, ramp_epochs=1)
        algorithm.steps, before = steps, copy.deepcopy(algorithm.masker.scores[1].weight)
        logged = algorithm.update([batch])
        assert not torch.equal(before, algorithm.masker.scores[1].weight)
        return logged

    start, ramped, masked = map(first_step, range(3))
    assert start["class_loss"] == ramped["class_loss"] != masked["class_loss"]
    rise = 5 * (1 - np.exp(-5)) * start["factorization_loss"]
    assert ramped["loss"] - start["loss"] == pytest.approx(rise)


@pytest.mark.parametrize("name", ["FDA", "PASTA", "HybridAugment", "AFA", "CIRL"])
@pytest.mark.slow
def test_each_trains_a_transformer_and_stores_only_its_network(call, tmp_path, name):
    hparams = {"backbone": "test_vit", "pretrained": False, "image_size": 32, "batch_size": 4}
    hparams |= {"probe_steps": 1, "swad": True}
    flags = "--plugin", PLUGIN, "--dataset", "Tiny", "--algorithm", name, "--steps", 3
    call("train", *flags, "--hparams", hparams, "--output_dir", tmp_path)
    assert np.isfinite(records(tmp_path)[-1]["loss"])
    assert {key.partition(".")[0] for key in weights(tmp_path)} == {"network"}


@pytest.mark.parametrize(("steps_per_epoch", "first_masked"), [(42, 252), (1200, 2501)])
def test_cirls_mask_starts_within_the_run(batch, steps_per_epoch, first_masked):
    algorithm, calls = build(CIRL, backbone="convnet"), []
    algorithm.steps_per_epoch, algorithm.steps_per_run = steps_per_epoch, 5001
    algorithm.masker.register_forward_hook(lambda *_: calls.append(algorithm.steps))
    algorithm.steps = first_masked - 1
    algorithm.update([batch])
    algorithm.update([batch])
    assert calls == [first_masked - 1, first_masked, first_masked]  # To learn, and then to mask.


@pytest.mark.parametrize(
    ("name", "dataset", "expected"),
    [
        ("PASTA", "PACS", {"pasta_alpha": 10, "pasta_beta": 0.5, "pasta_k": 1}),
        ("HybridAugment", "PACS", {"hybrid_prob": 0.6, "hybrid_apr_prob": 0.5, "hybrid_sigma": 1}),
        ("HybridAugment", "CIFAR10", {"hybrid_apr_prob": 0.6, "hybrid_sigma": 0.5}),
        ("MIRO", "PACS", {"miro_lambda": 0.01, "lr": 5e-5, "weight_decay": 0}),
        ("MIRO", "VLCS", {"miro_lambda": 0.01, "resnet_dropout": 0}),
        ("MIRO", "OfficeHome", {"miro_lambda": 0.1}),
    ],
)
def test_draw_0_is_the_authors_setting(name, dataset, expected):
    spec = RunSpec(dataset, name, (0,), "swad", {"swad": True})
    assert expected.items() <= Settings.of(spec, Site(".")).hparams.items()

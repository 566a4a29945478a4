import copy
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from dgfreq.algorithms import ERM
from dgfreq.errors import UserError
from dgfreq.networks import stem, weights_name, winograd
from dgfreq.networks.inference import evaluating


def network(backbone, size=32, classes=10, **hparams):
    hparams = {"backbone": backbone, "pretrained": False} | hparams
    return ERM((3, size, size), classes, 1, hparams).network


@pytest.mark.parametrize(
    ("backbone", "counts", "width", "shallow", "deep"),
    [
        ("convnet", {10: 115_146}, 256, (64, 4), (64, 2)),
        ("resnet20", {10: 269_722}, 64, (32, 16), (64, 8)),
        ("cifar_resnet18", {10: 11_173_962, 100: 11_220_132}, 512, (256, 8), (512, 4)),
        ("cifar_resnet50", {10: 23_520_842, 100: 23_705_252}, 2048, (1024, 8), (2048, 4)),
        ("wrn40_2", {10: 2_243_546, 100: 2_255_156}, 128, (64, 16), (128, 8)),
        ("densenet_bc100", {10: 769_162, 100: 800_032}, 342, (300, 16), (342, 8)),
        ("densenet40", {10: 1_059_298, 100: 1_100_428}, 456, (312, 16), (456, 8)),
        ("resnext29", {10: 6_807_882, 100: 6_900_132}, 1024, (512, 16), (1024, 8)),
        ("resnet18", {7: 11_180_103}, 512, (256, 14), (512, 7)),
        ("resnet50", {7: 23_522_375}, 2048, (1024, 14), (2048, 7)),
    ],
)
def test_sizes_and_folding(backbone, counts, width, shallow, deep):
    size = 224 if 7 in counts else 32
    for classes, count in counts.items():
        model = network(backbone, size, classes)
        assert sum(p.numel() for p in model.parameters()) == count
    images = torch.rand(2, 3, size, size)
    with torch.no_grad():
        features, maps = model.featurizer.with_stages(images)
        assert features.shape == (2, width)
        assert [tuple(m.shape[1:3]) for m in maps[-2:]] == [shallow, deep]
        with evaluating(model):
            folded = model(images)
        assert model.training
        # Relative to the whole, since an untrained DenseNet's logits run to tens of thousands.
        plain = model.eval()(images)
        assert (folded - plain).norm() < 1e-5 * plain.norm()


@pytest.mark.parametrize("chunk", [2**20, 2**10])
def test_resnet18_is_torchvisions_forwards_and_backwards(monkeypatch, chunk):
    from torchvision.models import resnet18

    monkeypatch.setattr(stem, "_CHUNK_VALUES", chunk)
    ours, theirs = network("resnet18", 64, normalization="none").double(), resnet18().double()
    theirs.fc = torch.nn.Identity()
    theirs.load_state_dict(ours.featurizer.backbone.body.state_dict())
    images = torch.rand(4, 3, 64, 64, dtype=torch.float64, requires_grad=True)
    outputs = ours.featurizer(images), theirs(images)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(out.square().sum(), images) for out in outputs))


@pytest.mark.parametrize(
    "backbone", ["test_convnext", "test_efficientnet", "test_vit", "swin_tiny_patch4_window7_224"]
)
def test_timm_networks_expose_maps(backbone):
    featurizer = network(backbone, 64).featurizer
    maps = featurizer.with_stages(torch.rand(2, 3, 64, 64))[1]
    assert [m.shape[1] for m in maps] == featurizer.backbone.stage_channels
    assert all(m.shape[2] == m.shape[3] for m in maps)


def test_the_papers_weights_are_the_default():
    names = [weights_name(name, True) for name in ("resnet18", "resnet50", "resnet50.ram_in1k")]
    assert names == ["resnet18.tv_in1k", "resnet50.tv_in1k", "resnet50.ram_in1k"]
    with pytest.raises(UserError, match="resnet18.tv_in1k"):
        weights_name("resnet18.tv_in1", True)


def test_frozen_batch_norm_keeps_its_statistics():
    model = network("resnet20", freeze_bn=True).train()
    before = [b.clone() for b in model.buffers()]
    model(torch.rand(4, 3, 32, 32))
    assert_close(list(model.buffers()), before)


@pytest.mark.parametrize(("count", "height", "width"), [(1, 4, 4), (3, 7, 10), (30, 14, 14)])
def test_winograd_gives_the_direct_sum_and_its_gradients(monkeypatch, count, height, width):
    monkeypatch.setattr(winograd, "PAYS", True)
    torch.manual_seed(count)
    fast = torch.nn.Conv2d(64, 72, 3, padding=1)
    exact = copy.deepcopy(fast).double()
    winograd.use_winograd(fast)
    maps, found = torch.randn(count, 64, height, width), []
    for layer in (fast, exact):
        inputs = maps.to(layer.weight.dtype, copy=True).requires_grad_()
        output = layer(inputs).tanh_()
        first = torch.autograd.grad(output.sum(), [inputs, *layer.parameters()], retain_graph=True)
        (again,) = torch.autograd.grad(output.sum(), inputs, create_graph=True)
        found.append([output, *first, *torch.autograd.grad(again.square().sum(), layer.weight)])
    assert isinstance(fast, winograd.WinogradConv2d)
    for ours, reference in zip(*found, strict=True):
        assert (ours - reference).norm() < 1e-5 * reference.norm()


@pytest.mark.parametrize("kind", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(5, 8, 9, 12), (2, 3, 190, 181)])
def test_the_pooled_batch_norm_is_torchs_two_layers(monkeypatch, kind, shape):
    monkeypatch.setattr(stem, "_CHUNK_VALUES", 2000)
    torch.manual_seed(0)
    norm = torch.nn.BatchNorm2d(shape[1]).to(torch.promote_types(kind, torch.float32))
    with torch.no_grad():
        norm.weight.normal_()[:2] = torch.tensor([0, -1])  # Pooling then ties, or takes the least.
        norm.bias.normal_()
    parts = SimpleNamespace(bn1=norm, act1=torch.nn.ReLU(), maxpool=torch.nn.MaxPool2d(3, 2, 1))
    plain = copy.deepcopy(torch.nn.Sequential(*vars(parts).values()))
    stem.streamline(parts)
    maps = (3 * torch.randn(shape) + 2).to(kind, memory_format=torch.channels_last)
    found = []
    for layers in (torch.nn.Sequential(*vars(parts).values()), plain):
        inputs = [maps.requires_grad_(), *layers.parameters()]
        output = layers(maps)
        first = torch.autograd.grad(output.sin().sum(), inputs, retain_graph=True)
        (again,) = torch.autograd.grad(output.sin().sum(), maps, create_graph=True)
        second = torch.autograd.grad(again.square().sum(), inputs)
        found.append([output, *first, *second, *layers.buffers(), layers.eval()(maps)])
    for ours, reference in zip(*found, strict=True):
        error = (ours - reference).double().norm()
        assert error <= (1e-3 if kind == torch.bfloat16 else 2e-5) * reference.double().norm()
    assert "NormPool" in parts.bn1.train()(maps).grad_fn.name()

import pytest
import torch
from torch.testing import assert_close

from dgfreq.algorithms import ERM
from dgfreq.errors import UserError
from dgfreq.networks import architecture_named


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
def test_sizes(backbone, counts, width, shallow, deep):
    size = 224 if 7 in counts else 32
    for classes, count in counts.items():
        model = network(backbone, size, classes)
        assert sum(p.numel() for p in model.parameters()) == count
    images = torch.rand(2, 3, size, size)
    with torch.no_grad():
        features, maps = model.featurizer.with_stages(images)
        assert features.shape == (2, width)
        assert [tuple(m.shape[1:3]) for m in maps[-2:]] == [shallow, deep]


def test_resnet18_is_torchvisions_forwards_and_backwards():
    from torchvision.models import resnet18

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
    names = [
        architecture_named(name, True).weights
        for name in ("resnet18", "resnet50", "resnet50.ram_in1k")
    ]
    assert names == ["resnet18.tv_in1k", "resnet50.tv_in1k", "resnet50.ram_in1k"]
    with pytest.raises(UserError, match="resnet18.tv_in1k"):
        architecture_named("resnet18.tv_in1", True)


def test_frozen_batch_norm_keeps_its_statistics():
    model = network("resnet20", freeze_bn=True).train()
    before = [b.clone() for b in model.buffers()]
    model(torch.rand(4, 3, 32, 32))
    assert_close(list(model.buffers()), before)

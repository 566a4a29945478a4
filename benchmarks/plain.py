"""Baselines in plain PyTorch, for peers that do not run with today's libraries."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

from benchmarks.harness import Work


class Mapped(Dataset):
    def __init__(self, items: Sequence[Any], function: Callable[[Any], Any]) -> None:
        self.items, self.function = items, function

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.function(self.items[index]), index % 7


class Classifier(nn.Module):
    """The Digits ConvNet or a ResNet-18. It returns the logits and the last two stages."""

    def __init__(self, name: str) -> None:
        super().__init__()
        if name == "convnet":
            convolutions = (nn.Conv2d(width, 64, 3, padding=1) for width in (3, 64, 64, 64))
            blocks = [nn.Sequential(c, nn.ReLU(), nn.MaxPool2d(2)) for c in convolutions]
            self.early, self.late = nn.Sequential(*blocks[:3]), blocks[3]
            self.head, self.channels = nn.Sequential(nn.Flatten(), nn.Linear(256, 10)), 128
            return
        resnet = torchvision.models.resnet18(num_classes=10)
        if name == "cifar_resnet18":
            resnet.conv1, resnet.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
        self.early, self.late = nn.Sequential(*list(resnet.children())[:7]), resnet.layer4
        self.head, self.channels = nn.Sequential(resnet.avgpool, nn.Flatten(), resnet.fc), 768

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        deep = self.late(shallow := self.early(images))
        return self.head(deep), shallow, deep


def patch_nce(queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
    """With the whole P x P matrix of every image."""
    logits = queries @ keys.mT / temperature
    targets = torch.arange(logits.shape[1], device=logits.device).repeat(len(logits))
    return F.cross_entropy(logits.flatten(0, 1), targets)


def _patches(head: nn.Module, shallow: Tensor, deep: Tensor) -> Tensor:
    both = torch.cat([shallow, F.interpolate(deep, shallow.shape[2:], mode="bilinear")], dim=1)
    return F.normalize(head(both.flatten(2).mT), dim=2)


def loop(algorithm: str, backbone: str, data: Mapped, batch: int, steps: int, device: str) -> Work:
    """ERM, FACT or PhaMa. An item is a stack of views: for the last two, originals then mixes."""
    model = Classifier(backbone)
    head = nn.Sequential(nn.Linear(model.channels, 256), nn.ReLU(), nn.Linear(256, 256))
    student = nn.ModuleList([model, head]).to(device)
    teacher = copy.deepcopy(student).requires_grad_(False)
    optimizer = torch.optim.SGD(student.parameters(), 0.001, 0.9, weight_decay=5e-4)
    sampler = RandomSampler(data, replacement=True, num_samples=10**8)
    # Workers would load ahead while the other side is timed, so on a CPU loading is done in line.
    batches = iter(DataLoader(data, batch, sampler=sampler, num_workers=4 * (device == "cuda")))

    def work() -> None:
        for views, labels in itertools.islice(batches, steps):
            images = views.to(device).transpose(0, 1).flatten(0, 1)
            logits, *maps = model(images)
            loss = F.cross_entropy(logits, labels.to(device).repeat(views.shape[1]))
            if algorithm != "ERM":
                with torch.no_grad():
                    targets, *keys = (t.roll(len(t) // 2, 0) for t in teacher[0](images))
                if algorithm == "FACT":
                    pair = (logits / 10).log_softmax(1), (targets / 10).softmax(1)
                    loss = loss + 4 * F.kl_div(*pair, reduction="batchmean")
                else:
                    loss = loss + patch_nce(
                        _patches(head, *maps), _patches(teacher[1], *keys), 0.07
                    )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()
            if algorithm != "ERM":
                for mean, other in zip(teacher.parameters(), student.parameters(), strict=True):
                    mean.lerp_(other.detach(), 0.0005)

    return work

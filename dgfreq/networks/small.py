"""Networks for digits: Dassl's ConvNet, and the two that DomainBed uses at 28 and 32 px."""

from collections import OrderedDict

from torch import Tensor, nn

from dgfreq.networks.backbone import Backbone


def global_pool() -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def staged(stem: nn.Module, stages: list[nn.Module], head: nn.Module) -> Backbone:
    """A backbone that runs `stem`, `stages` and `head` in turn."""
    named = {f"stage{number}": stage for number, stage in enumerate(stages, start=1)}
    body = nn.Sequential(OrderedDict({"stem": stem, **named, "head": head}))
    return Backbone(body, stages=list(named))


def kaiming(module: nn.Module, mode: str) -> None:
    """Kaiming-normal convolutions with zero biases."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode=mode, nonlinearity="relu")  # type: ignore[arg-type]
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def convnet(channels: int, width: int = 64) -> Backbone:
    # Pooling before ReLU gives the same values as after it, and leaves a quarter of the work.
    stages: list[nn.Module] = [
        nn.Sequential(nn.Conv2d(before, width, 3, padding=1), nn.MaxPool2d(2), nn.ReLU(True))
        for before in (channels, width, width, width)
    ]
    backbone = staged(nn.Identity(), stages, nn.Flatten())
    kaiming(backbone, "fan_in")
    return backbone


def mnist_cnn(channels: int) -> Backbone:
    stages: list[nn.Module] = [
        nn.Sequential(nn.Conv2d(a, b, 3, stride, 1), nn.ReLU(inplace=True), nn.GroupNorm(8, b))
        for a, b, stride in ((channels, 64, 1), (64, 128, 2), (128, 128, 1), (128, 128, 1))
    ]
    return staged(nn.Identity(), stages, global_pool())


class Residual(nn.Module):
    """`main(x) + shortcut(x)`, then a ReLU if `relu`."""

    def __init__(self, main: nn.Module, shortcut: nn.Module | None, relu: bool = False) -> None:
        super().__init__()
        self.main, self.shortcut, self.relu = main, shortcut or nn.Identity(), relu

    def forward(self, maps: Tensor) -> Tensor:
        total = self.main(maps) + self.shortcut(maps)
        return total.relu_() if self.relu else total


def wrn16_2(channels: int) -> Backbone:
    """DomainBed's variant: biases, the stride on the second convolution, a raw shortcut."""

    def block(a: int, b: int, stride: int) -> nn.Module:
        main = nn.Sequential(
            *(nn.BatchNorm2d(a), nn.ReLU(inplace=True), nn.Conv2d(a, b, 3, padding=1)),
            *(nn.BatchNorm2d(b), nn.ReLU(inplace=True), nn.Conv2d(b, b, 3, stride, 1)),
        )
        return Residual(main, nn.Conv2d(a, b, 1, stride) if a != b else None)

    stages = [
        nn.Sequential(block(a, b, stride), block(b, b, 1))
        for a, b, stride in ((16, 32, 1), (32, 64, 2), (64, 128, 2))
    ]
    stages[-1].extend([nn.BatchNorm2d(128, momentum=0.9), nn.ReLU(inplace=True)])
    return staged(nn.Conv2d(channels, 16, 3, padding=1), list(stages), global_pool())

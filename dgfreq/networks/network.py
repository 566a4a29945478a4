"""The classifier that every algorithm trains: pixels in [0, 1] to logits."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dgfreq.errors import UserError
from dgfreq.networks.adapters import add_lora, text_head
from dgfreq.networks.catalogue import architecture_named
from dgfreq.networks.weights import normalization_given
from dgfreq.protocols.inputs import Normalization

BatchNorm = nn.modules.batchnorm._BatchNorm


def normalization_of(hparams: Mapping[str, Any]) -> Normalization:
    given = normalization_given(hparams)
    return given or architecture_named(hparams["backbone"], hparams["pretrained"]).normalization


class Normalize(nn.Module):
    """Per-channel standardisation. Channels beyond the third (ARM's context) pass unchanged."""

    mean: Tensor
    std: Tensor

    def __init__(self, normalization: Normalization, channels: int = 3) -> None:
        super().__init__()
        for key, values, rest in zip(("mean", "std"), normalization, (0, 1), strict=True):
            per_channel = torch.tensor([*values, *[rest] * channels][:channels])
            self.register_buffer(key, per_channel[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean).div_(self.std)

    def invert(self, normalised: Tensor) -> Tensor:
        return (normalised * self.std).add_(self.mean)


def _memory_format(backbone: nn.Module) -> torch.memory_format:
    """Channels-last is faster. But on a CPU, torch 2.14 then corrupts memory in the backward pass
    of a strided 1x1 convolution with few inputs, which RepVGG and MobileOne begin with."""
    for layer in backbone.modules():
        is_pointwise = isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1)
        if is_pointwise and layer.stride != (1, 1) and layer.in_channels < 16:  # type: ignore[operator]
            return torch.contiguous_format
    return torch.channels_last


class Featurizer(nn.Module):
    """Normalisation, backbone and dropout. It takes and returns float32 whatever its precision.

    Attributes:
        bf16: run the backbone in bfloat16, with the weights kept in float32.
    """

    def __init__(self, input_shape: Sequence[int], hparams: Mapping[str, Any]) -> None:
        super().__init__()
        architecture = architecture_named(hparams["backbone"], hparams["pretrained"])
        self.normalize = Normalize(normalization_of(hparams), input_shape[0])
        # A head from text compares unit vectors in the space that images and text share.
        self.unit_length = hparams.get("head_init") == "text"
        if not (make := architecture.make_with_head if self.unit_length else architecture.make):
            raise UserError(
                f'"head_init": "text" needs a CLIP backbone, not {hparams["backbone"]}.'
            )
        self.backbone = make(input_shape, **hparams.get("backbone_arguments", {}))
        self.backbone.measure(hparams["backbone"], input_shape)
        if hparams.get("trainable") == "lora":
            add_lora(self.backbone, hparams["lora_rank"])
        self.memory_format = _memory_format(self.backbone)
        self.backbone.to(memory_format=self.memory_format)  # type: ignore[call-overload]
        self.dropout = nn.Dropout(hparams["resnet_dropout"])
        self.n_outputs = self.backbone.n_outputs
        self.freeze_bn = hparams["freeze_bn"]
        self.bf16 = False
        self.train()

    def autocast(self, like: Tensor) -> torch.autocast:
        return torch.autocast(like.device.type, torch.bfloat16, enabled=self.bf16)

    def forward(self, images: Tensor) -> Tensor:
        kind = torch.bfloat16 if self.bf16 else images.dtype
        inputs = self.normalize(images).to(kind, memory_format=self.memory_format)
        with self.autocast(images):
            features = self.backbone(inputs)
        features = features.to(images.dtype)
        return self.dropout(F.normalize(features, dim=1) if self.unit_length else features)

    def with_stages(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The penultimate vector, and each stage's (B, C, H, W) output, which may be bfloat16."""
        with self.backbone.tapped() as outputs:
            features = self(images)
        return features, [self.backbone.as_map(output) for output in outputs]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.freeze_bn:
            for module in self.modules():
                if isinstance(module, BatchNorm):
                    module.eval()
        return self


def _classifier(width: int, num_classes: int, hparams: Mapping[str, Any]) -> nn.Module:
    if hparams["nonlinear_classifier"]:
        return nn.Sequential(
            *(nn.Linear(width, width // 2), nn.ReLU()),
            *(nn.Linear(width // 2, width // 4), nn.ReLU()),
            nn.Linear(width // 4, num_classes),
        )
    layer = nn.Linear(width, num_classes)
    architecture = architecture_named(hparams["backbone"], hparams["pretrained"])
    architecture.init_head(layer)
    if hparams.get("head_init") == "text" and architecture.weights:
        rows = text_head(architecture.hub_id, hparams["head_prompt"], hparams["class_names"])
        layer.load_state_dict({"weight": rows, "bias": torch.zeros(num_classes)})
    return layer


class Network(nn.Module):
    """(B, C, H, W) images in [0, 1] to (B, classes) logits."""

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, hparams: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.input_shape, self.num_classes, self.hparams = tuple(input_shape), num_classes, hparams
        self.featurizer = Featurizer(input_shape, hparams)
        self.classifier = _classifier(self.featurizer.n_outputs, num_classes, hparams)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.featurizer(images))

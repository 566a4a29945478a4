"""Backbones by name: ours, timm's, and those whose weights a user brings."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from dgfreq.errors import UserError, suggest
from dgfreq.networks import cifar, small, weights
from dgfreq.networks.backbone import Backbone
from dgfreq.protocols.inputs import NORMALIZATIONS, Normalization

# For these names timm defaults to newer weights than torchvision's, which the papers use.
_PAPER_WEIGHTS = {"resnet18": "resnet18.tv_in1k", "resnet50": "resnet50.tv_in1k"}
_HUB_FILES = ("model.safetensors", "open_clip_model.safetensors", "pytorch_model.bin")


@dataclasses.dataclass(frozen=True)
class Architecture:
    """All that is known of a backbone before it is built.

    Attributes:
        make: from the input's (C, H, W) to the backbone.
        make_with_head: likewise, with the last layer of its weights. CLIP's leads to text's space.
        hub_id: the repository of its weights, which for CLIP has the text tower too.
        weights: timm's full name for the weights that it starts from, or None for random ones.
            For a user's, the architecture's name, "@" and a hash of their content.
        arguments: those of timm's constructor that came with a user's weights.
        normalization: the mean and deviation that those weights were trained with.
        init_head: initialises the linear classifier as the network's authors do.
        domainbed_dropout: whether DomainBed applies `resnet_dropout` to it.
        replayable: whether its forward pass is known to work in a CUDA graph.
        definition: the function by which timm knows it, which may be a user's.
    """

    make: Callable[..., Backbone]
    weights: str | None = None
    normalization: Normalization = NORMALIZATIONS["imagenet"]
    init_head: Callable[[nn.Linear], Any] = lambda head: None
    domainbed_dropout: bool = True
    replayable: bool = True
    definition: Any = None
    make_with_head: Callable[..., Backbone] | None = None
    hub_id: str = ""
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)


def _zero_bias(head: nn.Linear) -> None:
    nn.init.zeros_(head.bias)


def _kaiming_head(head: nn.Linear) -> None:
    nn.init.zeros_(head.bias)
    nn.init.kaiming_normal_(head.weight)


def _ours(from_channels: Callable[[int], Backbone], **properties: Any) -> Architecture:
    return Architecture(lambda input_shape: from_channels(input_shape[0]), **properties)


BUILT_IN_BACKBONES = {
    "convnet": _ours(small.convnet),
    "convnet32": _ours(functools.partial(small.convnet, width=32)),
    "mnist_cnn": _ours(small.mnist_cnn, domainbed_dropout=False),
    "wrn16_2": _ours(small.wrn16_2, domainbed_dropout=False),
    "resnet20": _ours(cifar.resnet20),
    "cifar_resnet18": _ours(cifar.resnet18),
    "cifar_resnet50": _ours(cifar.resnet50),
    "wrn40_2": _ours(cifar.wrn40_2, init_head=_zero_bias),
    "densenet_bc100": _ours(cifar.densenet_bc100, init_head=_zero_bias),
    "densenet40": _ours(cifar.densenet40, init_head=_zero_bias),
    "resnext29": _ours(cifar.resnext29, init_head=_kaiming_head),
}


def _weights_name(name: str) -> str:
    import timm

    name = _PAPER_WEIGHTS.get(name, name)
    family = name.partition(".")[0]
    known = timm.list_pretrained(f"{family}.*")
    if not known and timm.is_model_pretrained(name):
        return name  # A plugin's model, whose weights have no tag.
    if "." not in name and known:
        name = f"{name}.{timm.get_pretrained_cfg_value(name, 'tag')}"
    if name not in known:
        hint = suggest(name, known) if known else 'Set "pretrained": false.'
        raise UserError(f"timm has no weights named {name!r}. {hint}")
    # timm also lists some CLIP weights under an activation that they were not trained with.
    if "QuickGELU" in str(timm.get_pretrained_cfg_value(name, "notes")):
        native = name.replace("_clip_", "_clip_quickgelu_")
        return native if timm.list_pretrained(native) else name
    return name


def _weights_file(config: Any) -> Path:
    from timm.models._hub import download_cached_file

    if config.hf_hub_id:
        files = [config.hf_hub_filename] if config.hf_hub_filename else _HUB_FILES
        return weights.hub_file(config.hf_hub_id, files)
    download = functools.partial(download_cached_file, config.url, check_hash=False, progress=False)
    return weights.fetched(f"from {config.url}", [download])


def _timm_backbone(
    name: str, pretrained: bool, num_classes: int, input_shape: Sequence[int], **arguments: Any
) -> Backbone:
    import timm

    config: Any = arguments.get("pretrained_cfg") or timm.get_pretrained_cfg(name)
    arguments |= {"in_chans": input_shape[0], "num_classes": num_classes}
    if pretrained and not (config.file or config.state_dict):
        # Only the files at a plain URL are in their authors' own formats.
        custom = config.custom_load and not config.hf_hub_id
        file = str(_weights_file(config))
        arguments["pretrained_cfg_overlay"] = {"file": file, "custom_load": custom}
    if "img_size" in arguments or (config and config.fixed_input_size):
        arguments["img_size"] = input_shape[1]
    return as_backbone(timm.create_model(name, pretrained, **arguments))


def _from_timm_folder(stored: weights.StoredBackbone, input_shape: Sequence[int]) -> Backbone:
    """timm adapts the weights to the input's size and channels."""
    from timm.models import PretrainedCfg

    kept = ("first_conv", "classifier", "num_classes", "fixed_input_size", "input_size")
    config = PretrainedCfg(**{k: v for k, v in (stored.timm_config or {}).items() if k in kept})
    config.state_dict = stored.weights
    arguments = {k: v for k, v in stored.arguments.items() if k != "num_classes"}
    backbone = _timm_backbone(stored.name, True, 0, input_shape, pretrained_cfg=config, **arguments)
    # timm would leave these at random values, without a word.
    if missing := [k for k, _ in backbone.body.named_parameters() if k not in stored.weights]:
        raise RuntimeError(f"They lack {', '.join(missing)}")
    return backbone


def _stored_backbone(files: Sequence[Path], input_shape: Sequence[int]) -> Backbone:
    stored = weights.read_backbone(files)
    try:
        if stored.timm_config:
            return _from_timm_folder(stored, input_shape)
        backbone = architecture_named(stored.name, False).make(input_shape, **stored.arguments)
        backbone.load_state_dict(stored.weights)
        return backbone
    except RuntimeError as error:
        raise UserError(
            f"The weights in {files[0]} do not fit {stored.name} at {input_shape[1]} px. "
            f"{' '.join(str(error).split())[:300]}"
        ) from None


def as_backbone(body: Any) -> Backbone:
    """A timm model, with its stages."""
    import timm

    stages = [entry["module"] for entry in getattr(body, "feature_info", ())][-4:]
    stem = ("conv1", "maxpool") if isinstance(body, timm.models.ResNet) else ()
    return Backbone(body, stages, stem)


def architecture_named(name: str, pretrained: bool) -> Architecture:
    if name.partition(":")[0] not in weights.SOURCES:
        return _catalogued(name, pretrained)
    if not pretrained:
        raise UserError(f'The backbone {name!r} names weights. Set "pretrained": true.')
    files = tuple(weights.files_of(name))
    stamps = tuple((stat.st_ctime_ns, stat.st_size) for stat in map(Path.stat, files))
    return _brought(files, stamps)


@functools.cache
def _brought(files: tuple[Path, ...], stamps: object) -> Architecture:
    """The files are read again when their `stamps` change."""
    stored = weights.read_backbone(files)
    plain = _catalogued(stored.name, False)
    return dataclasses.replace(
        plain,
        make=functools.partial(_stored_backbone, files),
        make_with_head=None,
        weights=f"{stored.name}@{weights.content_hash(stored)}",
        normalization=stored.normalization or plain.normalization,
        arguments=stored.arguments,
    )


@functools.cache
def _catalogued(name: str, pretrained: bool) -> Architecture:
    if name in BUILT_IN_BACKBONES:
        if pretrained:
            raise UserError(f'The backbone {name!r} has no weights. Set "pretrained": false.')
        return BUILT_IN_BACKBONES[name]
    import timm

    if not timm.is_model(name):
        hint = suggest(name, [*BUILT_IN_BACKBONES, *timm.list_models()])
        hint = (
            hint
            if len(hint) < 200
            else f"Use a timm name or one of {', '.join(BUILT_IN_BACKBONES)}."
        )
        raise UserError(f"Unknown backbone {name!r}. {hint}")
    if pretrained:
        name = _weights_name(name)
    family = name.partition(".")[0]
    name = name if timm.list_pretrained(name) or pretrained else family
    config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    start = name if pretrained else None
    if pretrained and config.file:  # A model that a plugin has registered.
        start = f"{name}@{hashlib.sha256(Path(config.file).read_bytes()).hexdigest()[:12]}"
    return Architecture(
        make=functools.partial(_timm_backbone, name, pretrained, 0),
        make_with_head=functools.partial(_timm_backbone, name, pretrained, config.num_classes),
        hub_id=config.hf_hub_id or "",
        weights=start,
        normalization=(tuple(config.mean), tuple(config.std)),
        replayable=family in ("resnet18", "resnet34", "resnet50", "resnet101"),
        definition=timm.model_entrypoint(family),
    )

"""Backbones by name: ours, and timm's with their pretrained weights."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from dgfreq.errors import UserError, suggest
from dgfreq.networks import cifar, small
from dgfreq.networks.backbone import Backbone
from dgfreq.protocols.inputs import NORMALIZATIONS, Normalization

# For these names timm defaults to newer weights than torchvision's, which the papers use.
_PAPER_WEIGHTS = {"resnet18": "resnet18.tv_in1k", "resnet50": "resnet50.tv_in1k"}
_HUB_FILES = ("model.safetensors", "open_clip_model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Architecture:
    """All that is known of a backbone before it is built.

    Attributes:
        make: from the input's (C, H, W) to the backbone.
        make_with_head: likewise, with the last layer of its weights. CLIP's leads to text's space.
        hub_id: the repository of its weights, which for CLIP has the text tower too.
        weights: timm's full name for the weights that it starts from, or None for random ones.
        normalization: the mean and deviation that those weights were trained with.
        init_head: initialises the linear classifier as the network's authors do.
        domainbed_dropout: whether DomainBed applies `resnet_dropout` to it.
        replayable: whether its forward pass is known to work in a CUDA graph.
        definition: the function by which timm knows it, which may be a user's.
    """

    make: Callable[[Sequence[int]], Backbone]
    weights: str | None = None
    normalization: Normalization = NORMALIZATIONS["imagenet"]
    init_head: Callable[[nn.Linear], Any] = lambda head: None
    domainbed_dropout: bool = True
    replayable: bool = True
    definition: Any = None
    make_with_head: Callable[[Sequence[int]], Backbone] | None = None
    hub_id: str = ""


def _zero_bias(head: nn.Linear) -> None:
    nn.init.zeros_(head.bias)


def _kaiming_head(head: nn.Linear) -> None:
    nn.init.zeros_(head.bias)
    nn.init.kaiming_normal_(head.weight)


def _own(from_channels: Callable[[int], Backbone], **properties: Any) -> Architecture:
    return Architecture(lambda input_shape: from_channels(input_shape[0]), **properties)


OWN_BACKBONES = {
    "convnet": _own(small.convnet),
    "mnist_cnn": _own(small.mnist_cnn, domainbed_dropout=False),
    "wrn16_2": _own(small.wrn16_2, domainbed_dropout=False),
    "resnet20": _own(cifar.resnet20),
    "cifar_resnet18": _own(cifar.resnet18),
    "cifar_resnet50": _own(cifar.resnet50),
    "wrn40_2": _own(cifar.wrn40_2, init_head=_zero_bias),
    "densenet_bc100": _own(cifar.densenet_bc100, init_head=_zero_bias),
    "densenet40": _own(cifar.densenet40, init_head=_zero_bias),
    "resnext29": _own(cifar.resnext29, init_head=_kaiming_head),
}


def _weights_name(name: str) -> str:
    import timm

    name = _PAPER_WEIGHTS.get(name, name)
    known = timm.list_pretrained(f"{name.partition('.')[0]}.*")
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


def _weights_file(weights: str, config: Any) -> str:
    """The weights on disk. A copy that is there already spares jobs the network."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from timm.models._hub import download_cached_file

    repository, _, revision = (config.hf_hub_id or "").partition("@")
    files = [config.hf_hub_filename] if config.hf_hub_filename else _HUB_FILES
    fetchers: list[Callable[[], Any]] = [
        functools.partial(fetch, repository, file, revision=revision or None)
        for fetch in (try_to_load_from_cache, hf_hub_download)
        for file in files
    ]
    if not repository:
        fetchers = [lambda: download_cached_file(config.url, check_hash=False, progress=False)]
    errors = []
    for fetcher in fetchers:
        try:
            if isinstance(path := fetcher(), str):
                return path
        except Exception as error:  # The hub client raises its HTTP library's errors too.
            errors.append(error)
    raise UserError(
        f"Cannot fetch the weights {weights!r} from {repository or config.url}: {errors[0]}\n"
        "Run this once on a machine with internet access and the same HF_HOME and TORCH_HOME."
    )


def _timm_backbone(
    name: str, pretrained: bool, num_classes: int, input_shape: Sequence[int]
) -> Backbone:
    import timm

    config: Any = timm.get_pretrained_cfg(name)
    settings: dict[str, Any] = {"in_chans": input_shape[0], "num_classes": num_classes}
    if pretrained and not config.file:
        # Only the files at a plain URL are in their authors' own formats.
        custom = config.custom_load and not config.hf_hub_id
        file = _weights_file(name, config)
        settings["pretrained_cfg_overlay"] = {"file": file, "custom_load": custom}
    if config and config.fixed_input_size:
        settings["img_size"] = input_shape[1]
    return as_backbone(timm.create_model(name, pretrained, **settings))


def as_backbone(body: Any) -> Backbone:
    """A timm model, with its stages."""
    import timm

    stages = [entry["module"] for entry in getattr(body, "feature_info", ())][-4:]
    stem = ("conv1", "maxpool") if isinstance(body, timm.models.ResNet) else ()
    return Backbone(body, stages, stem)


@functools.cache
def architecture_named(name: str, pretrained: bool) -> Architecture:
    if name in OWN_BACKBONES:
        if pretrained:
            raise UserError(f'The backbone {name!r} has no weights. Set "pretrained": false.')
        return OWN_BACKBONES[name]
    import timm

    if not timm.is_model(name):
        hint = suggest(name, [*OWN_BACKBONES, *timm.list_models()])
        hint = hint if len(hint) < 200 else f"Use a timm name or one of {', '.join(OWN_BACKBONES)}."
        raise UserError(f"Unknown backbone {name!r}. {hint}")
    if pretrained:
        name = _weights_name(name)
    family = name.partition(".")[0]
    name = name if timm.list_pretrained(name) or pretrained else family
    config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    return Architecture(
        make=functools.partial(_timm_backbone, name, pretrained, 0),
        make_with_head=functools.partial(_timm_backbone, name, pretrained, config.num_classes),
        hub_id=config.hf_hub_id or "",
        weights=name if pretrained else None,
        normalization=(tuple(config.mean), tuple(config.std)),
        replayable=family in ("resnet18", "resnet34", "resnet50", "resnet101"),
        definition=timm.model_entrypoint(family),
    )

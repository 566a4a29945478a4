"""Backbones by name: ours, and timm's with their pretrained weights."""

from collections.abc import Callable, Sequence
from typing import Any

from dgfreq.errors import UserError, suggest
from dgfreq.networks import cifar, small
from dgfreq.networks.backbone import Backbone, GlobalPool
from dgfreq.networks.stem import streamline

OWN_BACKBONES: dict[str, Callable[[int], Backbone]] = {
    "convnet": small.convnet,
    "mnist_cnn": small.mnist_cnn,
    "wrn16_2": small.wrn16_2,
    "resnet20": cifar.resnet20,
    "cifar_resnet18": cifar.resnet18,
    "cifar_resnet50": cifar.resnet50,
    "wrn40_2": cifar.wrn40_2,
    "densenet_bc100": cifar.densenet_bc100,
    "densenet40": cifar.densenet40,
    "resnext29": cifar.resnext29,
}
# For these names timm defaults to newer weights than torchvision's, which the papers use.
_PAPER_WEIGHTS = {"resnet18": "resnet18.tv_in1k", "resnet50": "resnet50.tv_in1k"}


def weights_name(name: str, pretrained: bool) -> str | None:
    """timm's full name for the weights that a backbone starts from, or None for random ones."""
    if name in OWN_BACKBONES:
        if pretrained:
            raise UserError(f'The backbone {name!r} has no weights. Set "pretrained": false.')
        return None
    import timm

    if not timm.is_model(name):
        known = [*OWN_BACKBONES, *timm.list_models()]
        hint = suggest(name, known)
        hint = hint if len(hint) < 200 else f"Use a timm name or one of {', '.join(OWN_BACKBONES)}."
        raise UserError(f"Unknown backbone {name!r}. {hint}")
    if not pretrained:
        return None
    name = _PAPER_WEIGHTS.get(name, name)
    architecture = name.partition(".")[0]
    known = timm.list_pretrained(f"{architecture}.*")
    if "." not in name and known:
        name = f"{name}.{timm.get_pretrained_cfg(name).tag}"  # type: ignore[union-attr]
    if name not in known:
        hint = suggest(name, known) if known else 'Set "pretrained": false.'
        raise UserError(f"timm has no weights named {name!r}. {hint}")
    return name


def _local_weights(weights: str) -> dict[str, Any]:
    """timm's setting for weights that are on disk already, which spares jobs the network."""
    import timm
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    hub_id = str(timm.get_pretrained_cfg_value(weights, "hf_hub_id"))
    cached = try_to_load_from_cache(hub_id, "model.safetensors")
    try:
        path = cached if isinstance(cached, str) else hf_hub_download(hub_id, "model.safetensors")
    except Exception as error:  # The hub client raises its HTTP library's errors too.
        raise UserError(
            f"Cannot fetch the weights {weights!r} from Hugging Face: {error}\n"
            "Run this once on a machine with internet access and the same HF_HOME."
        ) from None
    return {"file": path, "custom_load": False}


def _timm_backbone(name: str, weights: str | None, input_shape: Sequence[int]) -> Backbone:
    import timm

    architecture = name.partition(".")[0]
    settings: dict[str, Any] = {"in_chans": input_shape[0], "num_classes": 0}
    if weights:
        settings |= {"pretrained": True, "pretrained_cfg_overlay": _local_weights(weights)}
    if timm.get_pretrained_cfg_value(architecture, "fixed_input_size"):
        settings["img_size"] = input_shape[1]
    body: Any = timm.create_model(weights or architecture, **settings)
    stages = [entry["module"] for entry in getattr(body, "feature_info", ())][-4:]
    if len(stages) < 2:
        raise UserError(f"timm's {name!r} does not expose its stages. Choose another backbone.")
    if not isinstance(body, timm.models.ResNet):
        return Backbone(body, stages)
    streamline(body)
    body.global_pool = GlobalPool()  # type: ignore[assignment]
    return Backbone(body, stages, stem=("conv1", "maxpool"))


def build_backbone(name: str, input_shape: Sequence[int], pretrained: bool) -> Backbone:
    weights = weights_name(name, pretrained)
    if name in OWN_BACKBONES:
        backbone = OWN_BACKBONES[name](input_shape[0])
    else:
        backbone = _timm_backbone(name, weights, input_shape)
    backbone.measure(name, input_shape)
    return backbone

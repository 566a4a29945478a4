"""Writing a model as a folder that timm loads without dgfreq."""

import json
import tempfile
from pathlib import Path
from typing import Any

import timm
from safetensors.torch import save
from torch import Tensor, nn

from dgfreq.errors import UserError
from dgfreq.files import make_writable_folder
from dgfreq.inference.models import open_exported
from dgfreq.networks import Network, architecture_named
from dgfreq.training import reference
from dgfreq.training.ensemble import Ensemble

_FILES = ("model.safetensors", "config.json")


def _obstacle(model: nn.Module) -> str:
    """Why timm cannot express it, if that is so."""
    if isinstance(model, Ensemble):
        return "it is an ensemble. Export its members, or an average of their weights"
    if type(model) is not Network:
        return "it predicts with code of its own, and not with a plain network"
    name = model.hparams["backbone"]
    definition = architecture_named(name, False).definition
    if not (definition and definition.__module__.startswith("timm.")):
        return f"its backbone {name} is not one of timm's own"
    if not isinstance(model.classifier, nn.Linear):
        return "its classifier has several layers"
    if model.featurizer.unit_length:
        return "its head from text takes features of unit length"
    return ""


def _backbone_weights(body: nn.Module) -> dict[str, Tensor]:
    """The backbone's weights, with LoRA's updates added to the layers that they belong to."""
    for module in body.modules():
        if hasattr(module, "lora_A"):
            module.merge()  # type: ignore[operator]
    weights = body.state_dict()
    return {k.replace(".base_layer.", "."): v for k, v in weights.items() if ".lora_" not in k}


def _as_timm(model: Any, architecture: str, arguments: dict[str, Any]) -> nn.Module:
    whole: Any = timm.create_model(architecture, num_classes=model.num_classes, **arguments)
    whole.load_state_dict(_backbone_weights(model.featurizer.backbone.body), strict=False)
    # A distilled model has two heads and takes their mean, so both get ours.
    heads = whole.get_classifier()
    for head in heads if isinstance(heads, tuple) else [heads]:
        for layer in (m for m in head.modules() if isinstance(m, nn.Linear | nn.Conv2d)):
            if layer.weight.numel() == model.classifier.weight.numel() and layer.bias is not None:
                layer.weight.data = model.classifier.weight.data.view_as(layer.weight).clone()
                layer.bias.data = model.classifier.bias.data.clone()
    return whole


def _write(model: Any, classes: list[str], folder: Path) -> None:
    architecture = model.hparams["backbone"].partition(".")[0]
    known: Any = timm.get_pretrained_cfg(architecture) or timm.models.PretrainedCfg()
    arguments = model.hparams.get("backbone_arguments", {}) | {"in_chans": model.input_shape[0]}
    if known.fixed_input_size or "img_size" in arguments:
        arguments["img_size"] = model.input_shape[1]
    whole, normalize = _as_timm(model, architecture, arguments), model.featurizer.normalize
    preprocessing = {
        "input_size": list(model.input_shape),
        "mean": [round(value, 7) for value in normalize.mean.flatten().tolist()],
        "std": [round(value, 7) for value in normalize.std.flatten().tolist()],
        # The whole image is resized to a square, as in evaluation.
        "interpolation": "bilinear",
        "crop_pct": 1.0,
        "crop_mode": "squash",
    }
    kept = {key: getattr(known, key) for key in ("fixed_input_size", "first_conv", "classifier")}
    config = {
        "architecture": architecture,
        "num_classes": model.num_classes,
        "label_names": classes,
        "model_args": arguments,
        "pretrained_cfg": preprocessing | kept | {"num_classes": model.num_classes},
    }
    weights = {name: value.contiguous().clone() for name, value in whole.state_dict().items()}
    (folder / "model.safetensors").write_bytes(save(weights))  # So a full disk is an OSError.
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def check_exportable(model: nn.Module, folder: Path) -> None:
    if obstacle := _obstacle(model):
        raise UserError(f"timm cannot express this model: {obstacle}. `dgfreq.load` opens it.")
    if taken := [name for name in _FILES if (folder / name).exists()]:
        raise UserError(f"{folder} holds {taken[0]} already. Choose another --output_dir.")


def export(model: Any, classes: list[str], folder: Path) -> None:
    """The files appear only once timm has loaded them and given the model's own logits."""
    expected, is_new = reference.output_of(model, model.input_shape), not folder.exists()
    make_writable_folder(folder)
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
            _write(model, classes, Path(scratch))
            loaded = open_exported(Path(scratch))
            if expected is None or not reference.reproduces(loaded, model.input_shape, expected):
                raise UserError(
                    "timm cannot express this model: with timm's own head, it gives other logits. "
                    "`dgfreq.load` opens it."
                )
            for name in _FILES:
                Path(scratch, name).replace(folder / name)
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()

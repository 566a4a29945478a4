"""Weights on disk: timm's, and those that users bring as a timm folder or as one of their runs."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dgfreq.errors import UserError
from dgfreq.files import digest
from dgfreq.protocols.inputs import NORMALIZATIONS, Normalization

SOURCES = ("local-dir", "hf-hub", "run")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_IN_A_CHECKPOINT = "network.featurizer.backbone."


class StoredBackbone(NamedTuple):
    """A backbone as a file describes it.

    Attributes:
        arguments: those of timm's constructor.
        normalization: None if it is the usual one of that name.
        timm_config: how timm adapts the weights to another input. None for those of a run.
    """

    name: str
    arguments: dict[str, Any]
    normalization: Normalization | None
    timm_config: dict[str, Any] | None
    weights: dict[str, Tensor]


def fetched(what: str, fetchers: Sequence[Callable[[], Any]]) -> Path:
    """The first path that one of `fetchers` gives."""
    errors = []
    for fetcher in fetchers:
        try:
            if isinstance(path := fetcher(), str):
                return Path(path)
        except Exception as error:  # The hub client raises its HTTP library's errors too.
            errors.append(error)
    raise UserError(
        f"Cannot fetch the weights {what}: {errors[0]}\n"
        "Run this once on a machine with internet access and the same HF_HOME and TORCH_HOME."
    )


def hub_file(hub_id: str, files: Sequence[str]) -> Path:
    """The first of a repository's `files`. A copy that is on disk spares jobs the network."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, _, revision = hub_id.partition("@")
    fetchers = [
        functools.partial(fetch, repository, file, revision=revision or None)
        for fetch in (try_to_load_from_cache, hf_hub_download)
        for file in files
    ]
    return fetched(f"from {repository}", fetchers)


def files_of(backbone: str) -> list[Path]:
    """The weights that a name such as `local-dir:model` stands for, and then any description."""
    source, _, place = backbone.partition(":")
    if source == "hf-hub":
        return [hub_file(place, _WEIGHT_FILES), hub_file(place, ["config.json"])]
    path = Path(place).expanduser().absolute()
    if source == "run":
        files = [path / "selected.pt" if path.is_dir() else path]
    else:
        found = (path / name for name in _WEIGHT_FILES if (path / name).is_file())
        files = [next(found, path / _WEIGHT_FILES[0]), path / "config.json"]
    if missing := [file for file in files if not file.is_file()]:
        raise UserError(f"The backbone {backbone!r} needs {missing[0]}, which is not there.")
    return files


def read_backbone(files: Sequence[Path]) -> StoredBackbone:
    """What `files_of` found. No code in them is run."""
    from safetensors.torch import load_file

    try:
        is_safetensors = files[0].suffix == ".safetensors"
        stored = load_file(files[0]) if is_safetensors else _tensors_in(files[0])
        if len(files) == 1:
            return _of_run(stored, files[0])
        config = json.loads(files[1].read_bytes())
        about = config["pretrained_cfg"] | {"num_classes": config.get("num_classes", 0)}
        normalization = tuple(about["mean"]), tuple(about["std"])
        arguments = config.get("model_args") or {}
        return StoredBackbone(config["architecture"], arguments, normalization, about, stored)
    except UserError:
        raise
    except Exception as error:  # Of JSON, safetensors or torch's reader.
        kind = "a checkpoint of dgfreq's" if len(files) == 1 else "a model as timm saves it"
        raise UserError(f"{files[0]} is not part of {kind}: {error!r:.200}") from None


def _tensors_in(file: Path) -> Any:
    return torch.load(file, map_location="cpu", weights_only=True)


def _of_run(contents: dict[str, Any], file: Path) -> StoredBackbone:
    weights = {
        name.removeprefix(_IN_A_CHECKPOINT): value
        for name, value in contents.get("weights", {}).items()
        if name.startswith(_IN_A_CHECKPOINT)
    }
    if not weights:
        raise UserError(f"{file} does not hold one network of dgfreq's, so it has no backbone.")
    hparams = without_weights(contents)
    if hparams.get("trainable") == "lora":
        raise UserError(f"{file} has LoRA's layers. Export it, and give that as local-dir:FOLDER.")
    normalization = normalization_given(hparams)
    arguments = hparams.get("backbone_arguments", {})
    return StoredBackbone(hparams["backbone"], arguments, normalization, None, weights)


def normalization_given(hparams: Mapping[str, Any]) -> Normalization | None:
    """The mean and the deviation, unless they are left to the backbone."""
    given = hparams["normalization"]
    return NORMALIZATIONS.get(given) if isinstance(given, str) else given


def without_weights(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Hyperparameters that build a checkpoint's network without the weights that it began with."""
    start = checkpoint.get("pretrained_weights") or checkpoint["hparams"]["backbone"]
    plain = {"backbone": start.partition("@")[0], "pretrained": False}
    return checkpoint["hparams"] | plain | checkpoint.get("architecture", {})


def content_hash(stored: StoredBackbone) -> str:
    """The same wherever the weights lie, and however often they were saved."""
    values = hashlib.sha256()
    for name, weight in sorted(stored.weights.items()):
        values.update(name.encode() + weight.double().numpy().tobytes())
    return digest(stored.arguments, stored.normalization, values.hexdigest())[:12]

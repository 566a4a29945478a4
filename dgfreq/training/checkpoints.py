"""Saving and loading models. No file is ever opened with more than `weights_only=True`."""

import io
import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dgfreq.algorithms import Algorithm
from dgfreq.errors import UserError
from dgfreq.files import write_bytes
from dgfreq.networks import Network
from dgfreq.records import FORMAT_VERSION, RunFolder, check_version
from dgfreq.registry import ALGORITHMS, bridge


def save(paths: Sequence[Path], contents: dict[str, Any]) -> None:
    # Through memory, because torch's own writer reports a full disk as an unrelated error.
    buffer = io.BytesIO()
    torch.save({"format_version": FORMAT_VERSION} | contents, buffer)
    for path in paths:
        write_bytes(path, buffer.getbuffer())


def read(path: Path, device: torch.device | str = "cpu") -> dict[str, Any]:
    try:
        # torch does not check its archive's checksums, so a changed byte would pass as a weight.
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"bad checksum of {damaged}")
        contents = torch.load(path, map_location=device, weights_only=True)
        check_version(contents["format_version"], path)
    except FileNotFoundError:
        raise UserError(f"There is no checkpoint {path}.") from None
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, KeyError) as error:
        reason = str(error).partition("\n")[0][:100]
        raise UserError(f"{path} is damaged or not a dgfreq checkpoint ({reason}).") from None
    return contents


def model_contents(name: str, algorithm: Algorithm, step: int) -> dict[str, Any]:
    """What `load` needs. A plain network loads without the algorithm's plugin."""
    plain = isinstance(algorithm.predictor(), Network)
    # Teachers are dropped. Learnt parts beside the network, such as CDES's filters, are kept.
    weights = {
        k: v for k, v in algorithm.state_dict().items() if not (plain and k.startswith("teacher."))
    }
    return {
        "algorithm": name,
        "plain": plain,
        "step": step,
        "input_shape": list(algorithm.input_shape),
        "num_classes": algorithm.num_classes,
        "num_domains": algorithm.num_domains,
        "hparams": algorithm.hparams,
        "weights": weights,
    }


def load(run: str | Path, checkpoint: str = "selected") -> nn.Module:
    """A trained model, from (B, C, H, W) images in [0, 1] to logits: float32, in evaluation mode.

    Args:
        run: a run's folder or a checkpoint file, from dgfreq or DomainBed.
        checkpoint: for a folder, "selected", "last" or "step<N>".
    """
    path = Path(run).expanduser()
    if path.is_dir():
        upstream = path / (
            "model.pkl" if checkpoint in ("selected", "last") else f"model_{checkpoint}.pkl"
        )
        ours = RunFolder(path).checkpoint(checkpoint)
        path = upstream if upstream.exists() and not ours.exists() else ours
    with torch.random.fork_rng(devices=[]):  # Building a network draws its initial weights.
        model = (
            bridge("models").load_upstream(path) if path.suffix == ".pkl" else _build(read(path))
        )
    return model.eval()


def _build(contents: dict[str, Any]) -> nn.Module:
    hparams = contents["hparams"] | {"pretrained": False}
    shape, classes, weights = contents["input_shape"], contents["num_classes"], contents["weights"]
    if not contents["plain"]:
        cls = ALGORITHMS.get(contents["algorithm"])
        algorithm = cls(shape, classes, contents["num_domains"], hparams)
        algorithm.load_weights(weights)
        return algorithm
    network, prefix = Network(shape, classes, hparams), "network."
    network.load_state_dict(
        {k[len(prefix) :]: v for k, v in weights.items() if k.startswith(prefix)}
    )
    return network

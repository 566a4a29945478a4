"""Saving and loading models. No file is ever opened with more than `weights_only=True`."""

import contextlib
import io
import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dgfreq.errors import UserError
from dgfreq.files import write_bytes
from dgfreq.networks import Network
from dgfreq.networks.network import normalization_of
from dgfreq.networks.weights import without_weights
from dgfreq.registry import ADAPTERS, ALGORITHMS, bridge
from dgfreq.runs.folder import RunFolder
from dgfreq.runs.record import FORMAT_VERSION, check_version
from dgfreq.training import reference
from dgfreq.training.code import code_behind
from dgfreq.training.ensemble import Ensemble
from dgfreq.training.experiment import Experiment
from dgfreq.training.isolation import seeded
from dgfreq.training.settings import Settings


def save(paths: Sequence[Path], contents: dict[str, Any]) -> None:
    # Through memory, because torch's own writer reports a full disk as an unrelated error.
    buffer = io.BytesIO()
    torch.save({"format_version": FORMAT_VERSION} | contents, buffer)
    for path in paths:
        write_bytes(path, buffer.getbuffer())


def read(path: Path) -> dict[str, Any]:
    """A checkpoint's contents, on the CPU."""
    try:
        # torch does not check its archive's checksums, so a changed byte would pass as a weight.
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"bad checksum of {damaged}")
        contents = torch.load(path, map_location="cpu", weights_only=True)
        check_version(contents["format_version"], path)
    except FileNotFoundError:
        raise UserError(f"There is no checkpoint {path}.") from None
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, KeyError) as error:
        if "memory" in str(error):  # torch has no type for a host that runs out of it.
            raise
        reason = str(error).partition("\n")[0][:100]
        raise UserError(f"{path} is damaged or not a dgfreq checkpoint ({reason}).") from None
    return contents


def model_contents(experiment: Experiment, step: int) -> dict[str, Any]:
    """What `load` needs. See docs/formats.md."""
    algorithm, settings = experiment.algorithm, experiment.settings
    definitions: list[Any] = [settings.algorithm, settings.architecture.definition]
    return {
        "algorithm": settings.spec.algorithm,
        "plain": isinstance(algorithm.predictor(), Network),
        "plugin_files": [name for cls in definitions if cls for name in code_behind(cls).files()],
        "step": step,
        "seed": experiment.start_seed,
        "input_shape": list(algorithm.input_shape),
        "classes": [str(name) for name in experiment.data.classes],
        "num_classes": algorithm.num_classes,
        "num_domains": algorithm.num_domains,
        "hparams": algorithm.hparams,
        "pretrained_weights": settings.architecture.weights,
        "architecture": _brought_architecture(settings),
        "has_frozen": bool(algorithm.frozen_weights()),
        "weights": algorithm.weights_to_predict(),
        "reference_output": reference.output_of(algorithm, algorithm.input_shape),
    }


def _brought_architecture(settings: Settings) -> dict[str, Any]:
    """What a user's weights came with, so that the model loads when those are gone."""
    if "@" not in (settings.architecture.weights or ""):
        return {}
    arguments, normalization = settings.architecture.arguments, normalization_of(settings.hparams)
    return {"backbone_arguments": arguments, "normalization": normalization}


def checkpoint_file(folder: Path, name: str) -> Path:
    """The file of a named checkpoint in a run's folder, made by dgfreq or DomainBed."""
    upstream = folder / ("model.pkl" if name in ("selected", "last") else f"model_{name}.pkl")
    ours = RunFolder(folder).checkpoint(name)
    return upstream if upstream.exists() and not ours.exists() else ours


def load(run: str | Path, checkpoint: str = "selected") -> nn.Module:
    """A trained model, from (B, C, H, W) images in [0, 1] to logits: float32, in evaluation mode.

    It gives the logits that the run's own model gave, or else an error names the plugin that it
    needs. It has the attributes `input_shape`, `num_classes` and `classes`: their names, or None if
    the file lacks them.

    Args:
        run: a run's folder or a checkpoint file, from dgfreq or DomainBed.
        checkpoint: for a folder, "selected", "last" or "step<N>".
    """
    path = Path(run).expanduser()
    if path.is_dir():
        path = checkpoint_file(path, checkpoint)
    contents = {} if path.suffix == ".pkl" else read(path)
    with seeded(contents.get("seed", 0)):  # Building a network draws its initial weights.
        model: Any = _rebuild(contents, path) if contents else bridge("models").load_upstream(path)
    model.classes = contents.get("classes")
    return model.eval()


def _rebuild(contents: dict[str, Any], path: Path) -> nn.Module:
    if members := contents.get("members"):
        return Ensemble([_rebuild(member, path) for member in members], members[0]["num_classes"])
    if "adapter" in contents:
        return _adapted(contents, path)
    # Format version 1 has no reference output. Later ones have None if the model draws at random.
    unchecked = "reference_output" not in contents
    expected: Any = contents.get("reference_output")
    shape = contents["input_shape"]
    files = ", ".join(contents.get("plugin_files", ()))
    needs = f"{path} needs the plugin that defines {contents['algorithm']}"
    needs += f" ({files})" if files else ""
    problem = ""
    if contents["plain"] and (unchecked or expected is not None):
        with contextlib.suppress(RuntimeError, UserError):  # The plugin has changed the network.
            network = _plain_network(contents)
            if unchecked or reference.reproduces(network, shape, expected):
                return network
    try:
        algorithm = _whole_algorithm(contents)
    except UserError as error:
        raise UserError(
            f"{needs}, since its model is not a plain network. Import the plugin first, or give it "
            f"as --plugin. {error}"
        ) from None
    except RuntimeError as error:
        problem = f"its weights do not fit the present code ({' '.join(str(error).split())[:200]})"
    if problem or not (expected is None or reference.reproduces(algorithm, shape, expected)):
        problem = problem or "the present code gives other outputs than the trained model gave"
        cause = f"{needs} as it was in training" if files else f"{path} cannot be used"
        raise UserError(
            f"{cause}: {problem}. A sweep keeps its plugins' source in .dgfreq/code, and run.json "
            "has the versions of the libraries. Whatever `predict` depends on must be made in "
            "`build`, and kept in parameters or buffers."
        )
    return algorithm


def _adapted(contents: dict[str, Any], path: Path) -> nn.Module:
    name, expected = contents["adapter"], contents["reference_output"]
    model = ADAPTERS.get(name)(_rebuild(contents["model"], path), **contents["arguments"])
    if expected is not None and not reference.reproduces(model, model.input_shape, expected):
        raise UserError(f"{path} needs the code of the adapter {name} as it was when it ran.")
    return model


def _plain_network(contents: dict[str, Any]) -> nn.Module:
    stored = contents["weights"]
    is_whole = any(name.startswith("network.featurizer.") for name in stored)  # A probe's is not.
    hparams = without_weights(contents) if is_whole else contents["hparams"]
    network = Network(contents["input_shape"], contents["num_classes"], hparams)
    # What a plugin adds for training is left out. The reference output shows if it mattered.
    found = {k: stored[f"network.{k}"] for k in network.state_dict() if f"network.{k}" in stored}
    network.load_state_dict(found, strict=is_whole)
    return network


def _whole_algorithm(contents: dict[str, Any]) -> nn.Module:
    cls = ALGORITHMS.get(contents["algorithm"])
    # Frozen modules are not stored, so they are made again just as the run made them.
    hparams = contents["hparams"] if contents.get("has_frozen") else without_weights(contents)
    with seeded(contents.get("seed", 0)):
        algorithm = cls(
            contents["input_shape"], contents["num_classes"], contents["num_domains"], hparams
        )
    algorithm.load_weights(contents["weights"])
    algorithm.steps = contents["step"] + 1
    return algorithm

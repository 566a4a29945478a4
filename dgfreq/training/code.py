"""Which code decides a run's result, and its version."""

import functools
import re
import secrets
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from dgfreq.algorithms import Algorithm
from dgfreq.augment.policies import transform_named
from dgfreq.files import code_version
from dgfreq.networks import architecture_named
from dgfreq.protocols.inputs import AUGMENTATIONS
from dgfreq.registry import ALGORITHMS, METRICS, PLUGINS, REGISTERED_BY, installed_plugins
from dgfreq.runs.migrate import HALF_FROZEN
from dgfreq.sources import UserCode

_LIBRARIES = ("torch", "torchvision", "timm", "numpy", "pillow")
# Raise it when SWAD's results change, as `Algorithm.REVISION` for a method.
_SWAD_REVISION = 2
# The backbones on which LoRA's first revision left `qkv` untrained.
_SEPARATE_QKV_BIAS = "^(eva|beit|swinv2)|qkvb"
# How the version of a class from a notebook begins.
CELL = "cell "


def _is_ours(definition: Any) -> bool:
    return definition.__module__.partition(".")[0] in ("dgfreq", "timm")


def _file_of(definition: Any) -> str | None:
    """The file of a module, or of the module that defines a class or function."""
    module = sys.modules.get(getattr(definition, "__module__", ""), definition)
    return getattr(module, "__file__", None)


def _method_names(upstream: Any = None) -> set[str]:
    """The names of the user's methods, or of all in a checkout of DomainBed."""
    if not upstream:
        return {cls.__name__ for cls in ALGORITHMS.classes if not _is_ours(cls)}
    names = vars(sys.modules[upstream.__module__]).items()
    # The last two only look methods up by name.
    return {k for k, v in names if hasattr(v, "update") and isinstance(v, type)} | {
        "ALGORITHMS",
        "get_algorithm_class",
    }


@functools.cache
def code_behind(definition: Any) -> UserCode:
    """The user's code behind a class or a function. A built-in has none."""
    upstream = getattr(definition, "UPSTREAM", None)
    lineage = getattr(upstream or definition, "__mro__", [definition])
    if _is_ours(lineage[0]) or not (file := _file_of(lineage[0])):
        return UserCode(())
    importers = REGISTERED_BY.get(definition, [])
    # A script that imports a plugin and then launches it is no part of it, since jobs never run it.
    named = [n for n, path in enumerate(importers) if path in {p.file for p in PLUGINS.values()}]
    roots = dict.fromkeys([file, *(importers[: named[-1] + 1] if named else importers)])
    others = _method_names(upstream) - {base.__name__ for base in lineage}
    return UserCode(tuple(roots), frozenset(others))


def _reaches(changed: Any, algorithm: type, users: Iterable[UserCode]) -> bool:
    """Whether a change to that module or class can alter a run."""
    if isinstance(changed, type) and issubclass(changed, Algorithm):
        return issubclass(algorithm, changed)
    is_ours = (_file_of(changed) or "").startswith(str(Path(__file__).parents[1]))
    return is_ours or any(_file_of(changed) in code.keys for code in users)


@functools.cache
def _patches(algorithm: type, users: tuple[UserCode, ...], plugins: tuple[str, ...]) -> UserCode:
    """The other plugins that change this run. One that registers nothing is there to change all."""
    registering = {file for files in REGISTERED_BY.values() for file in files}
    roots = []
    for plugin in (PLUGINS[name] for name in (*plugins, *installed_plugins())):
        if not plugin.file or any(plugin.file in code.keys for code in users):
            continue
        sources = UserCode((plugin.file,)).files().values()
        registers = plugin.file in registering or any(b"register_model" in s for s in sources)
        if not registers or any(_reaches(part, algorithm, users) for part in plugin.changed):
            roots.append(plugin.file)
    return UserCode(tuple(sorted(roots)), frozenset(_method_names()))


def user_code_of(
    name: str, algorithm: type, hparams: Mapping[str, Any], plugins: Sequence[str]
) -> dict[str, UserCode]:
    """The pieces of a run's code that are the user's."""
    backbone = architecture_named(hparams["backbone"], hparams["pretrained"]).definition
    definitions = {name: algorithm, hparams["backbone"]: backbone}
    if (augmentation := hparams["augmentation"]) not in AUGMENTATIONS:
        definitions[augmentation] = transform_named(augmentation)
    metric = hparams.get("select_by", "accuracy")
    definitions[f"the metric {metric}"] = METRICS.get(metric)
    pieces = {k: code for k, part in definitions.items() if part and (code := code_behind(part))}
    if patches := _patches(algorithm, tuple(pieces.values()), tuple(plugins)):
        pieces[f"{name} patches"] = patches
    return pieces


@functools.cache
def _version_of_cell(definition: Any) -> str:
    """Without a file there is no source to compare, so each definition is another version."""
    return CELL + secrets.token_hex(4)


def _revisions_raised(algorithm: type) -> int:
    """How often dgfreq has changed the results of this method."""
    raised = sum(vars(base).get("REVISION", 1) - 1 for base in algorithm.__mro__)
    # Until release 0.3.0, the trainer mishandled a user's `update`, and let `predict` leak.
    users = (vars(base) for base in algorithm.__mro__ if not _is_ours(base))
    return raised + any("update" in names or "predict" in names for names in users)


def versions_of(
    name: str, algorithm: type, hparams: Mapping[str, Any], users: Mapping[str, UserCode]
) -> dict[str, str]:
    """`ResolvedRun.code`: the version of each piece of code that takes part."""
    code = {piece: source.version for piece, source in users.items()}
    raised = _revisions_raised(algorithm)
    if name not in code:
        code[name] = (
            f"revision {1 + raised}" if _is_ours(algorithm) else _version_of_cell(algorithm)
        )
    elif raised:
        code[name] += f".{raised}"
    if (augmentation := hparams["augmentation"]) not in (*AUGMENTATIONS, *code):
        transform: Any = transform_named(augmentation)
        if not _is_ours(transform):
            code[augmentation] = _version_of_cell(transform)
    if hparams["swad"]:
        code["swad"] = f"revision {_SWAD_REVISION}"
    if hparams["freeze_bn"] and hparams["backbone"].startswith(HALF_FROZEN):
        code["freeze_bn"] = "revision 2"
    if hparams["trainable"] == "lora" and re.search(_SEPARATE_QKV_BIAS, hparams["backbone"]):
        code["lora"] = "revision 2"
    return code


def current_libraries() -> dict[str, str]:
    """The versions of dgfreq and of the libraries that compute."""
    return {"dgfreq": code_version()} | _library_versions()


@functools.cache
def _library_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in _LIBRARIES}

"""Which code decides a run's result, and its version."""

import functools
import sys
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

from dgfreq.files import code_version, digest
from dgfreq.networks import architecture_named
from dgfreq.registry import REGISTRIES, plugin_module
from dgfreq.runs.migrate import HALF_FROZEN, UNRECORDED
from dgfreq.sources import UserCode, user_code

_LIBRARIES = ("torch", "torchvision", "timm", "numpy", "pillow")
# Raise it when SWAD's results change, as `Algorithm.REVISION` for a method.
_SWAD_REVISION = 2


def _is_ours(definition: Any) -> bool:
    return definition.__module__.partition(".")[0] in ("dgfreq", "timm")


@functools.cache
def code_behind(definition: Any) -> UserCode:
    """The user's code behind a class or a function. A built-in one has no files."""
    definition = getattr(definition, "UPSTREAM", definition)
    if _is_ours(definition):
        return UserCode("", {})
    return user_code(definition.__module__, [definition.__qualname__.partition(".")[0]])


@functools.cache
def _method_version(algorithm: type) -> str:
    raised = sum(vars(base).get("REVISION", 1) - 1 for base in algorithm.__mro__)
    if _is_ours(getattr(algorithm, "UPSTREAM", algorithm)):
        return f"revision {1 + raised}"
    source = code_behind(algorithm).version or UNRECORDED
    return f"{source}.{raised}" if raised else source


@functools.cache
def _version_of_patches(plugins: tuple[str, ...]) -> str:
    """A hash of the plugins that register nothing. They can only be there to change other code."""
    classes = [cls for registry in REGISTRIES for cls in registry.classes]
    homes = {getattr(sys.modules.get(cls.__module__), "__file__", None) for cls in classes}
    versions = []
    for code in map(user_code, map(plugin_module, plugins)):
        paths = code.files.values()
        if not any(str(path) in homes or b"register_model" in path.read_bytes() for path in paths):
            versions.append(code.version)
    versions = [version for version in versions if version]
    return digest(sorted(versions))[:8] if versions else ""


def code_of(
    name: str, algorithm: type, hparams: Mapping[str, Any], plugins: Sequence[str]
) -> dict[str, str]:
    """`Record.code`: the version of each piece of code that takes part."""
    code = {name: _method_version(algorithm)}
    if hparams["swad"]:
        code["swad"] = f"revision {_SWAD_REVISION}"
    if hparams["freeze_bn"] and hparams["backbone"].startswith(HALF_FROZEN):
        code["freeze_bn"] = "revision 2"
    definition = architecture_named(hparams["backbone"], hparams["pretrained"]).definition
    if definition and not _is_ours(definition):
        code[hparams["backbone"]] = code_behind(definition).version
    if patches := _version_of_patches(tuple(plugins)):
        code["plugins that register nothing"] = patches
    return code


def current_libraries() -> dict[str, str]:
    """The versions of dgfreq and of the libraries that compute."""
    return {"dgfreq": code_version()} | _library_versions()


@functools.cache
def _library_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in _LIBRARIES}

"""Noticing what a plugin changes in modules other than its own."""

import re
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from dgfreq.observer import file_of, is_users

# These hold what plugins are meant to change, or have no part in a run.
_UNWATCHED = re.compile(r"dgfreq\.(registry|observer|patches|analysis|reporting|tasks|sweeps)\b")
_DEPTH = 4

# The ids of further objects that loading a plugin is meant to change.
REGISTERS: set[int] = set()
# For each watched module and each of its classes, its state when it was last looked at.
_states: dict[Any, Any] = {}
_modules: set[ModuleType] = set()


def _attributes(owner: Any) -> dict[str, Any]:
    """Python adds submodules, and some special names, on its own."""
    return {
        name: value
        for name, value in vars(owner).items()
        if not isinstance(value, ModuleType) and (callable(value) or not name.startswith("__"))
    }


def _state(value: Any, depth: int) -> Any:
    """A snapshot that is equal for as long as the value, and what it holds, stay the same."""
    is_registry = type(value).__name__ == "Registry" or id(value) in REGISTERS
    if not depth or is_registry or isinstance(value, type | ModuleType):
        parts: Any = ()
    elif isinstance(value, dict):
        parts = (*value, *value.values())
    elif isinstance(value, list | tuple | set):
        parts = value
    elif isinstance(value, FunctionType):
        parts = value.__code__, value.__defaults__, value.__kwdefaults__
    else:
        parts = getattr(value, "__dict__", {}).values()
    # Holding the value keeps its id from being given to another. Tuples compare the id first.
    return id(value), [_state(part, depth - 1) for part in parts], value


def _state_of(owner: Any) -> dict[str, Any]:
    return {name: _state(value, _DEPTH) for name, value in _attributes(owner).items()}


def _watched_modules() -> Iterator[ModuleType]:
    """Those that have finished loading since the last call."""
    for name, module in list(sys.modules.items()):
        if not isinstance(module, ModuleType) or module in _modules:
            continue
        if not getattr(vars(module).get("__spec__"), "_initializing", False):
            _modules.add(module)
            is_ours = name.startswith("dgfreq.") and not _UNWATCHED.match(name)
            if is_ours or is_users(file_of(module)):
                yield module


def remember_new_modules() -> None:
    """Call it between a module's import and the importer's next statement."""
    for module in _watched_modules():
        classes = (value for value in vars(module).values() if isinstance(value, type))
        for owner in (module, *(cls for cls in classes if cls.__module__ == module.__name__)):
            _states[owner] = _state_of(owner)


def changed_since_last_call() -> set[Any]:
    """The modules and classes that have changed."""
    before = dict(_states)
    _states.update({owner: _state_of(owner) for owner in before})
    remember_new_modules()
    return {owner for owner, state in before.items() if _states[owner] != state}

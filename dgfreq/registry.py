"""Names of algorithms and datasets, and the plugins that add to them."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from dgfreq.errors import UserError, suggest
from dgfreq.files import digest

UPSTREAM_PREFIX = "DomainBed."
T = TypeVar("T", bound=type)


class Registry:
    """Classes by name. The built-in ones are imported on first use."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._classes: dict[str, Any] = {}

    def register(self, cls: T) -> T:
        """Class decorator. The name is the class's own `NAME`, or else its `__name__`."""
        importlib.import_module(f"dgfreq.{self.kind}s")
        name = vars(cls).get("NAME", cls.__name__)
        if self._classes.setdefault(name, cls) is not cls:
            raise UserError(
                f"The {self.kind} name {name!r} is taken by {self._classes[name].__module__}. "
                f"Rename the class in {cls.__module__}."
            )
        return cls

    def names(self, plugins: bool = True) -> list[str]:
        importlib.import_module(f"dgfreq.{self.kind}s")
        if plugins:
            _load_entry_points()
        return sorted(self._classes)

    def get(self, name: str) -> Any:
        """The class of that name: ours, a plugin's, or DomainBed's through the bridge."""
        if name in self.names(plugins=False) or name in self.names():
            return self._classes[name]
        found = bridge("lookup").find(self.kind, name.removeprefix(UPSTREAM_PREFIX))
        if found is None:
            known = self.names() + bridge("lookup").names(self.kind)
            raise UserError(
                f"Unknown {self.kind} {name!r}. {suggest(name, known)}{bridge('checkout').hint()}"
            )
        return found


ALGORITHMS = Registry("algorithm")
DATASETS = Registry("dataset")


def bridge(module: str) -> Any:
    """A module of the bridge: the one way in which lower packages reach DomainBed."""
    return importlib.import_module(f"dgfreq.bridge.{module}")


@functools.cache
def _load_entry_points() -> None:
    from importlib.metadata import entry_points

    load_plugins(entry.module for entry in entry_points(group="dgfreq.plugins"))


def load_plugins(plugins: Iterable[str]) -> tuple[str, ...]:
    """Import modules by dotted name or `.py` path. Returns how a worker can import them too."""
    loaded = []
    for plugin in plugins:
        try:
            loaded.append(_import_file(plugin) if plugin.endswith(".py") else _import_name(plugin))
        except (ImportError, OSError, SyntaxError) as error:
            raise UserError(
                f"Cannot import the plugin {plugin!r}: {error}. "
                "Give the name of an importable module or the path of a .py file."
            ) from None
    return tuple(loaded)


def _import_name(name: str) -> str:
    # `python -m dgfreq` sees modules in the current folder, so the `dgfreq` script must too.
    if "" not in sys.path:
        sys.path.append("")
    importlib.import_module(name)
    return name


def _import_file(file: str) -> str:
    path = Path(file).expanduser().resolve(strict=True)
    name = f"dgfreq_plugin_{digest(str(path))}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return str(path)

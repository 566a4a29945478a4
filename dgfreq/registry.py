"""Names of algorithms, datasets, callbacks and diagnostics, and the plugins that add to them."""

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
# What a command line of DomainBed's means when it names no dataset.
DOMAINBED_BENCHMARKS = ("VLCS", "PACS", "OfficeHome", "TerraIncognita", "DomainNet")
T = TypeVar("T", bound=type)
# The module that each plugin file was imported as.
_FILE_MODULES: dict[str, str] = {}


def _home(cls: type) -> str:
    return getattr(sys.modules.get(cls.__module__), "__file__", None) or cls.__module__


class Registry:
    """Classes by name. A plugin adds to `ALGORITHMS`, `DATASETS`, `CALLBACKS` or `DIAGNOSTICS`.

    The built-in classes are imported from the module `home` on first use.
    """

    def __init__(self, kind: str, home: str, in_domainbed: bool = False) -> None:
        self.kind, self.home, self.in_domainbed = kind, home, in_domainbed
        self._classes: dict[str, Any] = {}

    def register(self, cls: T) -> T:
        """Class decorator. The name is the class's own `NAME`, or else its `__name__`."""
        importlib.import_module(self.home)
        name = vars(cls).get("NAME", cls.__name__)
        if self._classes.setdefault(name, cls) is not cls:
            raise UserError(
                f"The {self.kind} name {name!r} is taken by {_home(self._classes[name])}. "
                f"Rename the class in {_home(cls)}."
            )
        return cls

    @property
    def classes(self) -> list[Any]:
        """The classes that have been registered so far."""
        return list(self._classes.values())

    def names(self, plugins: bool = True) -> list[str]:
        importlib.import_module(self.home)
        if plugins:
            _load_entry_points()
        return sorted(self._classes)

    def has(self, name: str) -> bool:
        ours = name in self.names(plugins=False) or name in self.names()
        return ours or name.removeprefix(UPSTREAM_PREFIX) in bridge("lookup").names(self.kind)

    def get(self, name: str) -> Any:
        """The class of that name: ours, a plugin's, or DomainBed's through the bridge."""
        if name in self.names(plugins=False) or name in self.names():
            return self._classes[name]
        if not self.in_domainbed:
            hint = suggest(name, self.names())
            raise UserError(f"Unknown {self.kind} {name!r}. {hint} A plugin's needs --plugin.")
        found = bridge("lookup").find(self.kind, name.removeprefix(UPSTREAM_PREFIX))
        if found is None:
            known = self.names() + bridge("lookup").names(self.kind)
            raise UserError(
                f"Unknown {self.kind} {name!r}. {suggest(name, known)} A plugin's needs --plugin."
                + bridge("checkout").hint()
            )
        return found


ALGORITHMS = Registry("algorithm", "dgfreq.algorithms", in_domainbed=True)
DATASETS = Registry("dataset", "dgfreq.datasets", in_domainbed=True)
CALLBACKS = Registry("callback", "dgfreq.training.callbacks")
DIAGNOSTICS = Registry("diagnostic", "dgfreq.analysis.diagnostics")
REGISTRIES = (ALGORITHMS, DATASETS, CALLBACKS, DIAGNOSTICS)


def bridge(module: str) -> Any:
    """A module of the bridge: the one way in which lower packages reach DomainBed."""
    return importlib.import_module(f"dgfreq.bridge.{module}")


@functools.cache
def _load_entry_points() -> None:
    from importlib.metadata import entry_points

    load_plugins(entry.module for entry in entry_points(group="dgfreq.plugins"))


def locate_plugins(plugins: Iterable[str]) -> tuple[str, ...]:
    """Dotted names as they are, and files by a path that holds in any process. Nothing is run."""
    return tuple(str(Path(p).expanduser().resolve()) if p.endswith(".py") else p for p in plugins)


def plugin_module(plugin: str) -> str:
    """The name in `sys.modules` of a plugin that `load_plugins` has loaded."""
    return _FILE_MODULES.get(plugin, plugin)


def load_plugins(plugins: Iterable[str]) -> tuple[str, ...]:
    """Import modules by dotted name or `.py` path. Returns how a worker can import them too."""
    located = locate_plugins(plugins)
    for plugin in located:
        try:
            if plugin.endswith(".py"):
                _import_file(Path(plugin))
            else:
                _import_name(plugin)
        except (ImportError, OSError, SyntaxError) as error:
            raise UserError(
                f"Cannot import the plugin {plugin!r}: {error}. "
                "Give the name of an importable module or the path of a .py file."
            ) from None
    return located


def _import_name(name: str) -> None:
    # `python -m dgfreq` sees modules in the current folder, so the `dgfreq` script must too.
    if "" not in sys.path:
        sys.path.append("")
    importlib.import_module(name)


def _import_file(path: Path) -> None:
    if str(path) in _FILE_MODULES:
        return
    # As for a script, the modules beside it can be imported. Here they come last, and hide none.
    for folder in (str(path.parent), ""):
        if folder not in sys.path:
            sys.path.append(folder)
    # Under its own name if that is free, so that another plugin can import it.
    name, found = path.stem, None
    if name.isidentifier() and name != "__main__":
        found = importlib.util.find_spec(name)
    if found and found.origin and Path(found.origin).resolve() == path:
        importlib.import_module(name)
    else:
        name = f"dgfreq_plugin_{digest(str(path))}"
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    _FILE_MODULES[str(path)] = name

"""Names of algorithms, datasets, callbacks and diagnostics, and the plugins that add to them."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from dgfreq import observer, patches
from dgfreq.errors import UserError, suggest
from dgfreq.files import digest

UPSTREAM_PREFIX = "DomainBed."
# What a command line of DomainBed's means when it names no dataset.
DOMAINBED_BENCHMARKS = ("VLCS", "PACS", "OfficeHome", "TerraIncognita", "DomainNet")
T = TypeVar("T", bound=type)


class Plugin(NamedTuple):
    """A plugin's file, and the other modules and classes that loading it changed."""

    file: str | None
    changed: set[Any]


# The plugins that have been loaded, by what `locate_plugins` calls them.
PLUGINS: dict[str, Plugin] = {}
# For all that users have registered, the files whose import did it.
REGISTERED_BY: dict[Any, list[str]] = {}


def _home(cls: type) -> str:
    return getattr(sys.modules.get(cls.__module__), "__file__", None) or cls.__module__


class Registry:
    """Classes by name: ALGORITHMS, ADAPTERS, DATASETS, TRANSFORMS, METRICS, CALLBACKS, DIAGNOSTICS.

    The built-in classes are imported from the module `home` on first use.
    """

    def __init__(self, kind: str, home: str, in_domainbed: bool = False) -> None:
        self.kind, self.home, self.in_domainbed = kind, home, in_domainbed
        self._classes: dict[str, Any] = {}

    def register(self, cls: T) -> T:
        """Class decorator. The name is the class's own `NAME`, or else its `__name__`."""
        importlib.import_module(self.home)
        name = vars(cls).get("NAME", cls.__name__)
        is_of_a_cell = cls.__module__ == "__main__" or _home(cls) == cls.__module__
        if is_of_a_cell and self._classes.get(name, cls).__module__ == cls.__module__:
            self._classes[name] = cls  # A notebook's cell may be run again.
        if self._classes.setdefault(name, cls) is not cls:
            raise UserError(
                f"The {self.kind} name {name!r} is taken by {_home(self._classes[name])}. "
                f"Rename the class in {_home(cls)}."
            )
        REGISTERED_BY.setdefault(cls, observer.importing_files(sys._getframe(1)))
        return cls

    @property
    def classes(self) -> list[Any]:
        """The classes that have been registered so far."""
        return list(self._classes.values())

    def names(self, plugins: bool = True) -> list[str]:
        importlib.import_module(self.home)
        if plugins:
            installed_plugins()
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
ADAPTERS = Registry("adapter", "dgfreq.adaptation")
DIAGNOSTICS = Registry("diagnostic", "dgfreq.analysis.diagnostics")
METRICS = Registry("metric", "dgfreq.metrics")
TRANSFORMS = Registry("augmentation", "dgfreq.augment.policies")


def bridge(module: str) -> Any:
    """A module of the bridge: the one way in which lower packages reach DomainBed."""
    _observe()
    return importlib.import_module(f"dgfreq.bridge.{module}")


@functools.cache
def _observe() -> None:
    """From now on, see what users' code loads and changes."""
    observer.start()
    patches.REGISTERS.update(map(id, (PLUGINS, REGISTERED_BY)))
    observer.AFTER_IMPORT.append(patches.remember_new_modules)


@functools.cache
def installed_plugins() -> tuple[str, ...]:
    """Load the plugins that installed packages declare."""
    from importlib.metadata import entry_points

    return load_plugins(entry.module for entry in entry_points(group="dgfreq.plugins"))


def locate_plugins(plugins: Iterable[str]) -> tuple[str, ...]:
    """Dotted names as they are, and files by a path that holds in any process. Nothing is run."""
    return tuple(str(Path(p).expanduser().resolve()) if p.endswith(".py") else p for p in plugins)


def load_plugins(plugins: Iterable[str]) -> tuple[str, ...]:
    """Import modules by dotted name or `.py` path. Returns how a worker can import them too."""
    located = locate_plugins(plugins)
    for plugin in (plugin for plugin in located if plugin not in PLUGINS):
        _observe()
        patches.changed_since_last_call()
        try:
            module = _import_file(Path(plugin)) if plugin.endswith(".py") else _import_name(plugin)
        except (ImportError, OSError, SyntaxError) as error:
            raise UserError(
                f"Cannot import the plugin {plugin!r}: {error}. "
                "Give the name of an importable module or the path of a .py file."
            ) from None
        PLUGINS[plugin] = Plugin(module.__file__, patches.changed_since_last_call())
    return located


def _import_name(name: str) -> ModuleType:
    # `python -m dgfreq` sees modules in the current folder, so the `dgfreq` script must too.
    if "" not in sys.path:
        sys.path.append("")
    if package := importlib.util.find_spec(name.partition(".")[0]):
        folders = [os.path.join(folder, "") for folder in package.submodule_search_locations or ()]
        observer.PLUGIN_FOLDERS += folders or [str(package.origin)]
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    # As for a script, the modules beside it can be imported. Here they come last, and hide none.
    for folder in (str(path.parent), ""):
        if folder not in sys.path:
            sys.path.append(folder)
    observer.PLUGIN_FOLDERS.append(str(path))
    # Under its own name if that is free, so that another plugin can import it.
    name, found = path.stem, None
    if name.isidentifier() and name != "__main__":
        found = importlib.util.find_spec(name)
    if found and found.origin and Path(found.origin).resolve() == path:
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(f"dgfreq_plugin_{digest(str(path))}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

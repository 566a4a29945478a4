"""A version for a user's code: a hash of all that the observer saw it load.

Modules are hashed as syntax trees, so comments, docstrings and layout do not count.
"""

import ast
import functools
import importlib.util
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dgfreq import observer
from dgfreq.files import digest

# Code like this can reach a class without naming it.
_INDIRECT = r"[^\w.](globals|locals|eval|exec)\(|sys\.modules|ALGORITHMS\.(get|cl)|__subclasses__"
# A method that reads more files than this as it trains is reading data, and not settings.
MOST_READS = 100
_LARGEST_KEPT = 2**20


def _is_prose(node: Any) -> bool:
    """A docstring, a hyperparameter's `doc`, or what only runs as a script."""
    if isinstance(node, ast.keyword):
        return node.arg == "doc"
    if isinstance(node, ast.If):
        return ast.unparse(node.test) == "__name__ == '__main__'" and not node.orelse
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_text or isinstance(node, ast.Pass)


def _plain(node: Any) -> Any:
    """A syntax tree as lists and text. Unlike `ast.dump`, it is the same in every Python."""
    if isinstance(node, list):
        return [_plain(item) for item in node if not _is_prose(item)]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = [(k, v) for k, v in ast.iter_fields(node) if k != "kind" and v not in (None, [])]
    return [type(node).__name__, *([name, _plain(value)] for name, value in fields)]


@functools.cache
def _statements(source: bytes) -> list[ast.stmt]:
    try:
        return [node for node in ast.parse(source).body if not _is_prose(node)]
    except (SyntaxError, ValueError):  # It is not Python, so every byte counts.
        return [ast.Assert(ast.Constant(source))]


def _hash(key: str, contents: bytes) -> str:
    return digest(_plain(_statements(contents)) if key.endswith(".py") else contents)[:8]


def file_version(path: str | Path) -> str:
    """A hash of one file as it is now, or of a variable that is given as "$NAME"."""
    return _hash(str(path), observer.present_contents(str(path)))


def _only_defines(node: ast.stmt) -> str:
    """The name that a statement defines or registers, if it can have no other effect."""

    def is_registering(call: ast.expr) -> bool:
        return isinstance(call, ast.Attribute) and call.attr == "register"

    match node:
        case ast.ClassDef(name=name, decorator_list=decorators, body=body):
            is_plain = all(_is_prose(part) or _only_defines(part) for part in body)
            return name if is_plain and all(map(is_registering, decorators)) else ""
        case ast.FunctionDef(name=name) | ast.AnnAssign(target=ast.Name(name)):
            return name
        case ast.Assign(targets=[ast.Name(name)]):
            return name
        case ast.Expr(ast.Call(call, [ast.Name(name)])) if is_registering(call):
            return name
    return ""


def _names_in(node: ast.AST) -> Iterable[str]:
    for part in ast.walk(node):
        match part:
            case ast.Name(name) | ast.Attribute(attr=name) | ast.Constant(str(name)):
                yield name
            case ast.alias(name, str()):
                yield name


def _without_unused(
    modules: Mapping[str, bytes], optional: Collection[str]
) -> dict[str, list[ast.stmt]]:
    """Each module's statements, less the `optional` definitions that the others never name."""
    statements = {name: _statements(source) for name, source in modules.items()}
    unused = {n for nodes in statements.values() for n in nodes if _only_defines(n) in optional}
    reached = [node for nodes in statements.values() for node in nodes if node not in unused]
    imports = (n for node in reached for n in ast.walk(node) if isinstance(n, ast.alias))
    imported = "|".join(re.escape(alias.asname or alias.name) for alias in imports)
    indirect = rf"{_INDIRECT}|(getattr|vars)\(({imported})[,)]"
    while reached and unused:
        names = {name for node in reached for name in _names_in(node)}
        is_indirect = any(re.search(indirect, " " + ast.unparse(node)) for node in reached)
        reached = [node for node in unused if _only_defines(node) in names or is_indirect]
        unused.difference_update(reached)
    return {k: [node for node in nodes if node not in unused] for k, nodes in statements.items()}


def _import_root(path: str) -> Path:
    """The folder from which a module's file is imported."""
    file = Path(os.path.normpath(path))
    for name, module in list(sys.modules.items()):
        if observer.file_of(module) == path:
            return file.parents[name.count(".") + (file.stem == "__init__")]
    return file.parent


def _recall_imports(path: str) -> None:
    """For a module that was imported before anyone watched, take its import statements instead."""
    if path in observer.LOADED_BY:
        return
    loaded, names = observer.LOADED_BY[path], list[str]()
    package = ".".join(Path(os.path.normpath(path)).parent.relative_to(_import_root(path)).parts)
    for statement in _statements(observer.present_contents(path)):
        is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)
        for node in () if is_definition else ast.walk(statement):
            if isinstance(node, ast.Import):
                names += (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += (f"{base}.{alias.name}" for alias in node.names)
    loaded.update(observer.users_modules(names))
    for file in loaded:
        _recall_imports(file)


@dataclass(frozen=True)
class UserCode:
    """Some modules of the user's, and all that importing them loaded.

    Attributes:
        roots: the modules' files. Their names do not count.
        optional: the names of other methods, which count only if the rest names them.
    """

    roots: tuple[str, ...]
    optional: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.roots)

    @functools.cached_property
    def home(self) -> Path:
        return _import_root(self.roots[0])

    @functools.cached_property
    def keys(self) -> set[str]:
        for root in self.roots:
            _recall_imports(root)
        found = observer.closure(self.roots)
        for key in found - observer.CONTENTS.keys():
            observer.CONTENTS[key] = observer.present_contents(key)
        return found

    def name_of(self, key: str) -> str:
        """A key that stays the same when the code is moved, if the file would move with it."""
        path = Path(os.path.normpath(key))
        return str(path.relative_to(self.home)) if path.is_relative_to(self.home) else key

    def present_version(self, name: str) -> str:
        return file_version(name if name.startswith("$") else self.home / name)

    def changed_among(self, reads: Mapping[str, str]) -> bool:
        return any(self.present_version(name) != version for name, version in reads.items())

    def versions_of(self, key: str) -> dict[str, str]:
        """By name, the hashes of a key that was loaded after the import, and of what it loaded."""
        keys = observer.closure([key]) - self.keys
        return {self.name_of(key): _hash(key, observer.CONTENTS[key]) for key in keys}

    @functools.cached_property
    def _modules(self) -> dict[str, str]:
        """The key of each module, by the relative path under which a copy can be imported."""
        modules = {key: self.name_of(key) for key in sorted(self.keys) if key.endswith(".py")}
        return {
            os.path.relpath(key, _import_root(key)) if os.path.isabs(name) else name: key
            for key, name in modules.items()
        }

    def _module_hashes(self, sources: Mapping[str, bytes]) -> dict[str, str]:
        imports = ast.Import | ast.ImportFrom
        return {
            name: digest(_plain(nodes))
            for name, nodes in _without_unused(sources, self.optional).items()
            # A plugin that holds only other methods merely passes the import on.
            if self._modules[name] not in self.roots
            or not all(isinstance(n, imports) for n in nodes)
        }

    @functools.cached_property
    def _hashes(self) -> dict[str, str]:
        return self._module_hashes({k: observer.CONTENTS[key] for k, key in self._modules.items()})

    @functools.cached_property
    def version(self) -> str:
        modules = [
            ("" if self._modules[k] in self.roots else k, v) for k, v in self._hashes.items()
        ]
        others = self.keys - set(self._modules.values())
        settings = [(os.path.basename(key), _hash(key, observer.CONTENTS[key])) for key in others]
        return digest(sorted(modules + settings))[:8]

    def is_kept_in(self, folder: Path) -> bool:
        """Whether a copy that an older release kept is this code, as far as it goes."""
        kept = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*.py")}
        roots = {name for name, key in self._modules.items() if key in self.roots}
        now = {name: observer.CONTENTS[key] for name, key in self._modules.items()}
        then = {name: kept.get(name, source) for name, source in now.items()}
        if renamed := roots - kept.keys():
            candidates = (then | dict.fromkeys(renamed, source) for source in kept.values())
            return any(self._module_hashes(sources) == self._hashes for sources in candidates)
        return self._module_hashes(then) == self._hashes

    def files(self, reads: Iterable[str] = ()) -> dict[str, bytes]:
        """By relative path, the files that a copy of this code needs, with what runs read."""
        sources = {name: observer.CONTENTS[key] for name, key in self._modules.items()}
        return self.small_files([*map(self.name_of, self.keys), *reads]) | sources

    def small_files(self, names: Iterable[str]) -> dict[str, bytes]:
        """Those of `names` that are settings files beside the code. Hidden ones may be secret."""
        paths = {name: self.home / name for name in names if not name.startswith(("$", ".", "/"))}
        return {
            name: path.read_bytes()
            for name, path in paths.items()
            if path.is_file() and path.stat().st_size <= _LARGEST_KEPT
        }

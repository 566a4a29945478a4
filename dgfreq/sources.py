"""A version for a user's code, which changes when what the code does may have changed.

The version is a hash of syntax trees, so comments, docstrings, layout and file names do not count.
Neither do definitions that the code never names: of two methods in one file, an edit to one leaves
the other's version as it was.
"""

import ast
import copy
import functools
import importlib.util
import re
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from dgfreq.files import digest

# Code that uses one of these can reach a definition without naming it, so all of them count.
_INDIRECT = {"globals", "eval", "exec", "__subclasses__", "__init_subclass__", "metaclass"}
_NOT_CODE = {"annotation", "returns", "type_comment", "type_params", "kind"}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class UserCode(NamedTuple):
    """A version, and the files behind it by the relative paths under which they are imported."""

    version: str
    files: dict[str, Path]


@dataclass
class _Statement:
    """A top-level statement. It counts if it `defines` nothing, or a name that is used."""

    module: ModuleSpec
    node: ast.stmt
    defines: set[str]


def _is_text(node: Any) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _is_prose(node: Any) -> bool:
    """A docstring, or a hyperparameter's `doc`."""
    if isinstance(node, ast.keyword):
        return node.arg == "doc"
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and _is_text(node.value))


def _plain(node: Any) -> Any:
    """A syntax tree as lists and text. Unlike `ast.dump`, it is the same in every Python."""
    if isinstance(node, list):
        return [_plain(item) for item in node if not _is_prose(item)]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = [(name, value) for name, value in ast.iter_fields(node) if name not in _NOT_CODE]
    return [type(node).__name__, *([k, _plain(v)] for k, v in fields if v not in (None, []))]


def _walk(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for name, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and name not in _NOT_CODE and not _is_prose(child):
                yield from _walk(child)


def _names_used(node: ast.AST) -> Iterator[str]:
    for part in _walk(node):
        if isinstance(part, ast.Name | ast.Attribute | ast.alias | ast.keyword | ast.Constant):
            fields = ("id", "attr", "name", "arg", "value")
            yield from (v for field in fields if isinstance(v := getattr(part, field, None), str))
        if isinstance(part, ast.Call) and re.match(r"(getattr|vars)\((?!self\b)", _call(part)):
            if not (len(part.args) > 1 and _is_text(part.args[1])):
                yield "globals"
        elif isinstance(part, ast.Attribute) and part.attr == "__dict__":
            yield "" if ast.unparse(part.value) == "self" else "globals"


def _call(node: ast.Call) -> str:
    """The start of a call, as in "getattr(self"."""
    name = getattr(node.func, "id", getattr(node.func, "attr", ""))
    return f"{name}({getattr(node.args[0], 'id', '') if node.args else ''}"


def _modules_imported(node: ast.AST, package: str | None) -> Iterator[str]:
    for part in _walk(node):
        if isinstance(part, ast.Import):
            yield from (alias.name for alias in part.names)
        elif isinstance(part, ast.ImportFrom) and (package or not part.level):
            base = importlib.util.resolve_name("." * part.level + (part.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in part.names)
        elif isinstance(part, ast.Call) and _call(part).startswith("import_module("):
            yield from (arg.value for arg in part.args[:1] if _is_text(arg))  # type: ignore[attr-defined]


@functools.cache
def _library_folders() -> list[Path]:
    paths = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    return [
        Path(p).resolve() for p in (*paths, *site.getsitepackages(), site.getusersitepackages())
    ]


def _is_library(path: Path) -> bool:
    installed = {"site-packages", "dist-packages"}.intersection(path.parts)
    return bool(installed) or any(map(path.resolve().is_relative_to, _library_folders()))


def _find(dotted: str) -> Iterator[ModuleSpec]:
    """The packages that lead to a module, and the module. Nothing is imported."""
    parts, spec = dotted.split("."), None
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        if loaded := getattr(sys.modules.get(name), "__spec__", None):
            spec = loaded
        elif spec:
            spec = PathFinder.find_spec(
                parts[depth - 1], list(spec.submodule_search_locations or ())
            )
            if spec:
                spec.name = name
        else:
            spec = importlib.util.find_spec(name) if name and name not in sys.modules else None
        if spec is None:
            return
        yield spec


def _defined_by(node: ast.stmt) -> set[str]:
    """The names that a statement defines, if it does nothing else."""
    if isinstance(node, _DEFINITIONS) and not node.name.startswith("__"):
        harmless = r"\w+\.register|register_model|torch\.\w+.*|staticmethod|dataclass.*"
        if all(re.fullmatch(harmless, ast.unparse(own)) for own in node.decorator_list):
            return {node.name}
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        calls = any(isinstance(part, ast.Call) for part in _walk(node))
        if not calls and all(isinstance(target, ast.Name) for target in targets):
            return {ast.unparse(target) for target in targets}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in node.names} - {"*"}
    return set()


def _statements(module: ModuleSpec) -> Iterator[_Statement]:
    for node in ast.parse(Path(str(module.origin)).read_bytes()).body:
        is_script = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:  # One by one, so that their grouping does not count.
                single = copy.copy(node)
                single.names = [alias]
                yield _Statement(module, single, _defined_by(single))
        elif not (is_script or _is_prose(node)):
            yield _Statement(module, node, _defined_by(node))


def user_code(module_name: str, names: Sequence[str] = (), everything: bool = False) -> UserCode:
    """The code that importing a module runs, and that the definitions `names` in it can reach.

    That covers the user's own modules which it imports: those of its package, and those outside
    Python's library folders. With `everything`, all their definitions count.
    """
    home = module_name.partition(".")[0]
    modules: dict[str, ModuleSpec] = {}
    waiting: list[_Statement] = []
    counted: list[_Statement] = []
    used = {*names, *_INDIRECT} if everything else set(names)

    def visit(dotted: str) -> None:
        package = dotted.partition(".")[0]
        for spec in _find(dotted) if package != "dgfreq" else ():
            origin = str(spec.origin)
            is_own = origin.endswith(".py") and (package == home or not _is_library(Path(origin)))
            if is_own and origin not in modules:
                modules[origin] = spec
                statements = list(_statements(spec))
                waiting.extend(statements)
                # Importing a module of the user's runs it, whether or not its name is used.
                for own in statements:
                    if isinstance(own.node, ast.Import | ast.ImportFrom):
                        follow(own)

    def follow(statement: _Statement) -> None:
        for dotted in _modules_imported(statement.node, statement.module.parent):
            visit(dotted)

    visit(module_name)
    while reached := [s for s in waiting if not s.defines or used & (s.defines | _INDIRECT)]:
        waiting[:] = [s for s in waiting if not any(s is other for other in reached)]
        counted += reached
        for statement in reached:
            used.update(_names_used(statement.node))
            follow(statement)

    versions = [_version([s for s in counted if s.module is spec]) for spec in modules.values()]
    files = {_relative_path(spec): Path(origin) for origin, spec in modules.items()}
    versions = sorted(filter(None, versions))
    return UserCode(digest(versions)[:8] if versions else "", files)


def _version(statements: list[_Statement]) -> str:
    """A hash of one module's code. The order of its imports does not count."""
    nodes = [statement.node for statement in statements]
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    others = sorted((node for node in nodes if node not in imports), key=lambda node: node.lineno)
    return digest(sorted(digest(_plain(n)) for n in imports), _plain(others)) if nodes else ""


def _relative_path(module: ModuleSpec) -> str:
    depth = module.name.count(".") + 1 + (module.submodule_search_locations is not None)
    return "/".join(Path(str(module.origin)).parts[-depth:])

"""Write reference.md from the docstrings: python docs/make_reference.py"""

import ast
import dataclasses
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# The public names of each module. None stands for its `__all__`.
PUBLIC = {
    "dgfreq": ["fit", "load", "predictions"],
    "dgfreq.notebook": ["TrainedRun"],
    "dgfreq.registry": ["Registry"],
    "dgfreq.algorithms": ["Algorithm"],
    "dgfreq.augment.policies": ["Transform"],
    "dgfreq.adaptation": ["Adapter"],
    "dgfreq.hparams": ["HParam", "Fixed", "Uniform", "LogUniform", "Choice"],
    "dgfreq.datasets": ["Dataset", "ImageFolderDomains", "Data", "Domain", "Source"],
    "dgfreq.training.callbacks": ["Callback"],
    "dgfreq.metrics": ["Metric", "Predictions"],
    "dgfreq.fourier": None,
    "dgfreq.reporting": None,
    "dgfreq.analysis": None,
    "dgfreq.bridge": ["register"],
    "dgfreq.errors": ["UserError"],
}
# Methods that only dgfreq itself calls.
_INTERNAL = """
    holding_varying check_scalars frozen_weights weights_to_predict load_weights tolerate
    spellings read_domains published_sizes list_places lists label_of_class draw search check
    all_classes joined scale digits
""".split()
_HEADING = """\
# Python reference

`python docs/make_reference.py` writes this page from the docstrings. Images are tensors of shape
(B, C, H, W) with values in [0, 1]. Radii are in cycles per image, and DC is the frequency 0.
"""


def _call(name: str, arguments: list[str], returns: str = "") -> str:
    line = f"{name}({', '.join(arguments)}){returns}"
    lines = "".join(f"    {argument},\n" for argument in arguments)
    return line if len(line) <= 100 else f"{name}(\n{lines}){returns}"


def _signature(node: ast.FunctionDef) -> str:
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    if any("property" in ast.unparse(decorator) for decorator in node.decorator_list):
        return f"{node.name}{returns}"
    defaults = [f" = {ast.unparse(value)}" for value in node.args.defaults]
    defaults = [""] * (len(node.args.args) - len(defaults)) + defaults
    arguments = [ast.unparse(a) + d for a, d in zip(node.args.args, defaults, strict=True)]
    arguments += [f"**{ast.unparse(node.args.kwarg)}"] if node.args.kwarg else []
    return _call(node.name, [a for a in arguments if a not in ("self", "cls")], returns)


def _class_signature(node: ast.ClassDef, cls: type) -> str:
    """How to make one, for a class of plain values. For others, what it derives from."""
    if dataclasses.is_dataclass(cls) or hasattr(cls, "_fields"):
        parameters = inspect.signature(cls).parameters.values()
        return _call(
            node.name, [p.name if p.default is p.empty else f"{p.name}=…" for p in parameters]
        )
    bases = ", ".join(map(ast.unparse, node.bases))
    return f"class {node.name}({bases})" if bases else f"class {node.name}"


def _markdown(docstring: str) -> str:
    """The indented lines under "Args:" and the like become a list."""
    text = re.sub(r"^(\w[\w ]*:)\n(?= {4})", r"\1\n\n", docstring, flags=re.M)
    text = re.sub(r"^ {4}(\w+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.M)
    return re.sub(r"^ {8}", "  ", re.sub(r"^ {4}(?! )", "- ", text, flags=re.M), flags=re.M)


def _entry(path: str, value: Any) -> Iterator[str]:
    (node,) = ast.parse(inspect.getsource(value)).body
    assert isinstance(node, ast.FunctionDef | ast.ClassDef)
    if not (docstring := ast.get_docstring(node)):
        raise ValueError(f"{path} is public, and so needs a docstring.")
    is_class = isinstance(node, ast.ClassDef)
    signature = _class_signature(node, value) if is_class else _signature(node)
    yield from (f"### `{node.name}`", f"```text\n{signature}\n```", _markdown(docstring))
    for method in (own for own in node.body if is_class and isinstance(own, ast.FunctionDef)):
        is_public = not method.name.startswith("_") and method.name not in _INTERNAL
        if is_public and (docstring := ast.get_docstring(method)):
            yield f"#### `{node.name}.{method.name}`"
            yield from (f"```text\n{_signature(method)}\n```", _markdown(docstring))


def reference() -> str:
    parts = [_HEADING, "\n".join(f"- [`{name}`](#{name.replace('.', '')})" for name in PUBLIC)]
    for module_name, names in PUBLIC.items():
        module = importlib.import_module(module_name)
        parts += [f"## `{module_name}`", inspect.getdoc(module) or ""]
        for name in names or module.__all__:
            if callable(value := getattr(module, name)):
                parts += _entry(f"{module_name}.{name}", value)
            else:
                parts += [f"### `{name}`", ", ".join(f"`{item}`" for item in value)]
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference(), encoding="utf-8")

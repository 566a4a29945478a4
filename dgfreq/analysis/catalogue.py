"""Which diagnostics there are, and their settings. Importing this needs no torch."""

import ast
import importlib
from pathlib import Path
from typing import Any

import msgspec

from dgfreq.errors import UserError, suggest
from dgfreq.registry import DIAGNOSTICS

# In the report's order. Each has a module of its name in `diagnostics`.
BUILT_IN = """
    reliance bands heatmap critical_band shortcuts gradients change_rate indicators corruption parts
    gradcam variance hog curves tsne density amplitude spectra_tsne confusion training sensitivity
""".split()
_USUAL_IMAGES = 512


class Options(msgspec.Struct, frozen=True):
    """What decides a diagnostic's result, beside the checkpoint and the data.

    Attributes:
        max_images: per domain; 0 means all, and None the usual number.
        radii: empty for those that suit the image size.
    """

    max_images: int | None = None
    radii: tuple[float, ...] = ()
    range_mode: str = "minmax"
    precision: str = "auto"

    @property
    def images(self) -> int:
        return _USUAL_IMAGES if self.max_images is None else self.max_images


def one_line_on(name: str) -> str:
    """What a built-in diagnostic shows, without importing it."""
    source = Path(__file__).with_name("diagnostics").joinpath(f"{name}.py").read_bytes()
    return (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]


def all_names() -> list[str]:
    """The built-in ones, and those of the plugins that have been loaded."""
    return list(dict.fromkeys([*BUILT_IN, *DIAGNOSTICS.names()]))


def diagnostic_named(name: str) -> Any:
    """An instance. A built-in is imported only now, so curves of records need no torch."""
    if name in BUILT_IN:
        importlib.import_module(f"dgfreq.analysis.diagnostics.{name}")
    elif name not in DIAGNOSTICS.names():
        hint = suggest(name, ["report", *all_names()])
        raise UserError(f"Unknown diagnostic {name!r}. {hint} A plugin's needs --plugin.")
    return DIAGNOSTICS.get(name)()

"""The look of every figure."""

import base64
import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

# Okabe and Ito's colours, which colour-blind readers can tell apart, and then others that are as
# far from them as possible. Markers help with those.
PALETTE = (
    *("#000000", "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#7B3294", "#8C8C8C"),
    *("#8C510A", "#17BECF", "#A6B727", "#E7298A", "#1B4D1B", "#B9A6E8", "#800020"),
)
# As matplotlib names them, and as a page shows them.
MARKERS = dict(zip("osD^vP<X>*", "●■◆▲▼✚◀✖▶★", strict=True))
_FIXED_COLOURS = ("ERM", "PhaMa", "AmplitudeMix", "FACT")
_FONT = "DejaVu Sans"


def styled() -> Any:
    """A context in which figures are made and saved. Users' text is never read as TeX."""
    return matplotlib.rc_context(
        {
            "font.size": 8.5,
            "axes.titlesize": 8.5,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "font.family": [_FONT],
            "legend.frameon": False,
            "pdf.fonttype": 42,
            "text.parse_math": False,
        }
    )


def colours(labels: Iterable[str]) -> dict[str, str]:
    """A colour per row label. The main algorithms keep theirs in every figure of every sweep."""
    labels = list(dict.fromkeys(labels))
    assigned: dict[str, str] = {}
    for label in sorted(labels):
        if (algorithm := label.partition(" (")[0]) in _FIXED_COLOURS:
            colour = PALETTE[_FIXED_COLOURS.index(algorithm)]
            if colour not in assigned.values():
                assigned[label] = colour
    free = itertools.cycle([c for c in (*PALETTE[1:], PALETTE[0]) if c not in assigned.values()])
    return {label: assigned.get(label) or next(free) for label in labels}


def marker(label: str, colours: Mapping[str, str]) -> str:
    return list(MARKERS)[list(colours).index(label) % len(MARKERS)]


def look(label: Any, colours: Mapping[str, str]) -> dict[str, Any]:
    """The colour and marker of a label, as arguments of `plot` or `scatter`."""
    return {"color": colours[str(label)], "marker": marker(str(label), colours)}


@functools.cache
def _letters_of(font: str) -> frozenset[str]:
    try:
        return frozenset(map(chr, FT2Font(font).get_charmap()))
    except (OSError, RuntimeError):
        return frozenset()


def give_fonts(figure: Figure) -> str:
    """Add installed fonts for letters that matplotlib's lacks. Returns those that none has."""
    texts = figure.findobj(Text)
    letters = {letter for text in texts for letter in text.get_text() if letter.isprintable()}
    lacking, families = letters - _letters_of(font_manager.findfont(_FONT)), [_FONT]
    for font in sorted(font_manager.findSystemFonts()) if lacking else ():
        if lacking & _letters_of(font):
            font_manager.fontManager.addfont(font)
            families.append(FT2Font(font).family_name)
            lacking -= _letters_of(font)
    for text in texts if len(families) > 1 else ():
        text.set_fontfamily(families)
    return "".join(sorted(lacking))


def data_uri(content: bytes, kind: str = "image/png") -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"

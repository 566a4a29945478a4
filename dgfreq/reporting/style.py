"""The look of every figure."""

import base64
import io
from collections.abc import Iterable
from typing import Any

import matplotlib
from matplotlib.figure import Figure

# Okabe and Ito's palette, then Paul Tol's muted one: both are safe for colour-blind readers.
PALETTE = (
    *("#000000", "#D55E00", "#56B4E9", "#009E73", "#0072B2", "#E69F00", "#CC79A7"),
    *("#332288", "#88CCEE", "#44AA99", "#117733", "#999933", "#CC6677", "#882255", "#AA4499"),
)
MARKERS = "osD^vP<X>*"
_OWN_COLOUR = ("ERM", "PhaMa", "AmplitudeMix", "FACT", "HARS", "CDES", "APR")


def styled() -> Any:
    """A context in which figures are made and saved. Users' text is never read as TeX."""
    return matplotlib.rc_context(
        {
            "font.size": 9,
            "axes.titlesize": 9,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "figure.constrained_layout.use": True,
            "legend.frameon": False,
            "pdf.fonttype": 42,
            "savefig.dpi": 150,
            "text.parse_math": False,
        }
    )


def colours(labels: Iterable[str]) -> dict[str, str]:
    """A colour per row label. The main algorithms keep theirs in every figure of every sweep."""
    labels = sorted(set(labels))
    assigned: dict[str, str] = {}
    for label in labels:
        if (algorithm := label.partition(" (")[0]) in _OWN_COLOUR:
            colour = PALETTE[_OWN_COLOUR.index(algorithm)]
            if colour not in assigned.values():
                assigned[label] = colour
    free = [c for c in (*PALETTE[7:], *PALETTE[:7]) if c not in assigned.values()]
    others = (label for label in labels if label not in assigned)
    return assigned | {label: free[n % len(free)] for n, label in enumerate(others)}


def png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()


def data_uri(image: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(image).decode()}"

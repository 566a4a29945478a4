"""Grids of panels and their legends, for all figures."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from dgfreq.reporting.style import MARKERS, PALETTE

Colours = Mapping[str, str]
RADIUS = "Radius (cycles per image)"
FREQUENCY = "Frequency (cycles per image)"


def grid(
    rows: int, columns: int, size: tuple[float, float] = (2.3, 2.0), **shared: Any
) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(max(5.0, size[0] * columns + 0.6), size[1] * rows + 0.9))
    return figure, figure.subplots(rows, columns, squeeze=False, **shared)


def wrapped(text: Any, width: int = 28) -> str:
    return textwrap.fill(str(text), width, max_lines=4)


def by_model(
    table: pd.DataFrame, **shared: Any
) -> tuple[Figure, Iterator[tuple[Any, pd.DataFrame]]]:
    """A panel for each algorithm (across) and target (down), with its part of the table."""
    algorithms, targets = (list(table[name].unique()) for name in ("algorithm", "target"))
    figure, axes = grid(len(targets), len(algorithms), **shared)
    parts = dict(list(table.groupby(["target", "algorithm"])))
    found = []
    for (row, column), panel in np.ndenumerate(axes):
        if (own := parts.get((targets[row], algorithms[column]))) is None:
            panel.remove()
        else:
            panel.set_title(f"{wrapped(algorithms[column])}\ntarget {targets[row]}")
            found.append((panel, own))
    return figure, iter(found)


def marker(label: str, colours: Colours) -> str:
    return MARKERS[list(colours).index(label) % len(MARKERS)]


def categories(names: Sequence[Any]) -> dict[str, str]:
    """Colours for classes or domains."""
    return {name: PALETTE[(1 + n) % len(PALETTE)] for n, name in enumerate(dict.fromkeys(names))}


def legend(
    figure: Figure, labels: Sequence[str], colours: Colours, dashes: Mapping[str, str] | None = None
) -> None:
    """Below the panels. With more entries than colours, a legend would mislead."""
    labels = list(dict.fromkeys(labels))[: len(PALETTE) + 1]
    if len(labels) > len(PALETTE):
        return
    handles = [Line2D([], [], color=colours[k], marker=marker(k, colours), ms=4) for k in labels]
    handles += [Line2D([], [], color="grey", ls=dash) for dash in (dashes or {}).values()]
    texts = [wrapped(text, 40) for text in (*labels, *(dashes or {}))]
    longest = max(len(line) for text in texts for line in text.splitlines())
    columns = max(1, int(figure.get_figwidth() / (0.6 + 0.075 * longest)))
    figure.legend(handles, texts, loc="outside lower center", ncols=columns)


def seed_lines(
    panel: Any,
    table: pd.DataFrame,
    x: str,
    y: str,
    colours: Colours,
    scale: float = 1,
    ls: str = "-",
) -> None:
    """A line per algorithm: the mean over its runs, in a band of one standard error."""
    for label, own in table.groupby("algorithm", sort=False):
        runs = own.groupby([x, "run"])[y].mean().groupby(x)
        mean, error = scale * runs.mean(), scale * runs.std(ddof=0) / np.sqrt(runs.count())
        sign = marker(str(label), colours) if ls == "-" and len(mean) < 12 else None
        panel.plot(mean.index, mean, ls, color=colours[str(label)], marker=sign, ms=3, lw=1.2)
        panel.fill_between(
            mean.index, mean - error, mean + error, color=colours[str(label)], alpha=0.15, lw=0
        )

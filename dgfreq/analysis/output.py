"""Writing the diagnostics' tables and figures, and the report."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from dgfreq.analysis import pictures, plots
from dgfreq.analysis.catalogue import DIAGNOSTICS
from dgfreq.analysis.correlation import correlations
from dgfreq.files import write_bytes
from dgfreq.reporting import leaderboard, style
from dgfreq.reporting.formats import to_csv
from dgfreq.reporting.page import Section, page
from dgfreq.reporting.tables import Leaderboard

Tables = Mapping[str, pd.DataFrame]


def _write_csv(table: pd.DataFrame, path: Path) -> None:
    public = [name for name in table.columns if not name.startswith("_")]
    write_bytes(path, to_csv(table[public].to_dict("records"), public).encode())


def _figures(name: str, tables: Tables) -> Iterator[tuple[str, Figure]]:
    """A figure per dataset, with the stem of its file name."""
    labels = (
        label for table in tables.values() for label in table.get("algorithm", pd.Series()).unique()
    )
    colours, draw = style.colours(labels), getattr(plots, name, None) or getattr(pictures, name)
    datasets = tables[name].groupby("dataset", sort=False)
    for dataset, own in datasets:
        if name == "hog" and "variance" in tables:
            models = tables["variance"]
            own = pd.concat(
                [own, models[(models["dataset"] == dataset) & (models["role"] == "target")]]
            )
        figure = draw(own, colours)
        figure.suptitle(f"{DIAGNOSTICS[name].title}: {dataset}")
        suffix = re.sub(r"[^\w-]+", "_", f"_{dataset}").rstrip("_") if len(datasets) > 1 else ""
        yield name + suffix, figure


def _sample(table: pd.DataFrame) -> str:
    low, high = table["images"].min(), table["images"].max()
    images = f"{low if low == high else f'{low} to {high}'} images"
    models = f"{table['run'].nunique()} models, each on " if "run" in table else ""
    mode = (
        f" Filtered images are scaled by {table['range_mode'].iloc[0]}."
        if "range_mode" in table
        else ""
    )
    return f"{models}{images}{' per domain' * ('domain' in table)}.{mode}"


def write_outputs(
    tables: Tables,
    wanted: Sequence[str],
    problems: Sequence[str],
    output: Path,
    page_of: Sequence[str | Path] | None,
) -> None:
    """With `page_of`, also `index.html`, headed by the leaderboard of those folders."""
    sections = []
    for name in (name for name in wanted if name in tables):
        _write_csv(tables[name], output / f"{name}.csv")
        if name == "indicators":
            _write_csv(correlations(tables[name]), output / "correlations.csv")
        images = []
        with style.styled():
            for stem, figure in _figures(name, tables):
                images.append(style.png(figure))
                write_bytes(output / f"{stem}.png", images[-1])
                figure.set_layout_engine("none")  # It has been laid out once.
                figure.savefig(buffer := io.BytesIO(), format="pdf")
                write_bytes(output / f"{stem}.pdf", buffer.getvalue())
        about = DIAGNOSTICS[name]
        sections.append(Section(about.title, about.guide, _sample(tables[name]), images))
    if page_of is not None:
        board = Leaderboard([], [])
        if page_of:
            board = leaderboard(
                page_of, ["usual"], diagnostics=output if "indicators" in tables else None
            )
        write_bytes(
            output / "index.html", page("Frequency-bias report", board, sections, problems).encode()
        )

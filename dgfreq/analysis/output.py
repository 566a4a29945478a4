"""Writing each diagnostic's tables and figures, and the report's list of comparisons."""

import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from urllib.parse import quote

import pandas as pd
from matplotlib.figure import Figure

from dgfreq.analysis.base import Colours, Diagnostic, Measure, Sweeps
from dgfreq.analysis.catalogue import diagnostic_named
from dgfreq.analysis.comparisons import Comparison, comparisons_figure, comparisons_table
from dgfreq.errors import UserError
from dgfreq.files import usable_cores, write_bytes
from dgfreq.reporting import style
from dgfreq.reporting.cells import to_csv
from dgfreq.reporting.page import Exhibit, Finding, Section
from dgfreq.reporting.sheet import Sheet, plate_of
from dgfreq.tasks.child import in_children

_PREDICTIONS_AS_LABELS = (
    "The folder's classes are not the model's, so an image's label is the model's own prediction "
    "for it, and accuracy means agreement with that."
)


@dataclass
class Output:
    """What became of a diagnostic. Without a table it has `needs`, or else a `problem`."""

    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    section: Section | None = None
    measures: list[Measure] = field(default_factory=list)
    sentences: list[Finding] = field(default_factory=list)
    needs: str = ""
    problem: str = ""


def figure(name: str, table: pd.DataFrame, colours: Colours | None = None) -> Figure | str:
    """A diagnostic's figure for one dataset, or the sentence that there is nothing to show.

    The table may be one of `analyze`'s, a CSV file of its, or what the diagnostic's function
    returned. A column "algorithm" tells several models apart.
    """
    usual = {"algorithm": "model", "target": "images", "domain": "images", "role": "target"}
    table = table.assign(**{k: v for k, v in (usual | {"trial": 0}).items() if k not in table})
    if "run" not in table:
        table = table.assign(run=table["algorithm"])
    colours = colours or style.colours(table["algorithm"].dropna())
    with style.styled():
        drawn = diagnostic_named(name).figure(table, colours)
        if isinstance(drawn, Sheet):
            drawn.arrange()
    return drawn


def _write_csv(table: pd.DataFrame, path: Path) -> None:
    public = [name for name in table.columns if not name.startswith("_")]
    write_bytes(path, to_csv(table[public].to_dict("records"), public).encode())


def _exhibit(drawn: Figure | str, caption: str, stem: Path, csv_files: Sequence[str]) -> Exhibit:
    png, pdf = (stem.with_name(f"{stem.name}.{kind}") for kind in ("png", "pdf"))
    if isinstance(drawn, str):
        for outdated in (png, pdf):
            outdated.unlink(missing_ok=True)
        return Exhibit("", drawn, None, [(file, quote(file)) for file in csv_files])
    with style.styled():
        plate = plate_of(drawn)
    write_bytes(png, plate.png)
    write_bytes(pdf, plate.pdf)
    links = [(file, quote(file)) for file in (pdf.name, *csv_files)]
    return Exhibit("", caption, plate._replace(pdf=b""), links)


def comparisons_section(comparisons: Sequence[Comparison], folder: Path) -> Section:
    _write_csv(table := comparisons_table(comparisons), folder / "comparisons.csv")
    with style.styled():
        sheet = comparisons_figure(comparisons, style.colours(table["algorithm"]))
    exhibit = _exhibit(sheet, "", folder / "comparisons", ["comparisons.csv"])
    return Section("comparisons", "Comparisons", [exhibit])


def _table(
    diagnostic: Diagnostic, measured: Mapping[str, pd.DataFrame], name: str, sweeps: Sweeps
) -> pd.DataFrame:
    table = measured.get(name)
    if diagnostic.OF == "records" and sweeps.folders:
        table = diagnostic.measure(sweeps)
    used = {other: measured[other] for other in diagnostic.USES if other in measured}
    if table is None and not (used and diagnostic.OF == "tables"):
        return pd.DataFrame()
    return diagnostic.combine(pd.DataFrame() if table is None else table, used)


def _present(
    name: str, measured: Mapping[str, pd.DataFrame], sweeps: Sweeps, labels: list[str], folder: Path
) -> Output:
    diagnostic = diagnostic_named(name)
    output = Output(_table(diagnostic, measured, name, sweeps))
    if not len(output.table):
        return Output(needs=diagnostic.NEEDS)
    tables = {name: output.table} | dict(diagnostic.other_tables(output.table))
    for stem, table in tables.items():
        _write_csv(table, folder / f"{stem}.csv")
    colours = style.colours([*labels, *output.table.get("algorithm", pd.Series()).dropna()])
    exhibits, datasets, stems = [], output.table.groupby("dataset", sort=False), set[str]()
    for dataset, rows in datasets:
        heading = str(dataset) if len(datasets) > 1 else ""
        stem = re.sub(r"[^\w-]+", "_", f"{name}_{heading}").rstrip("_") if heading else name
        stems.add(stem := f"{stem}_{len(stems)}" if stem in stems else stem)
        caption = diagnostic.caption(rows)
        if "own predictions" in set(rows.get("labels", ())):
            caption += f" {_PREDICTIONS_AS_LABELS}"
        files = [f"{key}.csv" for key in tables]
        exhibit = _exhibit(figure(name, rows, colours), caption, folder / stem, files)
        exhibits.append(exhibit._replace(heading=heading))
        prefix = f"{heading}: " if heading else ""
        for item in diagnostic.summary(rows):
            if isinstance(item, str):
                output.sentences.append(Finding(prefix + item, name))
            else:
                title = prefix + (item.name or diagnostic.TITLE or name)
                output.measures.append(item._replace(name=title))
    output.section = Section(name, diagnostic.TITLE or name, exhibits)
    return output


def _or_problem(name: str, present: Callable[[], Output]) -> Output:
    """A plugin's fault must not cost the other diagnostics."""
    try:
        return present()
    except UserError as error:
        return Output(problem=f"{name}: {error}")
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return Output(problem=f"{name}: {error!r}, in line {place.lineno} of {place.filename}.")


def present_all(
    names: Sequence[str],
    measured: Mapping[str, pd.DataFrame],
    sweeps: Sweeps,
    folder: Path,
    plugins: Sequence[str],
) -> dict[str, Output]:
    """Write all tables and figures, in child processes that may run the user's code."""
    labels = [label for table in measured.values() for label in table.get("algorithm", ())]

    def present(share: Sequence[str]) -> dict[str, Output]:
        return {
            name: _or_problem(name, partial(_present, name, measured, sweeps, labels, folder))
            for name in share
        }

    workers = min(len(names), usable_cores(), 8)
    shares = in_children([partial(present, names[n::workers]) for n in range(workers)], plugins)
    outputs = {name: output for share in shares for name, output in share.items()}
    return {name: outputs[name] for name in names}

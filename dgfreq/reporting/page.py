"""One self-contained HTML page, for leaderboards and for reports."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jinja2

from dgfreq.metrics import metric_named
from dgfreq.reporting import style
from dgfreq.reporting.cells import cells_as_csv
from dgfreq.reporting.diagnostics import INDICATOR_TERMS
from dgfreq.reporting.labels import describe, rounded, show
from dgfreq.reporting.layouts import AVERAGE, DRAWS, SEEDS
from dgfreq.reporting.sheet import Plate, Sheet, plate_of, wrapped
from dgfreq.reporting.tables import Cell, Leaderboard, Table
from dgfreq.runs.collect import distinct_names
from dgfreq.spec import target_name

_TERMS = {
    AVERAGE: "the unweighted mean of the columns before it",
    SEEDS: "how often training was repeated. A cell is their mean, ± its standard error",
    DRAWS: "the sets of hyperparameters among which each run was chosen",
    "vs": "the difference, with its 95% interval. It is clear only if that excludes 0",
} | INDICATOR_TERMS
# As many points as one panel shows legibly.
_POINTS = 20


class Exhibit(NamedTuple):
    """A figure, after its caption and with the links to its files. Or else only the caption."""

    heading: str
    caption: str
    plate: Plate | None = None
    files: Sequence[tuple[str, str]] = ()


class Section(NamedTuple):
    """A diagnostic in a report."""

    name: str
    title: str
    exhibits: Sequence[Exhibit]


class Finding(NamedTuple):
    """A sentence at the top of a report, and the id of the section or panel that shows it."""

    text: str
    section: str = ""


def _plot(table: Table, colours: dict[str, str]) -> Sheet:
    rows = [row for row in table.rows if not row.quoted]
    sheet, most = Sheet(), min(5, max(1, _POINTS // len(rows)))
    for start in range(0, len(table.plotted), most):
        columns = table.plotted[start : start + most]
        unit = (
            "Error (%)" if table.kind == "mce" else metric_named(table.metric or "accuracy").heading
        )
        panel = sheet.panel(table.dataset, y=unit, margins=(0.62, 0.7, 0.14))
        for number, row in enumerate(rows):
            shift = 0.7 * ((number + 0.5) / len(rows) - 0.5)
            for x, cell in enumerate(map(row.cells.get, columns)):
                if cell and cell.mean is not None:
                    look = style.look(row.label, colours)
                    panel.errorbar(x + shift, cell.mean, cell.stderr, ms=4, lw=1, **look)
                    if len(cell.values) > 1:
                        sheet.note("Bars are ± one standard error over seeds.")
        names = [wrapped(name, 14, 1) for name in columns]
        is_crowded = max(map(len, names)) * len(names) > 26
        turned: Any = (
            {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
        )
        panel.set_xticks(range(len(names)), names, **turned)
        panel.set_xlim(-0.5, len(names) - 0.5)
    sheet.name_colours((row.label for row in rows), colours)
    sheet.arrange()
    return sheet


class _RunCards:
    """For each cell, its value for each seed, and the runs behind it."""

    def __init__(self, board: Leaderboard) -> None:
        paths = (p.run.path for t in board.tables for cell in t.cells() for p in cell.picks)
        self.folders = distinct_names(paths)
        self.cards: list[dict[str, Any]] = []

    def link(self, title: str, cell: Cell) -> str:
        if not cell.picks:
            return ""
        records = [pick.run.record for pick in cell.picks]
        settings = [{k: rounded(v) for k, v in record.hparams.items()} for record in records]
        shared = {k: v for k, v in settings[0].items() if all(s.get(k) == v for s in settings)}
        runs = []
        for pick, record, values in zip(cell.picks, records, settings, strict=True):
            args = record.args
            domains = record.domains or [f"domain {n}" for n in range(max(args.test_envs) + 1)]
            runs.append(
                {
                    "Target": target_name(domains, args.test_envs),
                    "Seed": args.trial_seed,
                    "Draw": args.hparams_seed,
                    "Step": pick.step,
                    "Folder": self.folders[pick.run.path],
                    "Its settings": describe({k: v for k, v in values.items() if k not in shared}),
                }
            )
        card = {"id": f"runs-{len(self.cards)}", "title": title, "cell": cell, "runs": runs}
        self.cards.append(card | {"settings": {k: show(v) for k, v in sorted(shared.items())}})
        return f"runs-{len(self.cards) - 1}"


def _grid(table: Table, columns: Sequence[str], cards: _RunCards) -> dict[str, Any]:
    best, rows = table.best(), []
    for number, row in enumerate(table.rows):
        cells = []
        for column in columns:
            cell, title = row.cells.get(column), f"{row.label}, {table.dataset}, {column}"
            link = cards.link(title, cell) if cell else ""
            cells.append((str(cell or ""), link, (number, column) in best))
        rows.append((row, cells))
    words = {column: "vs" if column.startswith("vs ") else column for column in columns}
    terms = {column: _TERMS[word] for column, word in words.items() if word in _TERMS}
    return {"columns": columns, "rows": rows, "terms": terms}


def _shown_tables(board: Leaderboard, cards: _RunCards) -> Iterator[dict[str, Any]]:
    plotted = [table for table in board.tables if table.plotted]
    colours = style.colours(row.label for t in plotted for row in t.rows if not row.quoted)
    for number, (table, notes) in enumerate(board.with_notes(), start=1):
        # The indicators get a table of their own, since both together would not fit a page.
        indicators = [column for column in table.columns if column in INDICATOR_TERMS]
        groups = [column for column in table.columns if column not in indicators], indicators
        grids = [_grid(table, columns, cards) for columns in groups if columns]
        csv = cells_as_csv(Leaderboard([table], [])).encode()
        files, plate = [(f"table{number}.csv", style.data_uri(csv, "text/csv"))], None
        if table.plotted:
            with style.styled():
                plate = plate_of(_plot(table, colours))
            files.insert(0, (f"plot{number}.pdf", style.data_uri(plate.pdf, "application/pdf")))
        exhibit = Exhibit("", "", plate, files)
        yield {"table": table, "grids": grids, "notes": notes, "exhibit": exhibit}


def page(title: str, board: Leaderboard, **report: Any) -> str:
    """A report also has findings, problems, comparisons and sections. See `page.html`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True
    )
    environment.filters["data_uri"] = style.data_uri
    environment.globals |= {"markers": style.MARKERS, "average": AVERAGE}
    cards = _RunCards(board)
    tables = list(_shown_tables(board, cards))
    return environment.get_template("page.html").render(
        title=title, tables=tables, notes=board.notes, cards=cards.cards, **report
    )

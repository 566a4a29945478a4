"""One self-contained HTML page, for leaderboards and for reports."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jinja2

from dgfreq.reporting import style
from dgfreq.reporting.diagnostics import INDICATOR_TERMS
from dgfreq.reporting.formats import cells_as_csv
from dgfreq.reporting.labels import describe, rounded, show
from dgfreq.reporting.layouts import AVERAGE, DRAWS, SEEDS
from dgfreq.reporting.runs import distinct_names
from dgfreq.reporting.selection import Pick
from dgfreq.reporting.sheet import Plate, Sheet, plate_of, wrapped
from dgfreq.reporting.tables import Leaderboard, Table
from dgfreq.spec import target_name

_TERMS = {
    AVERAGE: "the unweighted mean of the columns before it",
    SEEDS: "the trials that a cell is the mean of, with ± their standard error",
    DRAWS: "the sets of hyperparameters among which each run was chosen",
    "vs": "the difference in points, with its 95% interval. One that spans 0 is no win",
} | INDICATOR_TERMS
# As many points as one panel shows legibly.
_POINTS = 20


class Exhibit(NamedTuple):
    """A figure with the links to its files, or else only the sentence that `caption` holds."""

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
    """A sentence at the top of a report, and the name of the section that shows it."""

    text: str
    section: str = ""


def _plot(table: Table, colours: dict[str, str]) -> Sheet:
    rows = [row for row in table.rows if not row.quoted]
    sheet, most = Sheet(), min(5, max(1, _POINTS // len(rows)))
    for start in range(0, len(table.plotted), most):
        columns = table.plotted[start : start + most]
        unit = "Error (%)" if table.kind == "mce" else "Accuracy (%)"
        panel = sheet.panel(table.dataset, y=unit, margins=(0.62, 0.7, 0.14))
        for number, row in enumerate(rows):
            shift = 0.7 * ((number + 0.5) / len(rows) - 0.5)
            for x, cell in enumerate(map(row.cells.get, columns)):
                if cell and cell.mean is not None:
                    look = {"fmt": style.marker(row.label, colours), "color": colours[row.label]}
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
    """For each cell, the runs behind it. Cells with the same runs share a card."""

    def __init__(self, board: Leaderboard) -> None:
        paths = (p.run.path for t in board.tables for cell in t.cells() for p in cell.picks)
        self.folders = distinct_names(paths)
        self.cards: dict[tuple[Any, ...], dict[str, Any]] = {}

    def link(self, title: str, picks: Sequence[Pick]) -> str:
        if not picks:
            return ""
        if (key := tuple((pick.run, pick.at) for pick in picks)) not in self.cards:
            self.cards[key] = {"id": f"runs-{len(self.cards)}", "title": title} | self._card(picks)
        return self.cards[key]["id"]

    def _card(self, picks: Sequence[Pick]) -> dict[str, Any]:
        heads = [pick.run.head for pick in picks]
        settings = [{k: rounded(v) for k, v in head.hparams.items()} for head in heads]
        shared = {k: v for k, v in settings[0].items() if all(o.get(k) == v for o in settings)}
        runs = []
        for pick, head, own in zip(picks, heads, settings, strict=True):
            args = head.args
            domains = head.domains or [f"domain {n}" for n in range(max(args.test_envs) + 1)]
            runs.append(
                {
                    "Target": target_name(domains, args.test_envs),
                    "Seed": args.trial_seed,
                    "Draw": args.hparams_seed,
                    "Step": pick.step,
                    "Accuracy": f"{100 * pick.accuracy(args.test_envs):.1f}",
                    "Folder": self.folders[pick.run.path],
                    "Its own settings": describe({k: v for k, v in own.items() if k not in shared}),
                }
            )
        return {"runs": runs, "settings": {k: show(v) for k, v in sorted(shared.items())}}


def _grid(table: Table, columns: Sequence[str], cards: _RunCards) -> dict[str, Any]:
    best, rows = table.best(), []
    for number, row in enumerate(table.rows):
        cells = []
        for column in columns:
            cell, title = row.cells.get(column), f"{row.label}, {table.dataset}, {column}"
            link = cards.link(title, cell.picks) if cell else ""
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
        groups = [
            [c for c in table.columns if (c in INDICATOR_TERMS) == own] for own in (False, True)
        ]
        grids = [_grid(table, columns, cards) for columns in groups if columns]
        csv = cells_as_csv(Leaderboard([table], [])).encode()
        files, plate = [(f"table{number}.csv", style.data_uri(csv, "text/csv"))], None
        if table.plotted:
            with style.styled():
                plate = plate_of(_plot(table, colours))
            files.insert(0, (f"table{number}.pdf", style.data_uri(plate.pdf, "application/pdf")))
        exhibit = Exhibit("", " ".join(plate.notes) if plate else "", plate, files)
        yield {"table": table, "grids": grids, "notes": notes, "exhibit": exhibit}


def page(
    title: str,
    board: Leaderboard,
    sections: Sequence[Section] = (),
    problems: Sequence[str] = (),
    findings: Sequence[Finding] = (),
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True
    )
    environment.filters["data_uri"] = style.data_uri
    cards = _RunCards(board)
    tables = list(_shown_tables(board, cards))
    return environment.get_template("page.html").render(
        title=title,
        findings=findings,
        problems=problems,
        tables=tables,
        notes=board.notes,
        sections=sections,
        cards=cards.cards.values(),
        markers=style.MARKERS,
    )

"""A leaderboard as text, Markdown, LaTeX, CSV, JSON, HTML or a DataFrame."""

import csv
import io
import json
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dgfreq.cli import print_utf8
from dgfreq.reporting import latex
from dgfreq.reporting.board import leaderboard
from dgfreq.reporting.marks import Mark
from dgfreq.reporting.tables import Leaderboard, Table, one_line

FORMATS = ("text", "markdown", "latex", "latex_document", "csv", "json", "html")
_FIELDS = (
    *("table", "dataset", "protocol", "selection", "setting", "row", "algorithm", "column"),
    *("mean", "stderr", "seeds", "baseline", "difference", "difference_low", "difference_high"),
    *("quoted", "flags", "text", "draws_min", "draws_max", "difference_flags", "precision", "code"),
    *("metric", "select_by", "p", "adjusted_p", "comparisons"),
)


def _flags(marks: Iterable[Mark]) -> str:
    return " ".join(dict.fromkeys(mark.name for mark in sorted(marks)))


def _notes(board: Leaderboard) -> list[str]:
    """Every note, for the formats in which none can stand beside its table."""
    notes = [f"{table.title}: {note}" for table, texts in board.with_notes() for note in texts]
    return notes + board.notes


def records(board: Leaderboard) -> list[dict[str, Any]]:
    """One record per cell."""
    result = []
    for table in board.tables:
        about = table.kind, table.dataset, table.protocol, table.selection, table.setting
        for row in table.rows:
            for column, cell in ((c, row.cells[c]) for c in table.columns if c in row.cells):
                gap, draws = cell.difference, cell.draws.values()
                values = (
                    *(*about, row.label, row.algorithm, column, cell.mean, cell.stderr),
                    *(len(cell.values) or (gap.pairs if gap else 0), row.baseline),
                    *((gap.mean, gap.low, gap.high) if gap else (None, None, None)),
                    *(row.quoted, _flags(cell.marks), str(cell)),
                    *(min(draws, default=None), max(draws, default=None)),
                    *(_flags(gap.marks if gap else ()), row.precision, row.code),
                    *(table.metric, table.select_by),
                    *((gap.p, gap.adjusted_p, gap.comparisons) if gap else (None, None, None)),
                )
                result.append(dict(zip(_FIELDS, values, strict=True)))
    return result


def dataframe(input_dirs: Iterable[str | Path] | str | Path, **options: Any) -> Any:
    """A pandas DataFrame with a row per cell. The options are those of `leaderboard`."""
    import pandas as pd

    board = leaderboard(input_dirs, **options)
    frame = pd.DataFrame(records(board), columns=list(_FIELDS))
    frame.attrs["notes"] = _notes(board)
    return frame


def to_csv(rows: Iterable[Mapping[str, Any]], fields: Sequence[str]) -> str:
    """CSV in which a spreadsheet takes no text for a formula."""

    def inert(value: Any) -> Any:
        if isinstance(value, str) and re.match(r"\s*[=+@-].|[\t\r]", value, re.DOTALL):
            return f"'{value}"
        return None if value != value else value

    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    writer.writerow(map(inert, fields))
    writer.writerows([inert(row[name]) for name in fields] for row in rows)
    return buffer.getvalue()


def cells_as_csv(board: Leaderboard) -> str:
    return to_csv(records(board), _FIELDS)


def _width(text: str) -> int:
    """The columns that a terminal gives it."""
    wide = sum(unicodedata.east_asian_width(letter) in "WF" for letter in text)
    return len(text) + wide - sum(bool(unicodedata.combining(letter)) for letter in text)


def _aligned(table: Table, escape: Callable[[str], str]) -> list[list[str]]:
    """The header, a rule and the rows, with each column's texts padded to one width.

    Importing a library for this took a tenth of a small leaderboard's time.
    """
    header, *body = ([escape(text) for text in line] for line in table.grid())
    widths = [max(3, *map(_width, column)) for column in zip(header, *body, strict=True)]
    return [
        [text + " " * (width - _width(text)) for text, width in zip(line, widths, strict=True)]
        for line in (header, ["-" * width for width in widths], *body)
    ]


def _text(board: Leaderboard) -> str:
    blocks = [
        "\n".join(
            [
                *map(one_line, (table.title, table.setting, "")),
                *("  ".join(line).rstrip() for line in _aligned(table, one_line)),
                *map(one_line, notes),
            ]
        )
        for table, notes in board.with_notes()
    ]
    return "\n\n".join(filter(None, [*blocks, "\n".join(map(one_line, board.notes))]))


def _markdown(board: Leaderboard) -> str:
    def escape(text: str) -> str:
        text = one_line(text).replace("&", "&amp;").replace("<", "&lt;")
        return re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", text)

    blocks = []
    for table, notes in board.with_notes():
        blocks += [f"### {escape(table.title)}", escape(table.setting)]
        lines = (f"| {' | '.join(line)} |" for line in _aligned(table, escape))
        blocks += ["\n".join(lines), *map(escape, notes)]
    return "\n\n".join([*blocks, *map(escape, board.notes)])


def render(board: Leaderboard, style: str = "text") -> str:
    """A leaderboard as text, in one of `FORMATS`."""
    if style == "csv":
        return cells_as_csv(board).rstrip("\n")
    if style == "json":
        return json.dumps({"cells": records(board), "notes": _notes(board)}, indent=1)
    if style == "html":
        from dgfreq.reporting.page import page

        return page("Leaderboard", board)
    writers = {"text": _text, "markdown": _markdown}
    return (writers | {"latex": latex.tables, "latex_document": latex.document})[style](board)


def print_board(board: Leaderboard, style: str = "text") -> None:
    """Print a leaderboard, whatever the locale. The formats that are meant for files are UTF-8."""
    text, encoding = render(board, style), sys.stdout.encoding or "utf-8"
    if style == "text":
        if not "±".encode(encoding, "ignore"):
            text = text.replace(" ± ", "+/-").replace("±", "+/-")  # A cell keeps its width.
        print(text.encode(encoding, "backslashreplace").decode(encoding))
        return
    print_utf8(text)
    # CSV has no place for these, and a paper would not show them.
    for note in {"csv": _notes, "latex": latex.remarks}.get(style, lambda _: [])(board):
        print(note, file=sys.stderr)

"""A leaderboard as text, Markdown, LaTeX, CSV, JSON, HTML or a DataFrame."""

import json
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from dgfreq.cli import print_utf8
from dgfreq.reporting import latex
from dgfreq.reporting.board import leaderboard
from dgfreq.reporting.cells import FIELDS, cells_as_csv, records
from dgfreq.reporting.tables import Leaderboard, Table, one_line

FORMATS = ("text", "markdown", "latex", "latex_document", "csv", "json", "html")


def _notes(board: Leaderboard) -> list[str]:
    """Every note, for the formats in which none can stand beside its table."""
    notes = [f"{table.title}: {note}" for table, texts in board.with_notes() for note in texts]
    return notes + board.notes


def dataframe(input_dirs: Iterable[str | Path] | str | Path, **options: Any) -> Any:
    """A pandas DataFrame with a row per cell. The options are those of `leaderboard`."""
    import pandas as pd

    board = leaderboard(input_dirs, **options)
    frame = pd.DataFrame(records(board), columns=list(FIELDS))
    frame.attrs["notes"] = _notes(board)
    return frame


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

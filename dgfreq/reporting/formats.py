"""A leaderboard as text, Markdown, LaTeX, CSV, JSON, HTML or a DataFrame."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dgfreq.reporting.board import leaderboard
from dgfreq.reporting.tables import Leaderboard, Table

FORMATS = ("text", "markdown", "latex", "csv", "json", "html")
_FIELDS = (
    *("table", "dataset", "protocol", "selection", "setting", "row", "algorithm", "column"),
    *("mean", "stderr", "seeds", "baseline", "difference", "difference_low", "difference_high"),
    *("quoted", "flags", "text"),
)
_LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "[": "{[}",
    "*": "{*}",
    "-": "-{}",
    "±": r"$\pm$",
}


def records(board: Leaderboard) -> list[dict[str, Any]]:
    """One record per cell."""
    result = []
    for table in board.tables:
        about = table.kind, table.dataset, table.protocol, table.selection, table.setting
        for row in table.rows:
            for column, cell in ((c, row.cells[c]) for c in table.columns if c in row.cells):
                gap = cell.difference
                values = (
                    *(*about, row.label, row.algorithm, column, cell.mean, cell.stderr),
                    *(len(cell.values), row.baseline),
                    *((gap.mean, gap.low, gap.high) if gap else (None, None, None)),
                    *(row.quoted, " ".join(cell.marks), str(cell)),
                )
                result.append(dict(zip(_FIELDS, values, strict=True)))
    return result


def dataframe(input_dirs: Iterable[str | Path] | str | Path, **options: Any) -> Any:
    """A pandas DataFrame with a row per cell. The options are those of `leaderboard`."""
    import pandas as pd

    board = leaderboard(input_dirs, **options)
    frame = pd.DataFrame(records(board), columns=list(_FIELDS))
    frame.attrs["notes"] = board.notes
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


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", " ", text)


def _tabulate(table: Table, escape: Any, style: str) -> str:
    from tabulate import tabulate

    header, *body = ([escape(text) for text in line] for line in table.grid())
    return tabulate(body, header, style, disable_numparse=True)


def _text(board: Leaderboard) -> str:
    blocks = [
        "\n".join(
            [
                *map(_one_line, (table.title, table.setting, "")),
                _tabulate(table, _one_line, "simple"),
                *map(_one_line, table.all_notes()),
            ]
        )
        for table in board.tables
    ]
    return "\n\n".join([*blocks, "\n".join(map(_one_line, board.notes))])


def _markdown(board: Leaderboard) -> str:
    def escape(text: str) -> str:
        text = _one_line(text).replace("&", "&amp;").replace("<", "&lt;")
        return re.sub(r"([\\`*_\[\]|~$])", r"\\\1", text)

    blocks = []
    for table in board.tables:
        blocks += [f"### {escape(table.title)}", escape(table.setting)]
        blocks += [_tabulate(table, escape, "github"), *map(escape, table.all_notes())]
    return "\n\n".join([*blocks, *map(escape, board.notes)])


def _latex(board: Leaderboard) -> str:
    def escape(text: str) -> str:
        # pdfLaTeX stops at letters that its fonts lack, so those are shown by their code.
        known = (
            _LATEX.get(c, c if ord(c) < 256 else f"{{[}}U+{ord(c):04X}]") for c in _one_line(text)
        )
        return re.sub(r"-\{\}(?!-)", "-", "".join(known))

    lines = [r"\documentclass{article}", r"\usepackage[T1]{fontenc}"]
    lines += [r"\usepackage{booktabs,graphicx}", r"\begin{document}"]
    for table in board.tables:
        header, *body = (" & ".join(map(escape, line)) + r" \\" for line in table.grid())
        lines += ["", rf"\subsection*{{{escape(table.title)}}}", escape(table.setting), ""]
        for start in range(0, len(body), 40):  # A box cannot break across pages.
            lines += [
                r"\medskip\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"\begin{{tabular}}{{l{'c' * len(table.columns)}}}",
                *(r"\toprule", header, r"\midrule", *body[start : start + 40], r"\bottomrule"),
                "\\end{tabular}}\n",
            ]
        lines += [f"{escape(note)}\n" for note in table.all_notes()]
    return "\n".join([*lines, *(f"{escape(note)}\n" for note in board.notes), r"\end{document}"])


def render(board: Leaderboard, style: str = "text") -> str:
    """`style` is one of `FORMATS`."""
    if style == "csv":
        return to_csv(records(board), _FIELDS).rstrip("\n")
    if style == "json":
        notes = [f"{t.title}: {note}" for t in board.tables for note in t.all_notes()]
        return json.dumps({"cells": records(board), "notes": notes + board.notes}, indent=1)
    if style == "html":
        from dgfreq.reporting.page import page

        return page("Leaderboard", board)
    return {"text": _text, "markdown": _markdown, "latex": _latex}[style](board)

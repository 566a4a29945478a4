"""A leaderboard as one record per cell, and records as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dgfreq.reporting.marks import Mark
from dgfreq.reporting.tables import Leaderboard

FIELDS = (
    *("table", "dataset", "protocol", "selection", "setting", "row", "algorithm", "column"),
    *("mean", "stderr", "seeds", "baseline", "difference", "difference_low", "difference_high"),
    *("quoted", "flags", "text", "draws_min", "draws_max", "difference_flags", "precision", "code"),
    *("metric", "select_by", "p", "adjusted_p", "comparisons"),
)


def _flags(marks: Iterable[Mark]) -> str:
    return " ".join(dict.fromkeys(mark.name for mark in sorted(marks)))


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
                result.append(dict(zip(FIELDS, values, strict=True)))
    return result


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
    return to_csv(records(board), FIELDS)

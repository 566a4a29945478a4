"""Tables as data, and their statistics."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

from dgfreq.reporting.marks import UNEQUAL, UNEVEN, Mark, legend
from dgfreq.reporting.significance import Difference, allow_for_each_other, paired_test


@dataclass
class Cell:
    """A number over seeds, or a difference followed by `text`, or `text`, with its evidence.

    Attributes:
        values: the number for each trial.
        draws: by trial and held-out domains, the number of draws among which a run was chosen.
        picks: the `selection.Pick`s that it comes from.
    """

    mean: float | None = None
    values: Mapping[Any, float] = field(default_factory=dict)
    marks: Set[Mark] = frozenset()
    draws: Mapping[tuple[Any, Any], int] = field(default_factory=dict)
    difference: Difference | None = None
    text: str = "-"
    digits: int = 1
    picks: Sequence[Any] = ()

    @classmethod
    def over(cls, values: Mapping[Any, float], **fields: Any) -> "Cell":
        return cls(statistics.fmean(values.values()) if values else None, values, **fields)

    @property
    def stderr(self) -> float | None:
        """DomainBed's formula: the population standard deviation over the root of the count."""
        if not self.values:
            return None
        centre = statistics.fmean(self.values.values())
        return math.dist(list(self.values.values()), [centre] * len(self.values)) / len(self.values)

    def __str__(self) -> str:
        text = self.text if self.mean is None else f"{self.mean:.{self.digits}f}"
        if self.mean is None and self.difference:
            text = self.difference.text(self.digits) + text
        if len(self.values) > 1:
            text += f" ± {self.stderr:.{self.digits}f}"
        signs = dict.fromkeys(mark.sign for mark in sorted(self.marks))
        return f"{text} {''.join(signs)}".strip()


@dataclass
class Row:
    """One row of a table.

    Attributes:
        contest: the rows that share it compete for the best value. With None, it does not.
        definition: what the name stands for, if a sweep file has given it.
    """

    label: str
    algorithm: str
    cells: dict[str, Cell]
    baseline: str | None = None
    quoted: bool = False
    precision: str | None = None
    code: str | None = None
    contest: str | None = ""
    definition: str = ""


@dataclass
class Table:
    """One table of a leaderboard.

    Attributes:
        plotted: the columns that hold its results, if they are worth a plot.
        ranked: the columns whose best values are shown in bold.
        metric, select_by: the metric that it shows, if any, and the one that selected.
    """

    kind: str
    dataset: str
    protocol: str
    selection: str
    title: str
    setting: str
    columns: list[str]
    rows: list[Row]
    notes: list[str] = field(default_factory=list)
    plotted: list[str] = field(default_factory=list)
    ranked: list[str] = field(default_factory=list)
    metric: str = ""
    select_by: str = "accuracy"
    lower_is_better: bool = False

    def grid(self) -> list[list[str]]:
        """The header and the rows, as text."""
        body = [[r.label, *(str(r.cells.get(c, "")) for c in self.columns)] for r in self.rows]
        return [["Algorithm", *self.columns], *body]

    def cells(self) -> Iterator[Cell]:
        return (row.cells[c] for row in self.rows for c in self.columns if c in row.cells)

    def best(self) -> set[tuple[int, str]]:
        """The row numbers and columns of the best values, as they are printed. Ties all count."""
        sign = -1 if self.lower_is_better else 1
        contests: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
        for number, row in enumerate(self.rows):
            for column in self.ranked:
                cell = row.cells.get(column)
                if row.contest is not None and cell and cell.mean is not None:
                    contests[row.contest, column][number] = sign * round(cell.mean, cell.digits)
        best = set()
        for (_, column), values in contests.items():
            if len(values) > 1:
                top = max(values.values())
                best |= {(number, column) for number, value in values.items() if value == top}
        return best

    def definitions(self) -> list[str]:
        return list(dict.fromkeys(row.definition for row in self.rows if row.definition))

    def all_notes(self) -> list[str]:
        return legend(mark for cell in self.cells() for mark in cell.marks) + self.notes


@dataclass
class Leaderboard:
    tables: list[Table]
    notes: list[str]

    def with_notes(self) -> Iterator[tuple[Table, list[str]]]:
        """Each table, and those of its notes that no earlier table of its benchmark has."""
        said: set[tuple[str, str, str]] = set()
        for table in self.tables:
            notes = [*table.definitions(), *table.all_notes()]
            notes = [n for n in notes if (table.dataset, table.setting, n) not in said]
            said.update((table.dataset, table.setting, note) for note in notes)
            yield table, notes


def statistics_note(tables: Sequence[Table]) -> Iterator[str]:
    cells = [cell for table in tables for cell in table.cells()]
    parts = []
    if any(len(cell.values) > 1 for cell in cells):
        parts.append("± is DomainBed's standard error over seeds.")
    gaps = [cell.difference for cell in cells if cell.difference and cell.mean is None]
    if tested := [gap for gap in gaps if gap.stderr is not None]:
        parts.append("Brackets hold the 95% interval of a difference paired by seed.")
        if any(gap.comparisons > 1 for gap in tested):
            parts.append("Tests allow for the number of differences in their table (Bonferroni).")
    if parts:
        yield " ".join(parts)


def one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", " ", text)


def span(counts: Iterable[int]) -> str:
    """The counts as text: "20" if they are equal, or a range such as "1-20"."""
    counts = list(counts) or [0]
    return str(counts[0]) if min(counts) == max(counts) else f"{min(counts)}-{max(counts)}"


def paired_difference(cell: Cell, baseline: Cell) -> Difference | None:
    gaps = [value - baseline.values[k] for k, value in cell.values.items() if k in baseline.values]
    if not gaps:
        return None
    # Two rows may both have searched less than a third, and still be equal to each other.
    marks = {*cell.marks, *baseline.marks} - {UNEQUAL}
    if any(baseline.draws.get(key, count) != count for key, count in cell.draws.items()):
        marks.add(UNEQUAL)
    return replace(paired_test(gaps), marks=marks)


def as_one_family(cells: Iterable[Cell]) -> None:
    """Let the differences in these cells allow for their number."""
    allow_for_each_other(cell.difference for cell in cells if cell.difference)


def show_p_values(table: Table) -> None:
    for cell in table.cells():
        if cell.mean is None and cell.difference and (p := cell.difference.adjusted_p) is not None:
            cell.text = (" p<0.001" if p < 0.001 else f" p={p:.3f}") + cell.text


def average(cells: Sequence[Cell]) -> Cell:
    """The unweighted mean of the domains' means. It is empty if any of them is."""
    marks = {mark for cell in cells for mark in cell.marks}
    means = [cell.mean for cell in cells if cell.mean is not None]
    if len(means) < len(cells):
        return Cell(marks=marks)
    common = [seed for seed in cells[0].values if all(seed in cell.values for cell in cells)]
    if any(len(cell.values) > len(common) for cell in cells):
        marks.add(UNEVEN)
    values = {seed: statistics.fmean(cell.values[seed] for cell in cells) for seed in common}
    draws = {key: count for cell in cells for key, count in cell.draws.items()}
    picks = list(dict.fromkeys(pick for cell in cells for pick in cell.picks))
    return Cell(statistics.fmean(means), values, marks, draws, digits=cells[0].digits, picks=picks)

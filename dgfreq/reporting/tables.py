"""Tables as data, and their statistics."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MIN_PAIRS = 3
MARKS = {
    "unfinished": ("*", "some of its runs have not finished, and are left out"),
    "diverged": ("!", "some of its runs diverged, and are left out"),
    "damaged": ("?", "some of its runs have damaged records, and are left out"),
    "chance": ("~", "a reported model is at chance on its own source domains"),
    "uneven": ("^", "the domains have different seeds; the error is over those that all have"),
}


@dataclass
class Difference:
    """The mean over paired seeds, and Student's 95% interval if there are enough of them."""

    mean: float
    pairs: int
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        if self.low is None:
            return f"{self.mean:+.1f} (too few seeds)"
        return f"{self.mean:+.1f} [{self.low:+.1f}, {self.high:+.1f}]"


@dataclass
class Cell:
    """A number over seeds, or `text`. `values` holds the number for each seed."""

    mean: float | None = None
    values: Mapping[Any, float] = field(default_factory=dict)
    marks: Sequence[str] = ()
    difference: Difference | None = None
    text: str = "-"
    digits: int = 1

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
        if len(self.values) > 1:
            text += f" ± {self.stderr:.{self.digits}f}"
        return f"{text} {''.join(MARKS[mark][0] for mark in self.marks)}".strip()


@dataclass
class Row:
    label: str
    algorithm: str
    cells: dict[str, Cell]
    baseline: str | None = None
    quoted: bool = False


@dataclass
class Table:
    kind: str
    dataset: str
    protocol: str
    selection: str
    title: str
    setting: str
    columns: list[str]
    rows: list[Row]
    notes: list[str] = field(default_factory=list)

    def grid(self) -> list[list[str]]:
        """The header and the rows, as text."""
        body = [[r.label, *(str(r.cells.get(c, "")) for c in self.columns)] for r in self.rows]
        return [["Algorithm", *self.columns], *body]

    def all_notes(self) -> list[str]:
        used = {mark for row in self.rows for cell in row.cells.values() for mark in cell.marks}
        return [f"{sign} {text}." for m, (sign, text) in MARKS.items() if m in used] + self.notes


@dataclass
class Leaderboard:
    tables: list[Table]
    notes: list[str]


def paired_difference(own: Cell, baseline: Cell) -> Difference | None:
    gaps = [value - baseline.values[k] for k, value in own.values.items() if k in baseline.values]
    if not gaps:
        return None
    result = Difference(statistics.fmean(gaps), len(gaps))
    if len(gaps) >= MIN_PAIRS:
        from scipy.special import stdtrit

        half = float(stdtrit(len(gaps) - 1, 0.975)) * statistics.stdev(gaps) / math.sqrt(len(gaps))
        result.low, result.high = result.mean - half, result.mean + half
    return result


def average(cells: Sequence[Cell]) -> Cell:
    """The unweighted mean of the domains' means. It is empty if any of them is."""
    marks = [mark for mark in MARKS if any(mark in cell.marks for cell in cells)]
    means = [cell.mean for cell in cells if cell.mean is not None]
    if len(means) < len(cells):
        return Cell(marks=marks)
    common = [seed for seed in cells[0].values if all(seed in cell.values for cell in cells)]
    marks += ["uneven"] * any(len(cell.values) > len(common) for cell in cells)
    values = {seed: statistics.fmean(cell.values[seed] for cell in cells) for seed in common}
    return Cell(statistics.fmean(means), values, marks)

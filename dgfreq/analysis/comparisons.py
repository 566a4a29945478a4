"""Comparing each algorithm's measures with its baseline's, by the leaderboard's test."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd

from dgfreq.analysis.base import Colours, Measure
from dgfreq.reporting import style
from dgfreq.reporting.sheet import Sheet, wrapped
from dgfreq.reporting.significance import Difference, allow_for_each_other
from dgfreq.reporting.tables import Cell, average, paired_difference

# On fewer, a few images decide every seed's value alike, and agreeing seeds prove nothing.
_FEWEST_IMAGES = 30


class Standing(NamedTuple):
    """One algorithm's value of a measure, and its difference from the baseline.

    Attributes:
        where: the targets that both have, if either has others too.
    """

    algorithm: str
    value: Cell
    baseline: str = ""
    gap: Difference | None = None
    where: str = ""

    @property
    def verdict(self) -> str:
        if not self.gap or self.gap.stderr is None:
            return "not tested" if self.gap else ""
        return "clear" if self.gap.is_significant else "not clear"


class Comparison(NamedTuple):
    """All algorithms in one measure on one dataset. Shares are in percent."""

    measure: Measure
    standings: list[Standing]

    @property
    def digits(self) -> int:
        return 1 if self.measure.is_share else 3

    def text(self, value: Any) -> str:
        return f"{value:.{self.digits}f}{'%' if self.measure.is_share else ''}"


def _sampling_error(rows: pd.DataFrame) -> float:
    """The standard error of one model's mean over its targets, from the sample of images."""
    # As Agresti and Coull do, so that a share of 0 or 1 is not taken to be certain.
    tempered = (rows["value"] * rows["images"] + 2) / (rows["images"] + 4)
    variance = rows.get("variance", tempered * (1 - tempered)) / rows["images"]
    by_target = variance.groupby(rows["target"]).mean()
    return math.sqrt(by_target.mean() / len(by_target))


def _standings(measure: Measure, table: pd.DataFrame) -> Iterator[Standing]:
    scale, digits = (100, 1) if measure.is_share else (1, 3)
    algorithms = {str(label): rows for label, rows in table.groupby("algorithm", sort=False)}

    def cell(rows: pd.DataFrame) -> Cell:
        seeds = (part.groupby("trial")["value"].mean() for _, part in rows.groupby("target"))
        mean = average([Cell.over((scale * values).to_dict()) for values in seeds])
        return Cell(mean.mean, mean.values, digits=digits)

    for label, rows in algorithms.items():
        if (baseline := rows["_baseline"].iloc[0]) not in algorithms:
            baseline = next(iter(algorithms))
        targets = [set(algorithms[name]["target"]) for name in (label, baseline)]
        if label == baseline or not (shared := sorted(targets[0] & targets[1])):
            yield Standing(label, cell(rows))
            continue
        pair = [both[both["target"].isin(shared)] for both in (rows, algorithms[baseline])]
        gap = paired_difference(*map(cell, pair))
        images = int(pair[0].groupby("target")["images"].mean().sum())
        if gap and images < _FEWEST_IMAGES:
            gap.stderr = None
        elif gap and "labels" in table:  # A given model is no draw of an algorithm.
            error = scale * math.hypot(*map(_sampling_error, pair))
            gap = Difference(gap.mean, images, error if error > 0 else None)
        where = "" if targets[0] == targets[1] else f" on {', '.join(shared)}"
        yield Standing(label, cell(rows), baseline, gap, where)


def compare(measures: Sequence[Measure]) -> list[Comparison]:
    """Test the measures together, so that the intervals allow for their number."""
    comparisons = [
        Comparison(measure, list(_standings(measure, table)))
        for measure in measures
        if len(table := measure.table.dropna(subset="value"))
    ]
    allow_for_each_other(row.gap for _, standings in comparisons for row in standings if row.gap)
    return comparisons


def comparisons_table(comparisons: Sequence[Comparison]) -> pd.DataFrame:
    fields = {"difference": "mean", "low": "low", "high": "high", "adjusted_p": "adjusted_p"}
    return pd.DataFrame(
        {"dataset": measure.table["dataset"].iloc[0], "measure": measure.name}
        | {"algorithm": row.algorithm, "value": row.value.mean, "baseline": row.baseline}
        | {column: getattr(row.gap, field, None) for column, field in fields.items()}
        | {"verdict": row.verdict}
        for measure, standings in comparisons
        for row in standings
    )


def comparisons_figure(comparisons: Sequence[Comparison], colours: Colours) -> Sheet:
    """A panel for each, with the seeds, and the mean as the page words it."""
    most = max(len(standings) for _, standings in comparisons)
    sheet = Sheet(height=round(1 + 0.35 * most, 1))
    for comparison in comparisons:
        measure, standings = comparison
        panel = sheet.panel(measure.name, "%" if measure.is_share else "", margins=(1.1, 0.46, 0.3))
        for place, (label, value, *_) in enumerate(standings):
            look, seeds = style.look(label, colours), list(value.values.values())
            panel.plot(seeds, [place] * len(seeds), "|", color=look["color"], alpha=0.6)
            panel.plot(value.mean, place, ms=5, **look)
            panel.text(value.mean, place - 0.18, comparison.text(value.mean), ha="center")
        panel.set_yticks(range(len(standings)), [wrapped(row.algorithm, 15) for row in standings])
        panel.set(ylim=(len(standings) - 0.6, -0.7), xmargin=0.2)
        panel.locator_params(axis="x", nbins=3)
    sheet.note("Markers are means, and ticks are single seeds.")
    sheet.arrange()
    return sheet

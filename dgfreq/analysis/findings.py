"""The sentences that open a report. None claims a difference that the evidence cannot support."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dgfreq.analysis.comparisons import Comparison
from dgfreq.metrics import metric_named
from dgfreq.reporting.layouts import AVERAGE
from dgfreq.reporting.marks import listed
from dgfreq.reporting.page import Finding
from dgfreq.reporting.significance import MIN_PAIRS, Difference
from dgfreq.reporting.tables import Cell, Leaderboard, paired_difference

# For each measure. The list of comparisons has the others.
_MOST_DIFFERENCES = 2


def _with_interval(gap: Difference, digits: int, is_percent: bool) -> str:
    mean, low, high = (f"{value:+.{digits}f}" for value in (gap.mean, gap.low, gap.high))
    return f"{mean}{' points' if is_percent else ''}, with an interval of {low} to {high}"


def _lead(best: Cell, rivals: Mapping[str, Cell], is_percent: bool) -> str:
    """Whether the best row beats each rival. The one that is hardest to tell from it is named."""
    gaps: dict[str, Any] = {label: paired_difference(best, cell) for label, cell in rivals.items()}
    if not all(gap and gap.stderr is not None for gap in gaps.values()):
        return f"Whether its lead is more than luck takes {MIN_PAIRS} seeds of each to tell."
    # At least as many as the table allows for, so that nothing is clear here and not there.
    in_table = [cell.difference.comparisons for cell in (best, *rivals.values()) if cell.difference]
    rival, gap = max(gaps.items(), key=lambda item: item[1].p)
    gap.comparisons = max([len(rivals), *in_table])
    text = f"Its lead over {rival} is {'clear' if gap.is_significant else 'not clear'}"
    if gap.is_significant and len(rivals) > 1:
        text = f"Its lead over each of the others is clear. The least clear is over {rival}"
    caveat = " See the table's notes." if any(gap.marks for gap in gaps.values()) else ""
    return f"{text}: {_with_interval(gap, best.digits, is_percent)} from {gap.pairs} seeds.{caveat}"


def best_methods(board: Leaderboard) -> Iterator[Finding]:
    """For each dataset's main table, the best row and whether that is clear."""
    for number, table in enumerate(board.tables, start=1):
        if table.kind != "accuracy":
            continue
        metric, sign = metric_named(table.metric), -1 if table.lower_is_better else 1
        column = next((c for c in table.plotted if c.startswith(AVERAGE)), table.plotted[0])
        rows = [r for r in table.rows if r.contest is not None and r.cells[column].mean is not None]
        for contest in dict.fromkeys(row.contest for row in rows):
            cells: dict[str, Any] = {r.label: r.cells[column] for r in rows if r.contest == contest}
            best = cells.pop(label := max(cells, key=lambda name: sign * cells[name].mean))
            score = f"{best.mean:.{best.digits}f}{'%' if metric.PERCENT else ''} {metric.TITLE}"
            text = f"{label} has {score} on the test images, and nothing to be compared with."
            if cells:
                lead = _lead(best, cells, metric.PERCENT)
                text = f"{label} scores best: {score} on the test images. {lead}"
            yield Finding(f"On {table.dataset}, {text}", f"table-{number}")


def _sentences(comparison: Comparison) -> Iterator[str]:
    """The largest clear differences in a measure, or else just its values."""
    measure, standings = comparison
    values = {row.algorithm: comparison.text(row.value.mean) for row in standings}

    def sentence(algorithm: str) -> str:
        text = measure.phrase.format(model=algorithm, value=values[algorithm])
        if "own predictions" in set(measure.table.get("labels", ())):
            text += " (judged by its own clean predictions)"
        return f"{measure.name}. {text}"

    clear = [(row, row.gap) for row in standings if row.gap and row.gap.is_significant]
    for row, gap in sorted(clear, key=lambda pair: -abs(pair[1].mean))[:_MOST_DIFFERENCES]:
        size = _with_interval(gap, comparison.digits, measure.is_share)
        yield (
            f"{sentence(row.algorithm)}, against {values[row.baseline]} for {row.baseline}. "
            f"The difference{row.where} is clear: {size}."
        )
    if not clear:
        first, *others = values
        rest = f" ({listed(f'{name} {values[name]}' for name in others)})" if others else ""
        is_tested = any(row.verdict == "not clear" for row in standings)
        yield f"{sentence(first)}{rest}.{' No difference is clear.' if is_tested else ''}"


def differences(comparisons: Sequence[Comparison]) -> Iterator[Finding]:
    """A sentence or two on each measure, and then how many differences are clear."""
    for number, comparison in enumerate(comparisons, start=1):
        yield from (Finding(text, f"comparisons-1-{number}") for text in _sentences(comparison))
    verdicts = [row.verdict for _, standings in comparisons for row in standings if row.gap]
    clear, tested = verdicts.count("clear"), len(verdicts) - verdicts.count("not tested")
    if tested:
        text = f"Clear differences from the baseline: {clear} of the {tested} tested."
        advice = " The rest may need more seeds or images to show." if clear < tested else ""
        yield Finding(text + advice, "comparisons")
    elif verdicts:
        text = f"No difference is claimed: that takes {MIN_PAIRS} seeds of each, on enough images."
        yield Finding(text, "comparisons")

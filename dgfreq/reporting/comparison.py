"""Differences from a baseline."""

from collections.abc import Iterator, Mapping, Sequence

from dgfreq.reporting.entries import ALWAYS_NAMED, Entry
from dgfreq.reporting.labels import additions, code_settings
from dgfreq.reporting.layouts import DRAWS, SEEDS
from dgfreq.reporting.marks import UNEQUAL, listed
from dgfreq.reporting.selected import SelectedRuns
from dgfreq.reporting.tables import Cell, Row, Table, as_one_family, paired_difference, span


def _disagreements(entry: Entry, other: Entry) -> list[str]:
    """The settings that both rows have, with different values."""
    ours, theirs = (e.settings | code_settings(e) for e in (entry, other))
    names = (ours.keys() & theirs.keys()) - {"code", "choice"}
    return sorted(name for name in names if ours[name] != theirs[name])


def _is_comparable(entry: Entry, baseline: Entry) -> bool:
    if baseline.superseded and not entry.superseded:
        return False
    ours, theirs = entry.settings, baseline.settings
    # Our records list all of a method's settings, so one that is missing does not apply to it.
    if entry.by_domainbed and not baseline.overrides <= ours.keys():
        return False
    shared = {*baseline.overrides, *ALWAYS_NAMED} & ours.keys() & theirs.keys()
    return all(ours[name] == theirs[name] for name in shared)


def baseline_of(entry: Entry, entries: Sequence[Entry], baseline: str) -> Entry | None:
    """The row with that label, or that algorithm's row that has the entry's own settings."""
    labelled = next((other for other in entries if other.label == baseline), None)
    if labelled and (labelled.name or labelled.label != labelled.algorithm):
        return labelled
    if entry.algorithm == baseline:
        if not additions(entry):  # A variant is compared with the plain method.
            return labelled if labelled and _is_comparable(entry, labelled) else entry
        entries = [other for other in entries if not additions(other)]

    def distance(other: Entry) -> tuple[bool, int, int]:
        unlike = len(_disagreements(entry, other)), len(entry.overrides ^ other.overrides)
        return other.superseded, *unlike

    rows = [e for e in entries if e.runs and e.algorithm == baseline and _is_comparable(entry, e)]
    return min(rows, key=distance, default=None)


def difference_cell(cell: Cell, baseline: Cell) -> Cell:
    if gap := paired_difference(cell, baseline):
        return Cell(text="", marks=gap.marks, draws=cell.draws, difference=gap, digits=cell.digits)
    return Cell(marks={*cell.marks, *baseline.marks} - {UNEQUAL})


def _unsaid(entry: Entry, baseline: Entry) -> list[str]:
    """The settings that set a row apart from its baseline, and that neither label names."""
    if entry.settings.get("recipe") != baseline.settings.get("recipe"):
        return []  # Its name stands for all of them.
    said = entry.named | baseline.named | entry.searched | baseline.searched
    return [name for name in _disagreements(entry, baseline) if name not in said]


def baseline_notes(baselines: Mapping[Entry, Entry], entries: Sequence[Entry]) -> Iterator[str]:
    unsaid = {entry: _unsaid(entry, other) for entry, other in baselines.items()}
    if rows := [f"{entry.label} in {', '.join(names)}" for entry, names in unsaid.items() if names]:
        yield f"These also differ from their baseline: {listed(rows)}."
    ambiguous = [
        f"{entry.label} with {other.label}"
        for entry, other in baselines.items()
        if other.label != other.algorithm
        and sum(e.algorithm == other.algorithm and _is_comparable(entry, e) for e in entries) > 1
    ]
    if ambiguous:
        yield f"Compared: {listed(ambiguous)}."


def differences(selected: SelectedRuns, main: Table) -> Iterator[Table]:
    by_label = {row.label: row for row in main.rows}
    rows: list[Row] = []
    for entry, row in zip(selected.entries, main.rows, strict=True):
        if row.baseline:
            other = by_label[row.baseline]
            cells = {c: difference_cell(row.cells[c], other.cells[c]) for c in main.plotted}
            pairs = span(cell.difference.pairs for cell in cells.values() if cell.difference)
            cells[SEEDS] = Cell(text=pairs)
            cells[DRAWS] = Cell(text=f"{row.cells[DRAWS].text} vs {other.cells[DRAWS].text}")
            rows.append(selected.row(entry, cells))
            rows[-1].label, rows[-1].baseline = f"{row.label} - {row.baseline}", row.baseline
    if rows:
        columns = [*main.plotted, SEEDS, DRAWS]
        metric = selected.metric
        what = (
            "paired differences" if metric.NAME == "accuracy" else f"differences in {metric.TITLE}"
        )
        what += " (points)" if metric.PERCENT else ""
        table = selected.table("differences", what, columns, rows)
        as_one_family(table.cells())
        table.notes += main.notes
        yield table

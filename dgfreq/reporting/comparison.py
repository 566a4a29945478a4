"""Differences from a baseline."""

from collections.abc import Iterator, Mapping, Sequence

from dgfreq.reporting.entries import ALWAYS_NAMED, Entry
from dgfreq.reporting.evidence import Evidence
from dgfreq.reporting.labels import code_settings
from dgfreq.reporting.layouts import DRAWS, SEEDS
from dgfreq.reporting.marks import UNEQUAL, listed
from dgfreq.reporting.tables import Cell, Row, Table, paired_difference, span


def _disagreements(entry: Entry, other: Entry) -> list[str]:
    """The settings that both rows have, with different values."""
    own, theirs = (e.settings | code_settings(e) for e in (entry, other))
    names = (own.keys() & theirs.keys()) - {"code", "choice"}
    return sorted(name for name in names if own[name] != theirs[name])


def _is_comparable(entry: Entry, baseline: Entry) -> bool:
    if baseline.superseded and not entry.superseded:
        return False
    own, theirs = entry.settings, baseline.settings
    # Our records list all of a method's settings, so one that is missing does not apply to it.
    if entry.by_domainbed and not baseline.overrides <= own.keys():
        return False
    shared = {*baseline.overrides, *ALWAYS_NAMED} & own.keys() & theirs.keys()
    return all(own[name] == theirs[name] for name in shared)


def _is_averaged(entry: Entry) -> bool:
    return any(entry.settings.get(name) for name in ("swad", "sma", "average"))


def baseline_of(entry: Entry, entries: Sequence[Entry], baseline: str) -> Entry | None:
    """The row with that label, or that algorithm's row that has the entry's own settings."""
    labelled = next((other for other in entries if other.label == baseline), None)
    if labelled and (labelled.name or labelled.label != labelled.algorithm):
        return labelled
    if entry.algorithm == baseline:
        if not _is_averaged(entry):  # A variant is compared with the plain method.
            return labelled if labelled and _is_comparable(entry, labelled) else entry
        entries = [other for other in entries if not _is_averaged(other)]

    def distance(other: Entry) -> tuple[bool, int, int]:
        unlike = len(_disagreements(entry, other)), len(entry.overrides ^ other.overrides)
        return other.superseded, *unlike

    rows = [e for e in entries if e.runs and e.algorithm == baseline and _is_comparable(entry, e)]
    return min(rows, key=distance, default=None)


def difference_cell(own: Cell, baseline: Cell) -> Cell:
    if gap := paired_difference(own, baseline):
        return Cell(text=str(gap), marks=gap.marks, draws=own.draws, difference=gap)
    return Cell(marks={*own.marks, *baseline.marks} - {UNEQUAL})


def _unsaid(entry: Entry, baseline: Entry) -> list[str]:
    """The settings that set a row apart from its baseline, and that neither label names."""
    if entry.settings.get("recipe") != baseline.settings.get("recipe"):
        return []  # Its name stands for all of them.
    said = entry.named | baseline.named | entry.searched | baseline.searched
    return [name for name in _disagreements(entry, baseline) if name not in said]


def _notes(baselines: Mapping[Entry, Entry], entries: Sequence[Entry]) -> Iterator[str]:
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


def add_comparison(table: Table, evidence: Evidence, baseline: str) -> None:
    """Give the cells of an accuracy table their differences, and add the column "vs"."""
    layout, column = evidence.layout, f"vs {baseline}"
    rows = dict(zip(evidence.entries, table.rows, strict=True))
    baselines = {}
    for entry, row in rows.items():
        other = baseline_of(entry, evidence.entries, baseline)
        if not other or other is entry:
            continue
        baselines[entry], row.baseline = other, other.label
        for name in table.plotted:
            row.cells[name].difference = paired_difference(row.cells[name], rows[other].cells[name])
        if common := [t for t in layout.planned[entry] if t in layout.planned[other]]:
            own, theirs = evidence.accuracy(entry, common), evidence.accuracy(other, common)
            cell = row.cells[column] = difference_cell(own, theirs)
            if cell.difference and len(common) < len(layout.targets):
                cell.text += f" on {', '.join(target.name for target in common)}"
    if baselines:
        table.columns.append(column)
        for row in table.rows:
            row.cells.setdefault(column, Cell(text=""))
    table.notes += _notes(baselines, evidence.entries)


def differences(evidence: Evidence, main: Table) -> Iterator[Table]:
    by_label = {row.label: row for row in main.rows}
    rows: list[Row] = []
    for entry, row in zip(evidence.entries, main.rows, strict=True):
        if row.baseline:
            other = by_label[row.baseline]
            cells = {c: difference_cell(row.cells[c], other.cells[c]) for c in main.plotted}
            pairs = span(cell.difference.pairs for cell in cells.values() if cell.difference)
            cells[SEEDS] = Cell(text=pairs)
            cells[DRAWS] = Cell(text=f"{row.cells[DRAWS].text} vs {other.cells[DRAWS].text}")
            rows.append(evidence.row(entry, cells))
            rows[-1].label, rows[-1].baseline = f"{row.label} - {row.baseline}", row.baseline
    if rows:
        columns = [*main.plotted, SEEDS, DRAWS]
        table = evidence.table("differences", "paired differences (points)", columns, rows)
        table.notes += main.notes
        yield table

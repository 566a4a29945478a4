"""The main table: accuracy on each held-out domain, under one selection rule."""

from dgfreq.reporting.comparison import add_comparison
from dgfreq.reporting.evidence import Evidence, seeds_and_draws
from dgfreq.reporting.layouts import DRAWS, SEEDS, Layout, Target
from dgfreq.reporting.marks import listed
from dgfreq.reporting.tables import Table


def _result_columns(layout: Layout) -> dict[str, tuple[Target, ...]]:
    """Each target, and then an average for each set of targets that some row was planned with."""
    planned = sorted(set(layout.planned.values()), key=lambda targets: (-len(targets), targets))
    sets = [*((target,) for target in layout.targets), *planned]
    return {layout.summary_name(targets): targets for targets in sets}


def _notes(evidence: Evidence, table: Table) -> list[str]:
    notes, runs = [], [run for entry in evidence.entries for run in entry.runs]
    cells = [row.cells[target.name] for row in table.rows for target in evidence.layout.targets]
    if any(cell.mean is None and not cell.marks for cell in cells):
        needed = "alone and with each other" if evidence.rule == "leave_one_out" else "alone"
        what = f"that domain {needed}" if evidence.layout.holds_out_one else "those domains"
        notes.append(f"A dash needs finished runs that hold out {what}.")
    if len(versions := {run.head.code_version for run in runs} - {""}) > 1:
        notes.append(f"These runs mix code versions: {listed(sorted(versions), ', ')}.")
    if evidence.group.benchmark.split == "none" and any(
        len(draws) > 1 for entry in evidence.entries for draws in entry.index.values()
    ):
        notes.append("Without --holdout_fraction no draw can be chosen, so the first is shown.")
    for entry in evidence.entries:
        network = entry.settings.get("resnet18"), entry.settings.get("resnet50_augmix")
        if entry.by_domainbed and all(network):
            notes.append("DomainBed ignores resnet18 while resnet50_augmix is true.")
            break
    return notes


def accuracy_table(evidence: Evidence, baseline: str) -> Table:
    layout, rows = evidence.layout, []
    columns = _result_columns(layout)
    for entry in evidence.entries:
        cells = {name: evidence.accuracy(entry, targets) for name, targets in columns.items()}
        cells |= seeds_and_draws([cells[target.name] for target in layout.targets])
        rows.append(evidence.row(entry, cells))
    table = evidence.table("accuracy", "accuracy (%)", [*columns, SEEDS, DRAWS], rows)
    table.plotted = table.ranked = list(columns)
    table.notes = _notes(evidence, table)
    if not evidence.group.example.head.probe:
        add_comparison(table, evidence, baseline)
    return table

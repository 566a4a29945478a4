"""The main tables: a metric on each held-out domain, and on each dataset, with their means."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dgfreq.metrics import metric_named
from dgfreq.protocols import protocol_named
from dgfreq.reporting.comparison import baseline_notes, baseline_of, difference_cell
from dgfreq.reporting.layouts import DRAWS, SEEDS, VALIDATION
from dgfreq.reporting.marks import listed
from dgfreq.reporting.selected import SelectedRuns, seeds_and_draws
from dgfreq.reporting.tables import Cell, Row, Table, as_one_family, average, paired_difference


class Line(NamedTuple):
    """A row with a cell for each part, which is a target or a dataset.

    Attributes:
        compared_on: the parts for which both this row and its baseline were planned.
    """

    row: Row
    compared_on: Sequence[str] = ()


def fill_table(
    table: Table,
    lines: Sequence[Line],
    parts: Sequence[str],
    means: Mapping[str, Sequence[str]],
    baseline: str,
) -> None:
    """Give a table its rows, with their means over some parts, counts, and differences."""
    table.rows = [line.row for line in lines]
    table.plotted = table.ranked = list(dict.fromkeys([*parts, *means]))
    table.columns = [*table.plotted, SEEDS, DRAWS]
    # Whoever sees several settings of a method will choose one, and must not do so by the target.
    validated = [row for row in table.rows if row.cells[VALIDATION].mean is not None]
    algorithms = [row.algorithm for row in validated if row.contest is not None]
    if len(set(algorithms)) < len(algorithms):
        table.columns.insert(len(table.plotted), VALIDATION)

    def mean(row: Row, names: Sequence[str]) -> Cell:
        return average([row.cells[name] for name in names])

    for row in table.rows:
        row.cells |= {column: mean(row, names) for column, names in means.items()}
        row.cells |= seeds_and_draws([row.cells[name] for name in parts])
    if not any(row.baseline for row in table.rows):
        return
    by_label, heading = {row.label: row for row in table.rows}, f"vs {baseline}"
    table.columns.append(heading)
    for row, common in lines:
        row.cells[heading] = Cell(text="")
        if not (other := by_label.get(row.baseline or "")):
            continue
        for name in table.plotted:
            row.cells[name].difference = paired_difference(row.cells[name], other.cells[name])
        if common:
            cell = row.cells[heading] = difference_cell(mean(row, common), mean(other, common))
            if cell.difference and len(common) < len(parts):
                cell.text += f" on {', '.join(common)}"
    # Each part's differences, which CSV and JSON have, are a family apart from the summaries.
    for family in (parts, *([name] for name in (*means, heading) if name not in parts)):
        as_one_family(row.cells[name] for row in table.rows for name in family)


def _notes(selected: SelectedRuns, table: Table) -> list[str]:
    notes, runs = [], [run for entry in selected.entries for run in entry.runs]
    cells = [row.cells[target.name] for row in table.rows for target in selected.layout.targets]
    lacking = selected.lacking
    if older := {run.record.acc_metric for run in lacking if run.record.format_version < 3}:
        had = " or ".join(sorted(older)).replace("_", " ")
        notes.append(f"Runs of DomainBed or of dgfreq before 0.3 have {had} only, so are left out.")
    elif lacking:
        notes.append(
            f"Some runs are left out: {selected.metric.TITLE} is not defined on their target, or "
            "they neither recorded it nor kept predictions of that step."
        )
    elif any(cell.mean is None and not cell.marks for cell in cells):
        needed = "alone and with each other" if selected.rule.needs_pairs else "alone"
        what = f"that domain {needed}" if selected.layout.holds_out_one else "those domains"
        notes.append(f"A dash needs finished runs that hold out {what}.")
    if len(versions := {run.record.code_version for run in runs} - {""}) > 1:
        notes.append(f"These runs mix code versions: {listed(sorted(versions), ', ')}.")
    if selected.group.benchmark.split == "none" and any(
        len(draws) > 1 for entry in selected.entries for draws in entry.index.values()
    ):
        notes.append("Without --holdout_fraction no draw can be chosen, so the first is shown.")
    for entry in selected.entries:
        network = entry.settings.get("resnet18"), entry.settings.get("resnet50_augmix")
        if entry.by_domainbed and all(network):
            notes.append("DomainBed ignores resnet18 while resnet50_augmix is true.")
            break
    return notes


def accuracy_table(selected: SelectedRuns, baseline: str) -> Table:
    layout, lines, baselines = selected.layout, [], {}
    planned = {entry: [t.name for t in targets] for entry, targets in layout.planned.items()}
    for entry in selected.entries:
        cells = {target.name: selected.score(entry, [target]) for target in layout.targets}
        cells[VALIDATION] = selected.validation(entry)
        row, other = selected.row(entry, cells), baseline_of(entry, selected.entries, baseline)
        if other and other is not entry and not selected.group.example.record.probe:
            baselines[entry], row.baseline = other, other.label
            lines.append(Line(row, [name for name in planned[entry] if name in planned[other]]))
        else:
            lines.append(Line(row))
    # A mean for each set of targets that some row was planned with.
    sets = sorted(set(layout.planned.values()), key=lambda targets: (-len(targets), targets))
    means = {layout.summary_name(targets): [t.name for t in targets] for targets in sets}
    table = selected.table("accuracy", selected.metric.heading, [], [])
    fill_table(table, lines, [target.name for target in layout.targets], means, baseline)
    worst = metric_named("worst_group")
    if protocol_named(table.protocol).data_gives_roles and table.metric != worst.NAME:
        table.columns.insert(len(table.plotted), "Worst group")
        for entry, row in zip(selected.entries, table.rows, strict=True):
            row.cells["Worst group"] = selected.score(entry, layout.targets, worst)
    table.notes = [*_notes(selected, table), *baseline_notes(baselines, selected.entries)]
    return table

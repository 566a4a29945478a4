"""The table of algorithms by datasets, with their mean."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dgfreq.reporting.accuracy import Line, fill_table
from dgfreq.reporting.comparison import baseline_of
from dgfreq.reporting.entries import Entry
from dgfreq.reporting.labels import additions, describe, label_rows, title_of, value_of
from dgfreq.reporting.layouts import AVERAGE, RESERVED, VALIDATION
from dgfreq.reporting.marks import listed
from dgfreq.reporting.selected import SelectedRuns
from dgfreq.reporting.tables import Cell, Row, Table, average
from dgfreq.runs.resolved import encode


class DatasetResults(NamedTuple):
    """One dataset's choices under a rule, and its accuracy table."""

    selected: SelectedRuns
    main: Table


Columns = dict[str, DatasetResults]
# A method's row on each dataset, by the name of that dataset's column.
Method = dict[str, Entry]


def _columns(parts: Sequence[DatasetResults]) -> Columns:
    """The datasets by column name. A name lists the targets if only some of them were run."""
    columns, used = {}, Counter[str]()
    for part in parts:
        layout, group = part.selected.layout, part.selected.group
        name = group.dataset_title
        if len(layout.targets) < layout.whole and not group.example.record.single_source:
            name += f" ({', '.join(target.name for target in layout.targets)})"
        used[name] += 1
        if used[name] > 1 or name in RESERVED:
            name += f" (data {used[name]})"
        columns[name] = part
    return columns


def _chosen_value(entry: Entry, name: str) -> Any:
    """A setting's value, or None if it was left at its default, which varies by dataset."""
    return value_of(entry, name) if name in entry.named or name in entry.shown else None


def _varies(name: str, entries: Sequence[Entry]) -> bool:
    return len({encode(_chosen_value(entry, name)) for entry in entries}) > 1


def _telling(columns: Columns) -> dict[str, set[str]]:
    """For each title, the settings that tell two rows of that title apart on some dataset."""
    telling: dict[str, set[str]] = defaultdict(set)
    for part in columns.values():
        by_title = defaultdict(list)
        for entry in part.selected.entries:
            by_title[title_of(entry)].append(entry)
        for title, alike in by_title.items():
            telling[title] |= {k for entry in alike for k in entry.shown if _varies(k, alike)}
    return telling


def _methods(columns: Columns) -> dict[str, Method]:
    """The table's rows by label. A method stays one row if its settings vary only by dataset."""
    telling = _telling(columns)
    found: dict[bytes, tuple[Entry, Method]] = {}
    for column, part in columns.items():
        for entry in part.selected.entries:
            chosen = {name: _chosen_value(entry, name) for name in telling[title_of(entry)]}
            settings = chosen | {
                name: entry.settings.get(name) for name in (*additions(entry), "trainer")
            }
            code = {piece: v for piece, v in entry.code.items() if piece == entry.algorithm}
            key = encode([title_of(entry), settings, code, entry.superseded, entry.repeat])
            if key in found and column in found[key][1]:
                key += entry.label.encode()
            across = dataclasses.replace(
                entry, settings=settings, overrides=frozenset(chosen), code=code
            )
            found.setdefault(key, (across, {}))[1][column] = entry
    label_rows([across for across, _ in found.values()])
    return {across.label: method for across, method in found.values()}


def _differences_in_settings(methods: dict[str, Method]) -> Iterator[str]:
    """What a row's label does not say, since it is not the same on all datasets."""
    unlike = []
    for label, method in methods.items():
        entries = [entry for entry in method.values() if not entry.is_provisional]
        names = {name for entry in entries for name in entry.named} - {"steps"}
        if varied := [name for name in sorted(names) if _varies(name, entries)]:
            unlike.append(f"{label} in {', '.join(varied)}")
    if unlike:
        yield f"These differ between datasets: {listed(unlike)}."


def _lines(methods: dict[str, Method], columns: Columns, baseline: str) -> Iterator[Line]:
    labels = {entry: label for label, method in methods.items() for entry in method.values()}
    for label, method in methods.items():
        cells, baselines = {name: Cell() for name in columns}, {}
        for name, entry in method.items():
            selected = columns[name].selected
            cells[name] = selected.score(entry, selected.layout.targets)
            if other := baseline_of(entry, selected.entries, baseline):
                baselines[name] = labels[other]
        parts = (columns[name].selected.validation(entry) for name, entry in method.items())
        cells[VALIDATION] = average(list(parts)) if len(method) == len(columns) else Cell()
        row = selected.row(entry, cells)
        row.label = label
        if len(others := set(baselines.values())) == 1 and label not in others:
            row.baseline = others.pop()
        yield Line(row, list(baselines))


def _quoted_rows(columns: Columns) -> list[Row]:
    rows: dict[str, Row] = {}
    for name, (selected, main) in columns.items():
        targets = [target.name for target in selected.layout.targets]
        for quoted in (row for row in main.rows if row.quoted):
            cell = average([quoted.cells.get(target, Cell()) for target in targets])
            if len(targets) == selected.layout.whole:
                cell = quoted.cells.get(AVERAGE, cell)
            empty = Row(quoted.label, quoted.algorithm, {}, quoted=True, contest=None)
            rows.setdefault(quoted.label, empty).cells[name] = cell
    for row in rows.values():
        row.cells = {name: row.cells.get(name, Cell()) for name in columns}
        row.cells[AVERAGE] = average(list(row.cells.values()))
    return list(rows.values())


def _table(parts: Sequence[DatasetResults], baseline: str) -> Table:
    columns, (selected, main) = _columns(parts), parts[0]
    methods, groups = _methods(columns), [part.selected.group for part in parts]
    shared = {"protocol": main.protocol} | {
        name: value
        for name, value in selected.group.shared.items()
        if all(group.shared.get(name) == value for group in groups)
    }
    what = "" if selected.layout.holds_out_one else ", trained on one domain"
    title = f"All datasets: {selected.metric.heading}{what}, by {selected.selection}"
    table = replace(main, kind="overall", dataset="All datasets", title=title, notes=[])
    table.setting = describe(shared)
    has_twins = len({(group.dataset_title, group.domains) for group in groups}) < len(groups)
    lines = [Line(line.row) if has_twins else line for line in _lines(methods, columns, baseline)]
    fill_table(table, lines, list(columns), {} if has_twins else {AVERAGE: list(columns)}, baseline)
    table.notes += _differences_in_settings(methods)
    if has_twins:
        table.notes.append("There is no mean, since two columns are versions of one dataset.")
    elif any(row.cells[AVERAGE].mean is None for row in table.rows):
        table.notes.append("A dash needs finished runs on each of that dataset's targets.")
    table.rows += _quoted_rows(columns)
    return table


def overall_tables(parts: Sequence[DatasetResults], baseline: str, fewest: int) -> Iterator[Table]:
    """A table for each protocol, rule and kind of experiment with `fewest` datasets or more."""
    alike = defaultdict(list)
    for part in parts:
        group, layout = part.selected.group, part.selected.layout
        record, one_source = (
            group.example.record,
            len(layout.targets[0].held) == len(group.domains) - 1,
        )
        if (layout.holds_out_one or one_source) and not record.probe:
            kind = layout.holds_out_one, record.single_source, part.main.metric, part.main.select_by
            alike[group.benchmark.protocol, part.selected.rule, kind].append(part)
    return (_table(datasets, baseline) for datasets in alike.values() if len(datasets) >= fewest)

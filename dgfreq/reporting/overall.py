"""The table of algorithms by datasets, with their mean."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dgfreq.reporting.comparison import baseline_of, difference_cell
from dgfreq.reporting.entries import Entry, encode
from dgfreq.reporting.evidence import Evidence, seeds_and_draws
from dgfreq.reporting.labels import code_settings, describe, label_of, title_of, value_of
from dgfreq.reporting.layouts import AVERAGE, DRAWS, SEEDS
from dgfreq.reporting.marks import listed
from dgfreq.reporting.selection import RULES
from dgfreq.reporting.tables import Cell, Row, Table, average, paired_difference


class DatasetResults(NamedTuple):
    """One dataset's choices under a rule, and its accuracy table."""

    evidence: Evidence
    main: Table


# A method's row on each dataset, by the name of that dataset's column.
Method = dict[str, Entry]


def _columns(parts: Sequence[DatasetResults]) -> dict[str, DatasetResults]:
    """The datasets by column name. A name lists the targets if only some of them were run."""
    columns, used = {}, Counter[str]()
    for part in parts:
        layout, name = part.evidence.layout, part.evidence.group.dataset_title
        if (
            len(layout.targets) < layout.whole
            and not part.evidence.group.example.head.single_source
        ):
            name += f" ({', '.join(target.name for target in layout.targets)})"
        used[name] += 1
        if used[name] > 1 or name in (AVERAGE, SEEDS, DRAWS):
            name += f" (data {used[name]})"
        columns[name] = part
    return columns


def _chosen_value(entry: Entry, name: str) -> Any:
    """A setting's value, or None if it was left at its default, which varies by dataset."""
    return value_of(entry, name) if name in entry.named or name in entry.shown else None


def _telling(columns: dict[str, DatasetResults]) -> dict[str, set[str]]:
    """For each title, the settings that tell two rows of that title apart on some dataset."""
    telling = defaultdict(set)
    for part in columns.values():
        by_title = defaultdict(list)
        for entry in part.evidence.entries:
            by_title[title_of(entry)].append(entry)
        for title, alike in by_title.items():
            for name in {name for entry in alike for name in entry.shown}:
                if len({encode(_chosen_value(entry, name)) for entry in alike}) > 1:
                    telling[title].add(name)
    return telling


def _methods(columns: dict[str, DatasetResults]) -> dict[str, Method]:
    """The table's rows by label. A method stays one row if its settings vary only by dataset."""
    telling = _telling(columns)
    found: dict[bytes, tuple[dict[str, Any], Method]] = {}
    for column, part in columns.items():
        for entry in part.evidence.entries:
            values = {name: _chosen_value(entry, name) for name in sorted(telling[title_of(entry)])}
            own = {name: value for name, value in values.items() if value is not None}
            what = label_of(entry, own), entry.algorithm, entry.by_domainbed
            key = encode([what, code_settings(entry).get("code")])
            if key in found and column in found[key][1]:
                key += entry.label.encode()
            found.setdefault(key, (own, {}))[1][column] = entry

    def first(method: Method) -> Entry:
        return next(iter(method.values()))

    alike = Counter(label_of(first(method), own) for own, method in found.values())
    methods: dict[str, Method] = {}
    for number, (own, method) in enumerate(found.values(), start=1):
        entry = first(method)
        if alike[label_of(entry, own)] > 1:
            which = {"trainer": "DomainBed"} if entry.by_domainbed else code_settings(entry)
            own = own | which
        label = label_of(entry, own)
        methods[label_of(entry, own, number) if label in methods else label] = method
    return methods


def _differences_in_settings(methods: dict[str, Method]) -> Iterator[str]:
    """What a row's label does not say, since it is not the same on all datasets."""
    unlike = []
    for label, method in methods.items():
        entries = [entry for entry in method.values() if entry.members]
        names = {name for entry in entries for name in entry.named} - {"steps"}
        varied = [
            name
            for name in sorted(names)
            if len({encode(_chosen_value(entry, name)) for entry in entries}) > 1
        ]
        if varied:
            unlike.append(f"{label} in {', '.join(varied)}")
    if unlike:
        yield f"These differ between datasets: {listed(unlike)}."


def _row(label: str, method: Method, columns: dict[str, DatasetResults]) -> Row:
    cells = {name: Cell() for name in columns}
    for name, entry in method.items():
        evidence = columns[name].evidence
        cells[name] = evidence.accuracy(entry, evidence.layout.targets)
    present = [cell for cell in cells.values() if cell.mean is not None]
    cells |= {AVERAGE: average(list(cells.values()))} | seeds_and_draws(present or [Cell()])
    name, entry = next(iter(method.items()))
    row = columns[name].evidence.row(entry, cells)
    row.label = label
    return row


def _compare(
    table: Table, methods: dict[str, Method], columns: dict[str, DatasetResults], baseline: str
) -> None:
    rows, heading = dict(zip(methods, table.rows, strict=True)), f"vs {baseline}"
    labels = {entry: label for label, method in methods.items() for entry in method.values()}
    for label, method in methods.items():
        others = {
            name: labels[other]
            for name, entry in method.items()
            if (other := baseline_of(entry, columns[name].evidence.entries, baseline))
        }
        if len(set(others.values())) != 1 or label in others.values():
            continue
        row, other_row = rows[label], rows[next(iter(others.values()))]
        row.baseline = other_row.label
        for name in table.plotted:
            row.cells[name].difference = paired_difference(row.cells[name], other_row.cells[name])
        own, theirs = (average([one.cells[name] for name in others]) for one in (row, other_row))
        cell = row.cells[heading] = difference_cell(own, theirs)
        if cell.difference and len(others) < len(columns):
            cell.text += f" on {', '.join(others)}"
    if any(row.baseline for row in table.rows):
        table.columns.append(heading)
        for row in table.rows:
            row.cells.setdefault(heading, Cell(text=""))


def _quoted_rows(columns: dict[str, DatasetResults]) -> list[Row]:
    rows: dict[str, Row] = {}
    for name, (evidence, main) in columns.items():
        targets = [target.name for target in evidence.layout.targets]
        for quoted in (row for row in main.rows if row.quoted):
            cell = average([quoted.cells.get(target, Cell()) for target in targets])
            if len(targets) == evidence.layout.whole:
                cell = quoted.cells.get(AVERAGE, cell)
            empty = Row(quoted.label, quoted.algorithm, {}, quoted=True, contest=None)
            rows.setdefault(quoted.label, empty).cells[name] = cell
    for row in rows.values():
        row.cells = {name: row.cells.get(name, Cell()) for name in columns}
        row.cells[AVERAGE] = average(list(row.cells.values()))
    return list(rows.values())


def _table(parts: Sequence[DatasetResults], baseline: str) -> Table:
    columns, (evidence, main) = _columns(parts), parts[0]
    methods = _methods(columns)
    shared = {"protocol": main.protocol} | {
        name: value
        for name, value in evidence.group.shared.items()
        if all(part.evidence.group.shared.get(name) == value for part in parts)
    }
    what = "" if evidence.layout.holds_out_one else ", trained on one domain"
    title = f"All datasets: accuracy (%){what}, by {RULES[evidence.rule]}"
    rows = [_row(label, method, columns) for label, method in methods.items()]
    about = "All datasets", main.protocol, evidence.rule, title, describe(shared)
    table = Table("overall", *about, [*columns, AVERAGE, SEEDS, DRAWS], rows)
    table.plotted = table.ranked = [*columns, AVERAGE]
    _compare(table, methods, columns, baseline)
    table.notes += _differences_in_settings(methods)
    if any(row.cells[AVERAGE].mean is None for row in rows):
        table.notes.append("A dash needs finished runs on each of that dataset's targets.")
    table.rows += _quoted_rows(columns)
    return table


def overall_tables(parts: Sequence[DatasetResults], baseline: str, fewest: int) -> Iterator[Table]:
    """A table for each protocol, rule and kind of experiment with `fewest` datasets or more."""
    alike = defaultdict(list)
    for part in parts:
        group, layout = part.evidence.group, part.evidence.layout
        head, one_source = group.example.head, len(layout.targets[0].held) == len(group.domains) - 1
        if (layout.holds_out_one or one_source) and not head.probe:
            kind = layout.holds_out_one, head.single_source
            alike[group.benchmark.protocol, part.evidence.rule, kind].append(part)
    return (_table(own, baseline) for own in alike.values() if len(own) >= fewest)

"""Assembling a leaderboard."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

from dgfreq.errors import UserError, counted, suggest
from dgfreq.metrics import metric_named
from dgfreq.registry import METRICS
from dgfreq.reporting import details
from dgfreq.reporting.accuracy import accuracy_table
from dgfreq.reporting.comparison import differences
from dgfreq.reporting.diagnostics import Indicators, add_indicators, analysis_folders
from dgfreq.reporting.entries import Entry
from dgfreq.reporting.grouping import BenchmarkRuns, group_runs
from dgfreq.reporting.labels import title_of
from dgfreq.reporting.layouts import Layout, layouts_of
from dgfreq.reporting.marks import marks_of_runs
from dgfreq.reporting.overall import DatasetResults, overall_tables
from dgfreq.reporting.published import add_published
from dgfreq.reporting.selected import SelectedRuns
from dgfreq.reporting.selection import RULES, SelectionRule, allowed_rules
from dgfreq.reporting.tables import Leaderboard, show_p_values, statistics_note
from dgfreq.runs.collect import collect

_DETAILS = {
    "bands": details.bands,
    "mce": details.mce,
    "ablation": details.ablation,
    "sources": details.sources,
    "classes": details.classes,
    "differences": differences,
    "choices": details.choices,
    "cost": details.cost,
}
KINDS = ("accuracy", "overall", *_DETAILS)
_USUAL = ("accuracy", "overall", "bands", "mce", "ablation", "sources")
# The other kinds are made under the first rule alone.
_UNDER_EVERY_RULE = ("sources", "differences", "choices")
_NO_PAIRS = (
    "Leave-one-domain-out validation needs runs that hold out two domains: launch again without "
    "--single_test_envs."
)


def _rules_for(
    group: BenchmarkRuns, layout: Layout, wanted: Sequence[str] | None
) -> tuple[list[SelectionRule], list[str]]:
    """The rules that get a table, and notes on those that do not."""
    allowed, rules, notes = allowed_rules(group.example), [], []
    by_name = RULES | {rule.name: rule for rule in allowed}
    asked = [by_name.get(name, allowed[0]) for name in wanted] if wanted else allowed
    for rule in dict.fromkeys(asked):
        has_room = layout.holds_out_one and len(group.domains) > 2
        possible = rule in allowed and (has_room or not rule.needs_pairs)
        if not possible:
            if wanted:
                notes.append(f"{group.benchmark.dataset}: these runs do not allow {rule}.")
        elif rule.needs_pairs and not any(
            len(held) == 2 for e in layout.planned for _, held in e.index
        ):
            notes.append(_NO_PAIRS)
        else:
            rules.append(rule)
    return rules, notes


def _shown_rows(group: BenchmarkRuns, rows: Sequence[str] | None, superseded: bool) -> list[Entry]:
    """A name that is no row's label here stands for the rows whose labels add only settings."""
    current = [entry for entry in group.entries if not entry.superseded]
    if not rows:
        return group.entries if superseded else current
    shown = []
    for name in rows:
        labelled = [entry for entry in group.entries if entry.label == name]
        shown += labelled or [entry for entry in current if title_of(entry) == name]
    return list(dict.fromkeys(shown))


def _tables_of(
    group: BenchmarkRuns,
    entries: list[Entry],
    rules: Sequence[str] | None,
    kinds: Sequence[str],
    baseline: str,
    indicators: Indicators | None,
    published: bool,
    metric: str | None,
) -> tuple[Leaderboard, list[DatasetResults]]:
    board, marks, results = Leaderboard([], []), marks_of_runs(group), []
    group = dataclasses.replace(group, entries=entries)
    usual = group.example.record.table_metric
    if not metric and usual != "accuracy" and usual not in METRICS.names():
        board.notes.append(f"To see {usual}, give the --plugin that defines it.")
        usual = "accuracy"
    shown = metric_named(metric or usual)
    for layout in layouts_of(group):
        its_rules, notes = _rules_for(group, layout, rules)
        board.notes += notes
        for rule in its_rules:
            selected, first = SelectedRuns(group, layout, rule, marks, shown), rule == its_rules[0]
            main = accuracy_table(selected, baseline)
            if "accuracy" in kinds:
                board.tables.append(main)
            for kind, make in _DETAILS.items():
                repeated = kind == "cost" and any(table.kind == kind for table in board.tables)
                if kind in kinds and (first or kind in _UNDER_EVERY_RULE) and not repeated:
                    board.tables += make(selected, main)
            if indicators and first:
                add_indicators(main, selected, indicators)
            results.append(DatasetResults(selected, main))
    if published:
        unlisted = [] if "accuracy" in kinds else [main for _, main in results]
        for table in (*board.tables, *unlisted):
            add_published(table, group)
    return board, results


def _check_names(what: str, names: Iterable[str], known: Iterable[str]) -> None:
    if unknown := sorted(set(names) - set(known)):
        raise UserError(f"Unknown {what} {unknown[0]!r}. {suggest(unknown[0], known)}")


def leaderboard(
    input_dirs: Iterable[str | Path] | str | Path,
    rules: Sequence[str] | None = None,
    kinds: Sequence[str] | None = None,
    baseline: str | None = None,
    published: bool = False,
    diagnostics: str | Path | bool | None = None,
    metric: str | None = None,
    p_values: bool = False,
    rows: Sequence[str] | None = None,
    superseded: bool = True,
) -> Leaderboard:
    """The tables of one or more sweeps.

    Args:
        rules: keys of `RULES`, or "usual" for the protocol's own; by default all that apply.
        kinds: some of `KINDS`; by default all but classes, differences, choices and cost.
        baseline: an algorithm or a row's label; by default ERM, where it has run.
        published: add the papers' figures.
        diagnostics: an output folder of `dgfreq analyze`, whose indicators become columns. True
            means each sweep's own.
        metric: what the tables show; by default the data's own, which is usually accuracy.
        p_values: write each difference's p-value, adjusted for their number, beside it.
        rows: the labels of the rows to show, in order; by default all, as they were launched.
        superseded: whether that default includes superseded rows.
    """
    # The table of datasets is worth showing unasked only if there are several.
    fewest_datasets = 1 if kinds and set(kinds) != set(KINDS) else 2
    kinds = kinds or ((*_USUAL, "differences") if baseline else _USUAL)
    _check_names("selection rule", rules or (), [*RULES, "usual"])
    _check_names("table", kinds, KINDS)
    folders = [input_dirs] if isinstance(input_dirs, str | Path) else list(input_dirs)
    collection = collect(folders)
    indicators = None
    if diagnostics is True:
        indicators = Indicators(analysis_folders(folders, collection.finished))
    elif diagnostics:
        indicators = Indicators([Path(diagnostics).expanduser()])
    groups, waiting = group_runs(collection.runs)
    shown = [_shown_rows(group, rows, superseded) for group in groups]
    if entries := [entry for group in groups for entry in group.entries]:
        titles = {title_of(entry) for entry in entries if not entry.superseded}
        _check_names("row", rows or (), titles | {entry.label for entry in entries})
    if baseline and entries:
        names = {name for some in shown for e in some for name in (e.label, e.algorithm)}
        _check_names("baseline among these --rows:" if rows else "baseline", [baseline], names)

    tables, notes = [], collection.notes
    for (dataset, state), count in sorted(waiting.items()):
        notes.append(f"{dataset} has no table yet for {counted(count, f'{state} run')}.")
    results = []
    for group, entries in zip(groups, shown, strict=True):
        if not entries:
            continue
        board, its_results = _tables_of(
            group, entries, rules, kinds, baseline or "ERM", indicators, published, metric
        )
        tables += board.tables
        notes += board.notes
        results += its_results
    if "overall" in kinds:
        tables += overall_tables(results, baseline or "ERM", fewest_datasets)
    for table in tables if p_values else ():
        show_p_values(table)
    if published and not any(row.quoted for table in tables for row in table.rows):
        notes.append("No published figures match these datasets, protocols and backbones.")
    if not (tables or notes):
        notes.append("These runs give none of the tables that were asked for.")
    return Leaderboard(tables, [*dict.fromkeys(notes), *statistics_note(tables)])

"""The other tables: bands, corruptions, ablations, classes, choices and cost."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from dgfreq.metrics import mean_by
from dgfreq.reporting.labels import describe, rounded, show, value_of
from dgfreq.reporting.layouts import AVERAGE, DRAWS, SEEDS, VALIDATION, Target, column_names
from dgfreq.reporting.selected import SelectedRuns, seeds_and_draws
from dgfreq.reporting.selection import Pick
from dgfreq.reporting.tables import Cell, Row, Table
from dgfreq.runs.collect import Run, distinct_names
from dgfreq.runs.record import Record


def _test_sets(
    selected: SelectedRuns, kind: str, what: str, read: Callable[[Record], Mapping[str, float]]
) -> Iterator[Table]:
    """A table of what single-source runs measure at their end."""

    def reader(name: str) -> Callable[[Pick], float | None]:
        return lambda pick: read(pick.run.record).get(name)

    held = selected.layout.targets[0].held
    picks = (pick for by_held in selected.picks.values() for pick in by_held[held].values())
    columns = list(dict.fromkeys(name for pick in picks for name in read(pick.run.record)))
    if not columns:
        return
    rows = []
    for entry in selected.entries:
        cells = {name: selected.cell(entry, held, reader(name)) for name in columns}
        rows.append(selected.row(entry, cells | seeds_and_draws(list(cells.values()))))
    table = selected.table(kind, what, [*columns, SEEDS, DRAWS], rows)
    table.plotted = table.ranked = columns
    table.lower_is_better = kind == "mce"
    if any(row.cells[name].mean is None for row in rows for name in columns):
        table.notes.append("A dash was not measured.")
    yield table


def bands(selected: SelectedRuns, main: Table) -> Iterator[Table]:
    def read(record: Record) -> dict[str, float]:
        lows_first = sorted(record.band_acc, key=lambda k: (k[0] != "l", float(k.split("_")[1])))
        return {key.replace("_", " "): 100 * record.band_acc[key] for key in lows_first}

    return _test_sets(selected, "bands", "accuracy (%) on min-max scaled bands", read)


def mce(selected: SelectedRuns, main: Table) -> Iterator[Table]:
    def read(record: Record) -> dict[str, float]:
        if record.mce is None:
            return {}
        names = sorted({key.rpartition("_")[0] for key in record.corruption_acc})
        which = f"{len(names)} corruptions" if len(names) > 3 else ", ".join(names)
        return {f"partial mCE ({which})" if record.mce_partial else "mCE": record.mce}

    return _test_sets(selected, "mce", "mean corruption error (%)", read)


def ablation(selected: SelectedRuns, main: Table) -> Iterator[Table]:
    """For an algorithm with several rows: a column for each hyperparameter that they vary."""
    layout = selected.layout
    rows = dict(zip(selected.entries, main.rows, strict=True))
    for algorithm, theirs in dict.fromkeys((e.algorithm, e.by_domainbed) for e in rows):
        variants = [e for e in rows if (e.algorithm, e.by_domainbed) == (algorithm, theirs)]
        values = {
            name: [
                "default" if (v := value_of(entry, name)) is None else show(v) for entry in variants
            ]
            for name in sorted({name for entry in variants for name in entry.overrides})
        }
        varied = {name: texts for name, texts in values.items() if len(set(texts)) > 1}
        if not varied:
            continue
        summaries = {layout.summary_name(layout.planned[entry]) for entry in variants}
        results = [name for name in main.columns if name in (*summaries, VALIDATION, SEEDS, DRAWS)]
        lines = []
        for number, entry in enumerate(variants):
            cells = {name: Cell(text=texts[number]) for name, texts in varied.items()}
            lines.append(selected.row(entry, cells | {c: rows[entry].cells[c] for c in results}))
            lines[-1].baseline = rows[entry].baseline
        what = f"{algorithm} ablation"
        what += "" if selected.metric.NAME == "accuracy" else f" in {selected.metric.heading}"
        table = selected.table("ablation", what, [*varied, *results], lines)
        table.ranked = [name for name in results if name != VALIDATION]
        yield table


def sources(selected: SelectedRuns, main: Table) -> Iterator[Table]:
    """For runs that train on one domain each: a row per source, and a column per target."""
    names, targets = column_names(selected.group), selected.layout.targets
    if len(names) < 3 or len(targets[0].held) != len(names) - 1:
        return
    rows = []
    for held in dict.fromkeys(target.held for target in targets):
        (source,) = (name for env, name in enumerate(names) if env not in held)
        unseen = [Target(names[env], held, (env,)) for env in held]
        for entry in (entry for entry in selected.entries if held in entry.held_sets):
            cells = {target.name: selected.score(entry, [target]) for target in unseen}
            cells |= seeds_and_draws(list(cells.values()))
            cells |= {source: Cell(text=""), AVERAGE: selected.score(entry, unseen)}
            rows.append(row := selected.row(entry, cells))
            row.label += f" from {source}"
            row.contest = None if row.contest is None else source
    table = selected.table("sources", "", [*names, AVERAGE, SEEDS, DRAWS], rows)
    what = f"{selected.metric.heading} by source and target"
    table.title = f"{table.dataset}: {what}, by {selected.selection}"
    table.ranked = [*names, AVERAGE]
    yield table


def classes(selected: SelectedRuns, main: Table) -> Iterator[Table]:
    """Each class's accuracy on each target, from the stored predictions."""

    @functools.cache
    def recalls(pick: Pick, envs: tuple[int, ...]) -> dict[str, float]:
        if not (stored := pick.predictions()):
            return {}
        tested = stored.predictions[np.isin(stored.envs, envs)]
        names = [stored.names.classes[label] for label in np.unique(tested.labels)]
        columns = [f"{name} (class)" if name in (SEEDS, DRAWS) else name for name in names]
        return dict(zip(columns, 100 * mean_by(tested.labels, tested.correct), strict=True))

    def reader(name: str, target: Target) -> Callable[[Pick], float | None]:
        return lambda pick: recalls(pick, target.envs).get(name)

    rows: list[Row] = []
    columns: dict[str, None] = {}
    for target in selected.layout.targets:
        picks = (pick for row in selected.picks.values() for pick in row[target.held].values())
        names = dict.fromkeys(name for pick in picks for name in recalls(pick, target.envs))
        columns |= names
        for entry in selected.entries if names else ():
            cells = {c: selected.cell(entry, target.held, reader(c, target)) for c in names}
            rows.append(row := selected.row(entry, cells | seeds_and_draws(list(cells.values()))))
            row.label += f" on {target.name}"
            row.contest = None if row.contest is None else target.name
    if rows:
        table = selected.table("classes", "accuracy (%) by class", [*columns, SEEDS, DRAWS], rows)
        table.ranked = list(columns)
        yield table


def choices(selected: SelectedRuns, main: Table) -> Iterator[Table]:
    metric = selected.metric
    score = metric.TITLE[0].upper() + metric.TITLE[1:]
    columns = ["Domain", "Trial", "Draw", DRAWS, "Step", score, "Run", "Drawn values"]
    folders = distinct_names(run.path for entry in selected.entries for run in entry.runs)
    rows = []
    for entry in selected.entries:
        first = entry.runs[0].record.hparams if entry.runs else {}
        drawn = [
            k for k in first if any(run.record.hparams.get(k) != first[k] for run in entry.runs)
        ]
        for target in selected.layout.targets:
            marks = selected.marks[entry][target.held]
            picks = selected.picks[entry][target.held].values()
            if marks and not picks:
                empty = {"Domain": Cell(text=target.name), score: Cell(marks=marks)}
                rows.append(selected.row(entry, empty))
            for env, pick in ((env, pick) for env in target.envs for pick in picks):
                record, domain = pick.run.record, selected.group.domains[env]
                values = {k: rounded(record.hparams.get(k)) for k in drawn or ("lr", "batch_size")}
                texts = {
                    "Domain": domain if len(target.envs) == 1 else f"{domain} {target.name}",
                    "Trial": record.args.trial_seed,
                    "Draw": record.args.hparams_seed,
                    DRAWS: pick.draws,
                    "Step": pick.step,
                    "Run": folders[pick.run.path],
                    "Drawn values": describe(values),
                }
                cells = {column: Cell(text=str(text)) for column, text in texts.items()}
                value = metric.scale * pick.value(metric, env)
                known = None if math.isnan(value) else value
                cells[score] = Cell(known, marks=marks, digits=metric.digits, picks=[pick])
                rows.append(selected.row(entry, cells))
    yield selected.table("choices", "chosen runs and checkpoints", columns, rows)


def _cost_of(runs: Sequence[Run]) -> dict[str, Cell]:
    def size(unit: float, counts: list[int | None]) -> Cell:
        """The largest, since a search may draw several networks."""
        largest = max(filter(None, counts), default=0) / unit
        return Cell(largest or None, digits=2 if largest >= 1 else 4)

    records = [run.record for run in runs]
    seconds = [
        run.record.seconds or (run.record.step_time or 0) * (run.results.steps[-1] + 1)
        for run in runs
    ]
    return {
        "Parameters (M)": size(1e6, [record.parameters for record in records]),
        "GFLOPs per image": size(1e9, [record.flops for record in records]),
        "Minutes per run": Cell(statistics.fmean(seconds) / 60 or None),
        "Hours in all": Cell(math.fsum(seconds) / 3600 or None, digits=2),
        "ms per step": Cell(
            1000 * statistics.fmean(record.step_time or 0 for record in records) or None
        ),
        "Peak GB": Cell(max(record.mem_gb or 0 for record in records) or None),
        "Devices": Cell(text=", ".join(sorted({record.device or "-" for record in records}))),
    }


def cost(selected: SelectedRuns, main: Table) -> Iterator[Table]:
    """Size, time and memory over all of the benchmark's runs, whichever domains they hold out."""
    rows, entries = [], selected.group.entries
    for entry in entries:
        marks = set().union(*selected.marks_of_runs[entry].values())
        marks.update(*selected.marks.get(entry, {}).values())
        cells = {"Runs": Cell(len(entry.runs), digits=0, marks=marks)}
        if entry.runs:
            cells |= _cost_of(entry.runs)
        rows.append(selected.row(entry, cells))
    columns = dict.fromkeys(column for row in rows for column in row.cells)
    table = selected.table("cost", "", columns, rows)
    table.title = f"{table.dataset}: cost of all finished runs"
    if any(entry.by_domainbed for entry in entries):
        table.notes.append("DomainBed's times are from its step times, without evaluation.")
    yield table

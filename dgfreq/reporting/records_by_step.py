"""The records of a sweep by step, for curves."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from dgfreq.reporting.entries import Entry
from dgfreq.reporting.grouping import BenchmarkRuns, dataset_names, group_runs
from dgfreq.reporting.selected import reported_picks
from dgfreq.runs.collect import Run, collect, distinct_names
from dgfreq.runs.record import Record
from dgfreq.spec import target_name

# Of a record's own fields, those that change from step to step.
_BY_STEP = {"step", "epoch", "step_time", "mem_gb", "seconds", "val_acc", "val_loss"}
_CONSTANT = set(Record.__struct_fields__) - _BY_STEP


def about_run(dataset: str, group: BenchmarkRuns, entry: Entry, run: Run) -> dict[str, Any]:
    """The columns that say which run a line of a table is about."""
    args = run.record.args
    return {
        "dataset": dataset,
        "algorithm": entry.label,
        "target": target_name(group.domains, args.test_envs),
        "trial": args.trial_seed,
        "draw": args.hparams_seed,
        "run": run.path,
    }


def _numbers(run: Run) -> Iterator[dict[str, Any]]:
    validation = run.results.validation.tolist()
    target = np.mean(run.results.inside[:, list(run.spec.test_envs)], axis=1).tolist()
    records = msgspec.json.Decoder().decode_lines(run.results.lines)
    for record, on_sources, on_target in zip(records, validation, target, strict=True):
        numbers = {
            k: v for k, v in record.items() if type(v) in (int, float) and k not in _CONSTANT
        }
        first = {"step": record["step"], "val_acc": on_sources, "target_acc": on_target}
        yield first | numbers | first


def history(input_dirs: Iterable[str | Path] | str | Path, every_run: bool = True) -> pd.DataFrame:
    """A row for each record of each run, finished or not.

    The columns are dataset, algorithm (the row's label in tables), target, trial, draw, run, state,
    selected (whether the usual table reports the run), step, val_acc, target_acc, and every number
    that the records hold, such as loss and env0_out_acc.

    Args:
        every_run: False leaves out those that are not selected.
    """
    folders = [input_dirs] if isinstance(input_dirs, str | Path) else input_dirs
    groups = group_runs(collect(folders, keeps_lines=True).runs, with_unfinished=every_run)[0]
    rows = []
    for dataset, group in zip(dataset_names(groups), groups, strict=True):
        selected = {(entry, pick.run) for entry, pick in reported_picks(group)}
        for entry in group.entries:
            for run in (*entry.runs, *(run for run in entry.missing if run.has_records)):
                if every_run or (entry, run) in selected:
                    about = about_run(dataset, group, entry, run)
                    about |= {"state": run.state.value, "selected": (entry, run) in selected}
                    rows += [about | numbers | about for numbers in _numbers(run)]
    table = pd.DataFrame(rows)
    return table.assign(run=table["run"].map(distinct_names(set(table["run"])))) if rows else table

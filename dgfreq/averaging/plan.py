"""Which runs are averaged, and entering the results into their sweep."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from dgfreq.errors import UserError, counted
from dgfreq.reporting.entries import Entry
from dgfreq.reporting.grouping import group_runs
from dgfreq.reporting.selection import saved_pick
from dgfreq.runs.collect import Run, collect
from dgfreq.runs.folder import RunFolder
from dgfreq.runs.manifest import Manifest
from dgfreq.runs.resolved import ResolvedRun

METHODS = ("weights", "greedy", "ensemble")


def _validation(run: Run) -> float:
    return float(run.results.selecting.validation[saved_pick(run).at])


def _problem(runs: list[Run], method: str) -> str:
    if any(np.isnan(_validation(run)) for run in runs):
        return "its runs have no validation data by which to choose their checkpoints"
    if not all(RunFolder(run.path).checkpoint("selected").exists() for run in runs):
        return "its runs lack checkpoints, after --skip_model_save or `sweep prune`"
    starts = {run.record.start for run in runs}
    if method != "ensemble" and (len(starts) > 1 or "" in starts):
        return (
            "its runs do not start from the same weights, so theirs cannot be averaged. Launch "
            'with "shared_start": true, or use --method ensemble'
        )
    return ""


def _averages_of(
    entry: Entry, root: Path, manifest: Manifest, method: str, problems: list[str]
) -> Iterator[ResolvedRun]:
    """One for each target and trial. Its members are in order, best first."""
    launched = {str(root / name) for name in manifest.runs}
    fewest = min(len(held) for _, held in entry.index)
    for (trial, held), draws in sorted(entry.index.items()):
        runs = [run for _, run in sorted(draws.items()) if run.path in launched]
        # Runs that hold out one more domain serve only leave-one-domain-out selection.
        if len(runs) < 2 or (len(held) > fewest and not runs[0].for_single_source):
            continue
        if problem := _problem(runs, method):
            problems.append(f"{entry.label} is left out: {problem}.")
            continue
        # The last draw's command is this row's, whereas draw 0 may be shared with another row.
        last, asked = runs[-1].resolved, manifest.runs[os.path.basename(runs[-1].path)].spec
        fixed = {name: value for name, value in last.hparams.items() if name not in last.searched}
        hparams = asked.hparams | {"average": method}
        runs.sort(key=_validation, reverse=True)
        yield last.replace(
            spec=msgspec.structs.replace(asked, hparams=hparams, hparams_seed=0, seed=trial[1]),
            hparams=fixed | {"average": method},
            searched=(),
            derived_from=tuple(os.path.basename(run.path) for run in runs),
        )


def _place(run: ResolvedRun) -> Any:
    """Equal for an average and a later one that replaces it, since it has more members."""
    return run.row_id, run.spec.test_envs, run.spec.trial_seed, run.spec.seed


def plan_averages(
    root: Path, manifest: Manifest, method: str
) -> tuple[dict[str, ResolvedRun], dict[str, str], list[str]]:
    """The averages by folder, which of them replaces each earlier one, and why a row has none."""
    runs, averages, problems = collect([root]).runs, {}, list[str]()
    earlier = {
        os.path.basename(run.path): run.resolved
        for run in runs
        if run.resolved.derived_from and os.path.dirname(run.path) == str(root)
    }
    folders = {run.run_id: name for name, run in earlier.items()}
    for group in group_runs(runs)[0]:
        for entry in group.entries:
            if entry.runs and not (entry.superseded or entry.by_domainbed):
                for run in _averages_of(entry, root, manifest, method, problems):
                    averages[folders.get(run.run_id, f"{method}-{run.run_id}")] = run
    if not (averages or problems):
        raise UserError(
            f"{root} has no row with two finished draws for one target and seed, so there is "
            "nothing to average. Launch with --n_hparams 2 or more."
        )
    if averages:
        sizes = sorted({len(run.derived_from) for run in averages.values()})
        span = f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0]
        print(f"Plan: {counted(len(averages), 'result')} by {method}, of {span} runs each.")
    places = {_place(run): name for name, run in averages.items()}
    successors = {k: places[_place(run)] for k, run in earlier.items() if _place(run) in places}
    return averages, successors, list(dict.fromkeys(problems))

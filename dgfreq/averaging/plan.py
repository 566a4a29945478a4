"""Which runs are averaged, and entering the results into their sweep."""

import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from dgfreq.errors import UserError, counted
from dgfreq.files import digest, lock_on
from dgfreq.reporting.entries import Entry
from dgfreq.reporting.grouping import group_runs
from dgfreq.reporting.runs import Run, collect
from dgfreq.reporting.selection import own_choice, source_validation
from dgfreq.runs.folder import RunFolder
from dgfreq.spec import RunSpec
from dgfreq.sweeps.edits import supersede
from dgfreq.sweeps.manifest import read_manifest, read_plan
from dgfreq.tasks.work import state_folder

METHODS = ("weights", "greedy", "ensemble")


class Merge(msgspec.Struct):
    """One average: of a row's draws, for one target and one trial.

    Attributes:
        members: their folders' names, best first by source validation.
        place: equal for an average and a later one that replaces it, since it has more members.
        spec: what it is called in its records.
    """

    method: str
    members: list[str]
    place: str
    spec: RunSpec
    data_dir: str | None
    allow_partial_data: bool


def _validation(run: Run) -> float:
    return float(source_validation(run)[own_choice(run, last=False).at])


def _problem(runs: list[Run], method: str) -> str:
    if any(np.isnan(_validation(run)) for run in runs):
        return "its runs have no validation data by which to choose their checkpoints"
    if not all(RunFolder(run.path).checkpoint("selected").exists() for run in runs):
        return "its runs lack checkpoints, after --skip_model_save or `sweep prune`"
    starts = {run.head.start for run in runs}
    if method != "ensemble" and (len(starts) > 1 or "" in starts):
        return (
            "its runs do not start from the same weights, so theirs cannot be averaged. Launch "
            'with "shared_start": true, or use --method ensemble'
        )
    return ""


def _merges_of(
    entry: Entry, root: Path, method: str, problems: list[str]
) -> Iterator[tuple[str, Merge]]:
    fewest = min(len(held) for _, held in entry.index)
    for (trial, held), draws in sorted(entry.index.items()):
        runs = [run for _, run in sorted(draws.items()) if Path(run.path).parent == root]
        # Runs that hold out one more domain serve only leave-one-domain-out selection.
        if len(runs) < 2 or (len(held) > fewest and not runs[0].for_single_source):
            continue
        if problem := _problem(runs, method):
            problems.append(f"{entry.label} is left out: {problem}.")
            continue
        # The last draw's command is the row's own, whereas draw 0 may be shared with another row.
        info, head = RunFolder(runs[-1].path).read_info(), runs[-1].head
        assert info
        spec = msgspec.structs.replace(
            info.spec,
            hparams=info.spec.hparams | {"average": method},
            hparams_seed=0,
            seed=trial[1],
            code=head.code,
        )
        runs.sort(key=_validation, reverse=True)
        place = digest(
            entry.algorithm,
            entry.settings,
            entry.code,
            head.dataset_fingerprint,
            trial,
            held,
            method,
        )
        members = [os.path.basename(run.path) for run in runs]
        merge = Merge(method, members, place, spec, head.args.data_dir, head.partial_data)
        yield f"{method}-{digest(place, sorted(run.digest() for run in runs))}", merge


def plan_merges(root: Path, method: str) -> tuple[dict[str, Merge], list[str]]:
    """The averages by their folders' names, and why some rows have none."""
    merges: dict[str, Merge] = {}
    problems: list[str] = []
    for group in group_runs(collect([root]))[0]:
        for entry in group.entries:
            if entry.runs and not (entry.superseded or entry.by_domainbed):
                merges.update(_merges_of(entry, root, method, problems))
    if not (merges or problems):
        raise UserError(
            f"{root} has no row with two finished draws for one target and seed, so there is "
            "nothing to average. Launch with --n_hparams 2 or more."
        )
    if merges:
        sizes = sorted({len(merge.members) for merge in merges.values()})
        span = f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0]
        print(f"Plan: {counted(len(merges), 'result')} by {method}, of {span} runs each.")
    return merges, list(dict.fromkeys(problems))


def enter(root: Path, merges: dict[str, Merge]) -> None:
    """Let the sweep know its finished averages, which are superseded along with their members."""
    with lock_on(state_folder(root)):
        manifest, stored = read_manifest(root), read_plan(root)
        places = {merge.place for merge in merges.values()}
        manifest.replaced |= {name for name, place in manifest.averages.items() if place in places}
        manifest.replaced -= merges.keys()
        for name, merge in merges.items():
            planned = manifest.runs.get(merge.members[0], merge.spec)
            manifest.runs[name] = msgspec.structs.replace(
                merge.spec, code=planned.code, row_name=planned.row_name
            )
            manifest.averages[name] = merge.place
            if merge.members[0] in manifest.single_source:
                manifest.single_source.add(name)
        supersede(manifest, stored)
        manifest.save(root)

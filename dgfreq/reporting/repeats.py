"""Runs of one row that have the same seeds. Copies count once, and rivals get a row each."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dgfreq.reporting.domainbed_rows import differ_in_settings
from dgfreq.reporting.entries import Entry, place_of
from dgfreq.runs.collect import Run
from dgfreq.runs.folder import RunFolder, State
from dgfreq.runs.resolved import encode

# Ways to tell which runs were made together. The records come first, since folders get moved.
_ORIGINS: tuple[Callable[[Run], Any], ...] = (
    lambda run: os.path.dirname((run.record.args.output_dir or "").rstrip("/")),
    lambda run: run.record.code_version,
    lambda run: os.path.dirname(run.path),
)


def _by_place(runs: Iterable[Run]) -> dict[Any, list[Run]]:
    places = defaultdict(list)
    for run in runs:
        places[place_of(run)].append(run)
    return places


def _are_rivals(first: Run, second: Run) -> bool:
    """Whether two runs in one place can count neither as copies nor as two seeds."""
    if first.spec.seed == second.spec.seed and first.outcome() != second.outcome():
        return True
    return first.by_domainbed and differ_in_settings(first, second)


def _has_rivals(runs: Iterable[Run]) -> bool:
    for alike in _by_place(runs).values():
        first_with_seed: dict[int, Run] = {}
        for run in alike:
            first = first_with_seed.setdefault(run.spec.seed, run)
            if any(other is not run and _are_rivals(other, run) for other in (first, alike[0])):
                return True
    return False


def _content(run: Run) -> tuple[Any, ...]:
    return place_of(run), run.spec.seed, run.outcome(), encode(run.record.hparams)


def _batches(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs by origin, if that keeps all rivals apart, and otherwise each run alone."""
    for origin in _ORIGINS:
        batches = defaultdict(list)
        for run in runs:
            batches[origin(run)].append(run)
        if not any(map(_has_rivals, batches.values())):
            return list(batches.values())
    return [[run] for run in runs]


def _without_rivals(runs: Sequence[Run]) -> list[list[Run]]:
    """Each batch joins the first set in which it has no rival. Their contents fix the order."""
    sets: list[dict[Any, list[Run]]] = []
    for batch in sorted(_batches(runs), key=lambda some: (-len(some), sorted(map(_content, some)))):
        for places in sets:
            if not any(_are_rivals(a, b) for a in batch for b in places.get(place_of(a), ())):
                break
        else:
            places = defaultdict(list)
            sets.append(places)
        for run in batch:
            places[place_of(run)].append(run)
    return [[run for alike in places.values() for run in alike] for places in sets]


def _preference(run: Run) -> tuple[Any, ...]:
    """Of runs with equal results, one that has its checkpoints is kept, whatever its folder."""
    record = run.record
    has_no_checkpoint = run.overwritten or not RunFolder(run.path).checkpoint("selected").exists()
    return has_no_checkpoint, record.resumed_from, record.vouched, encode(record)


def _missing(members: Sequence[Run]) -> list[Run]:
    """An earlier copy of a sweep lacks runs that a later copy has. No run is missing twice."""
    if not (unfinished := [run for run in members if run.state is not State.DONE]):
        return []
    finished = {(place_of(run), run.spec.seed) for run in members if run.state is State.DONE}
    missing = {}
    for run in sorted(unfinished, key=lambda run: (run.state, run.withdrawn), reverse=True):
        if (place := (place_of(run), run.spec.seed)) not in finished or run.state is State.DIVERGED:
            missing[place] = run
    return list(missing.values())


def _index(entry: Entry, places: dict[Any, list[Run]]) -> None:
    for (trial_seed, held, draw), alike in sorted(places.items()):
        if len(alike) > 1:
            alike.sort(key=_preference)
            by_seed = {run.spec.seed: run for run in reversed(alike)}
            alike = [by_seed[seed] for seed in sorted(by_seed)]
        for number, run in enumerate(alike):
            entry.index.setdefault(((trial_seed, number), held), {})[draw] = run
        entry.runs += alike


def indexed(entry: Entry) -> list[Entry]:
    """The entry with its members sorted into `runs` and `missing`; several, if it has rivals."""
    finished = [run for run in entry.members if run.state is State.DONE]
    entry.missing = _missing(entry.members)
    places = _by_place(finished)
    if len(places) == len(finished) or not _has_rivals(finished):
        _index(entry, places)
        return [entry]
    entries = []
    for number, runs in enumerate(_without_rivals(finished), start=1):
        repeat = dataclasses.replace(
            entry, members=runs, repeat=number, runs=[], index={}, missing=list(entry.missing)
        )
        _index(repeat, _by_place(runs))
        entries.append(repeat)
    return entries

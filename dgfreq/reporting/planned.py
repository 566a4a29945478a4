"""Finding the row of a run that has no records yet."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dgfreq.reporting.entries import Entry, Missing, encode, overrides_in
from dgfreq.reporting.runs import Unrecorded
from dgfreq.runs.record import Record
from dgfreq.spec import RunSpec, canonical


def _request(spec: RunSpec) -> bytes:
    """The part of a plan that decides its row."""
    lengths = spec.steps, spec.checkpoint_freq
    what = spec.dataset, spec.protocol, spec.algorithm, spec.row_hparams(), spec.choice, spec.code
    return encode((what, lengths, spec.holdout_fraction, spec.precision))


def _flags_agree(spec: RunSpec, head: Record) -> bool:
    args = head.args
    return (
        spec.steps in (args.steps, head.steps)
        and spec.checkpoint_freq in (args.checkpoint_freq, head.evaluate_every)
        and spec.holdout_fraction in (None, args.holdout_fraction)
        and spec.precision in ("auto", head.precision)
    )


def _closeness(run: Unrecorded, entry: Entry) -> tuple[bool, bool] | None:
    """Whether the row has a run from the same folder, and one that was asked for in the same words.

    None if the planned run cannot belong to it.
    """
    spec = run.spec
    if (entry.algorithm, entry.superseded) != (spec.algorithm, run.superseded):
        return None
    # A plan of format version 1 names no code.
    if entry.by_domainbed or spec.code not in ({}, entry.code):
        return None
    siblings = [other for other in entry.members if _flags_agree(spec, other.head)]
    # Draw 0 may have been launched by the command of another row.
    own = [other for other in siblings if other.head.args.hparams_seed] or siblings
    if entry.settings.get("choice", "") != spec.choice:
        return None
    asked = canonical(spec.row_hparams())
    same_words = any(
        overrides_in(other.head.args.hparams) == asked
        or (other.plan and other.plan.row_hparams() == asked)
        for other in own
    )
    same_meaning = entry.overrides <= {*asked, "checkpoint_freq"} and all(
        name in entry.settings and entry.settings[name] == value for name, value in asked.items()
    )
    if not (siblings and (same_words or same_meaning)):
        return None
    folder = os.path.dirname(run.path)
    return any(os.path.dirname(other.path) == folder for other in siblings), same_words


def _empty_entry(run: Unrecorded) -> Entry:
    spec = run.spec
    flags: dict[str, Any] = {"steps": spec.steps, "checkpoint_freq": spec.checkpoint_freq}
    flags["precision"] = None if spec.precision == "auto" else spec.precision
    settings = canonical(spec.row_hparams()) | {k: v for k, v in flags.items() if v}
    return Entry(spec.algorithm, settings, frozenset(settings), code=spec.code, name=spec.row_name)


def _rows_for(run: Unrecorded, tables: Sequence[list[Entry]]) -> list[Entry]:
    """The rows that a plan belongs to. If there is none, an empty one is added to its tables."""
    fits = {e: fit for entries in tables for e in entries if (fit := _closeness(run, e))}
    if fits:
        return [entry for entry, fit in fits.items() if fit == max(fits.values())]
    if run.superseded or run.withdrawn:
        return []
    folder = os.path.dirname(run.path)
    near = [
        entries
        for entries in tables
        if any(os.path.dirname(other.path) == folder for e in entries for other in e.members)
    ]
    empty, rows = _empty_entry(run), []
    for entries in near or tables:
        twins = [
            e
            for e in entries
            if not e.members
            and (e.algorithm, e.settings, e.code) == (empty.algorithm, empty.settings, empty.code)
        ]
        if not twins:
            twins = [_empty_entry(run)]
            entries += twins
        rows += twins
    return rows


def attach(
    runs: Iterable[Unrecorded], tables: Mapping[tuple[str, str], Sequence[list[Entry]]]
) -> None:
    """Add each run to its row's `missing`. `tables` holds rows, by dataset and protocol."""
    alike = defaultdict(list)
    for run in runs:
        standing = run.superseded, run.withdrawn
        alike[_request(run.spec), standing, os.path.dirname(run.path)].append(run)
    for _, own in sorted(alike.items()):
        missing = [
            Missing(
                run.state,
                tuple(sorted(run.spec.test_envs)),
                run.spec.trial_seed,
                run.spec.hparams_seed,
                run.spec.seed,
                run.withdrawn,
            )
            for run in own
        ]
        spec = own[0].spec
        for entry in _rows_for(own[0], tables.get((spec.dataset, spec.protocol), ())):
            entry.missing += missing

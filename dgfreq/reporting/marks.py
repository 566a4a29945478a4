"""The marks that cells carry, and what a benchmark's runs give cause for."""

import os
import string
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from dgfreq.reporting.entries import Entry, Held
from dgfreq.reporting.grouping import BenchmarkRuns
from dgfreq.runs.folder import State
from dgfreq.runs.record import Record


class Mark(NamedTuple):
    """Its place among a cell's marks, its name in CSV and JSON, its sign, and its note."""

    rank: int
    name: str
    sign: str
    text: str


# The notes of these three go on to say whose runs they are.
_LEFT_OUT = {
    State.UNFINISHED: Mark(0, "unfinished", "*", "Left out as unfinished"),
    State.DIVERGED: Mark(1, "diverged", "!", "Left out as diverged"),
    State.DAMAGED: Mark(2, "damaged", "?", "Left out as damaged"),
}
_REMEDIES = {
    State.UNFINISHED: " Finish them with `dgfreq sweep launch`, or drop them with "
    "`dgfreq sweep withdraw --output_dir SWEEP`.",
    State.DAMAGED: " `dgfreq sweep launch --output_dir SWEEP` repairs them.",
}
CHANCE = Mark(3, "chance", "~", "A model is at chance on its own source domains.")
UNEVEN = Mark(4, "uneven", "^", "The domains have different seeds; ± is over those that all have.")
UNEQUAL = Mark(5, "unequal_search", "#", "Unequal searches: not chosen among equally many draws.")
CONFLICT = Mark(
    6, "conflict", "&", "Conflict: runs with the same flags and seeds differ, so each has a row."
)
RESUMED = Mark(7, "resumed", "@", "A run was resumed under other code.")
VOUCHED = Mark(8, "vouched", "=", "A run followed an edit of the code, declared as --same_code.")
# The row's label is its sign.
SUPERSEDED = Mark(9, "superseded", "", "Superseded: a later launch replaced these runs.")
_CAVEAT_RANK = 10
_LISTED = 4


def listed(items: Iterable[str], separator: str = "; ") -> str:
    """The first few items, and a count of the rest."""
    items = list(items)
    if len(items) > _LISTED + 1:
        items[_LISTED:] = [f"and {len(items) - _LISTED} more"]
    return separator.join(items)


def legend(marks: Iterable[Mark]) -> list[str]:
    """A note for each sign."""
    texts = defaultdict(list)
    for mark in sorted(set(marks)):
        texts[mark.sign].append(mark.text)
    return [f"{sign} {listed(notes, ' ')}".lstrip() for sign, notes in texts.items()]


def _caveats(record: Record) -> dict[str, str]:
    caveats = {}
    if record.partial_data:
        caveats["partial_data"] = "The data is not the whole published dataset."
    if record.probe:
        caveats["probe"] = "The test images carry their label on purpose: not generalization."
    return caveats | record.caveats


def _kind(state: State) -> State:
    """A launch tries a failed run again, so it too has yet to finish."""
    return State.UNFINISHED if state is State.FAILED else state


def _left_out_mark(kind: State, entries: Iterable[Entry]) -> Mark:
    counts, remedy = [], ""
    for entry in entries:
        states = Counter(run.state for run in entry.missing if _kind(run.state) is kind)
        if states:
            failed = f", {states[State.FAILED]} failed" if states[State.FAILED] else ""
            counts.append(f"{states.total()} of {entry.label}{failed}")
            if not entry.by_domainbed:
                remedy = _REMEDIES.get(kind, "")
    mark = _LEFT_OUT[kind]
    return mark._replace(text=f"{mark.text}: {listed(counts)}.{remedy}")


def marks_of_runs(group: BenchmarkRuns) -> dict[Entry, dict[Held, set[Mark]]]:
    """For each row, by held-out domains, the marks that its runs bring under any rule."""
    left_out = {kind: _left_out_mark(kind, group.entries) for kind in _LEFT_OUT}
    kinds = sorted({kind for e in group.entries for run in e.runs for kind in _caveats(run.record)})
    letters = string.ascii_lowercase
    signs = {kind: f"({letters[n] if n < len(letters) else n})" for n, kind in enumerate(kinds)}
    result = {}
    for entry in group.entries:
        marks: dict[Held, set[Mark]] = defaultdict(set)
        for missing in entry.missing:
            marks[missing.spec.test_envs].add(left_out[_kind(missing.state)])
        for run in entry.runs:
            record, of_cell = run.record, marks[run.spec.test_envs]
            if record.resumed_from:
                of_cell.add(RESUMED)
            if record.vouched:
                of_cell.add(VOUCHED)
            for kind, text in _caveats(record).items():
                of_cell.add(Mark(_CAVEAT_RANK, kind, signs[kind], text))
        for of_cell in marks.values():
            if entry.repeat:
                of_cell.add(CONFLICT)
            if entry.superseded:
                of_cell.add(SUPERSEDED)
        result[entry] = dict(marks)
    _pass_on_to_derived(result)
    return result


def _pass_on_to_derived(marks: dict[Entry, dict[Held, set[Mark]]]) -> None:
    """A derived run carries the marks of the row that it was made from."""
    folders = {entry: {os.path.basename(run.path) for run in entry.runs} for entry in marks}
    for entry in marks:
        for run in (run for run in entry.runs if run.resolved.derived_from):
            held, members = run.spec.test_envs, set(run.resolved.derived_from)
            for source in (other for other in marks if members <= folders[other]):
                marks[entry][held] |= marks[source][held] - {SUPERSEDED}

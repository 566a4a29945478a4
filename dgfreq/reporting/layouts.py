"""The columns of a benchmark's tables, which follow from the domains that its runs hold out."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dgfreq.protocols import protocol_named
from dgfreq.reporting.entries import Entry, Held
from dgfreq.reporting.grouping import BenchmarkRuns
from dgfreq.reporting.selection import needs_pairs

RESERVED = AVERAGE, VALIDATION, SEEDS, DRAWS = "Avg", "Validation", "Seeds", "Draws"


class Target(NamedTuple):
    """A column: the mean accuracy on `envs` of the runs that hold out `held`."""

    name: str
    held: Held
    envs: tuple[int, ...]


class Layout(NamedTuple):
    """The rows and columns for the runs that hold out some number of domains.

    Attributes:
        what: how the title says so, if that number is more than one.
        planned: for each row, the targets for which it has runs or awaits some.
        whole: the number of targets that a plain "Avg" stands for.
    """

    what: str
    targets: list[Target]
    planned: dict[Entry, tuple[Target, ...]]
    whole: int

    @property
    def holds_out_one(self) -> bool:
        return len(self.targets[0].held) == 1

    def summary_name(self, targets: Sequence[Target]) -> str:
        """The name of the column that sums up these targets."""
        if len(targets) == 1:
            return targets[0].name
        if len(targets) == self.whole:
            return AVERAGE
        return f"{AVERAGE} ({', '.join(target.name for target in targets)})"


def _results_of(entry: Entry, group: BenchmarkRuns) -> set[Held]:
    """A row's held-out sets, without the pairs that only serve leave-one-domain-out selection."""
    if not needs_pairs(protocol_named(group.benchmark.protocol)):
        return entry.held_sets
    alone = {held[0] for held in entry.held_sets if len(held) == 1}
    asked = {run.spec.test_envs for run in entry.runs if run.for_single_source}
    return asked | {held for held in entry.held_sets if len(held) != 2 or alone.isdisjoint(held)}


def column_names(group: BenchmarkRuns) -> list[str]:
    return [f"{n} (domain)" if n in RESERVED else n for n in group.domains]


def _columns(sets: list[Held], group: BenchmarkRuns) -> tuple[str, list[Target], int]:
    names = column_names(group)
    envs = [env for env in range(len(names)) if env not in group.example.record.val_envs]

    def sources(held: Held) -> str:
        return "+".join(names[env] for env in envs if env not in held)

    if len(sets[0]) == 1:
        return "", [Target(names[held[0]], held, held) for held in sets], len(envs)
    if len(sets) == 1:
        targets = [Target(names[env], sets[0], (env,)) for env in sets[0]]
        return f" after training on {sources(sets[0])}", targets, len(targets)
    targets = [Target(f"from {sources(held)}", held, held) for held in reversed(sets)]
    every_set = math.comb(len(envs), len(sets[0]))
    return f", mean of {len(sets[0])} unseen domains", targets, every_set


def layouts_of(group: BenchmarkRuns) -> list[Layout]:
    """A layout for each number of held-out domains with which some run has finished."""
    by_size: dict[int, dict[Entry, set[Held]]] = defaultdict(lambda: defaultdict(set))
    for entry in group.entries:
        for held in _results_of(entry, group):
            by_size[len(held)][entry].add(held)
    layouts = []
    for _, rows in sorted(by_size.items()):
        if any(held in sets for entry, sets in rows.items() for _, held in entry.index):
            what, targets, whole = _columns(sorted(set().union(*rows.values())), group)
            planned = {e: tuple(t for t in targets if t.held in sets) for e, sets in rows.items()}
            layouts.append(Layout(what, targets, planned, whole))
    return layouts

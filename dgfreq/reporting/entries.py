"""A table's row before any selection, and how dgfreq's runs form such rows."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from dgfreq.runs.collect import Run
from dgfreq.runs.folder import State
from dgfreq.runs.record import NEUTRAL
from dgfreq.spec import canonical

# A trial seed, and a number for runs that differ only in `--seed`.
Trial = tuple[int, int]
# The domains that a run holds out, in ascending order.
Held = tuple[int, ...]
# Settings that are shown even if the user left them alone. Rows are compared only if these agree.
ALWAYS_NAMED = ("backbone", "weights", "steps", "precision", "trainer")


@dataclass(eq=False)
class Entry:
    """The runs that differ in nothing but their seeds, held-out domains and draws.

    Attributes:
        settings: the values that they all share.
        overrides: the names of the settings that their commands chose.
        searched: the names of the hyperparameters that were left to the search or set by target.
        members: all of them, whatever their state.
        repeat: from 1, if other runs of the same experiment and seeds gave other results.
        name: what its sweep file calls it.
        shown: the settings that its label names, or would without that name.
        runs: the finished members, without copies.
        index: those, by trial and held-out domains, and then by draw.
        missing: the members that give no result.
    """

    algorithm: str
    settings: dict[str, Any]
    overrides: frozenset[str]
    searched: frozenset[str] = frozenset()
    code: dict[str, str] = field(default_factory=dict)
    superseded: bool = False
    members: list[Run] = field(default_factory=list)
    repeat: int = 0
    name: str = ""
    label: str = ""
    shown: dict[str, Any] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    index: dict[tuple[Trial, Held], dict[int, Run]] = field(default_factory=dict)
    missing: list[Run] = field(default_factory=list)

    @property
    def named(self) -> frozenset[str]:
        """The settings that a reader is told, in the row's label or under the table's title."""
        return self.overrides.union(ALWAYS_NAMED)

    @property
    def by_domainbed(self) -> bool:
        return self.settings.get("trainer") == "DomainBed"

    @property
    def is_provisional(self) -> bool:
        """Only its command is known, and not the settings that this comes to."""
        return any(run.resolved.provisional for run in self.members[:1])

    @functools.cached_property
    def held_sets(self) -> set[Held]:
        """What its runs hold out, or are planned to."""
        planned = {run.spec.test_envs for run in self.missing if not run.withdrawn}
        return planned.union(held for _, held in self.index)


def place_of(run: Run) -> tuple[int, Held, int]:
    """A run's place in its row: the trial seed, the held-out domains and the draw."""
    spec = run.resolved.spec
    return spec.trial_seed, spec.test_envs, spec.hparams_seed


def _entry(members: list[Run], reads: dict[str, str]) -> Entry:
    # Draw 0 may have been launched by the command of another row.
    drawn = [run for run in members if run.spec.hparams_seed]
    typical, first = drawn or members, (drawn or members)[0].resolved
    varying = {*(first.searched if drawn else ()), *first.spec.by_target}
    neutral = {name: value for name, value in NEUTRAL.items() if name not in varying}
    settings = canonical(neutral | first.settings(without=varying)) | reads
    overrides = {name for run in typical for name in run.spec.hparams} | reads.keys()
    if "recipe" in overrides:  # Label the row with the recipe's name, not its values.
        settings["recipe"] = min(str(run.resolved.hparams.get("recipe")) for run in typical)
    if any(run.spec.checkpoint_freq for run in typical):
        overrides.add("checkpoint_freq")
    names = Counter(run.name for run in typical if run.name)
    return Entry(
        algorithm=first.spec.algorithm,
        settings=settings,
        overrides=frozenset(overrides & settings.keys()),
        searched=frozenset(name for run in typical for name in run.resolved.searched) | varying,
        code=first.code,
        superseded=members[0].superseded,
        members=members,
        name=max(sorted(names), key=names.__getitem__, default=""),
    )


def _large_images(run: Run) -> str:
    """Releases store large images differently, so the same files can give other pixels."""
    count = run.record.downscaled_images
    return f"{count} {run.record.downscaling}" if count else "whole"


def _by_reads(members: list[Run]) -> Iterator[Entry]:
    """Runs of one version may have read other contents from a file or variable, or other pixels."""
    found = {read for run in members if not run.record.vouched for read in run.record.reads.items()}
    differing = sorted(k for k, count in Counter(name for name, _ in found).items() if count > 1)
    if len({_large_images(run) for run in members if run.has_records}) > 1:
        differing.append("large images")
    rows, newest = defaultdict(list), max(members, key=lambda run: run.record.format_version)
    for run in members:
        pixels = _large_images(run if run.has_records else newest)
        reads = run.record.reads | {"large images": pixels}
        rows[tuple((name, reads[name]) for name in differing if name in reads)].append(run)
    return (_entry(runs, dict(reads)) for reads, runs in rows.items())


def dgfreq_entries(runs: Iterable[Run]) -> list[Entry]:
    """The rows of dgfreq's runs on one benchmark."""
    rows: dict[tuple[str, bool], list[Run]] = defaultdict(list)
    first_draws = []
    for run in runs:
        if run.spec.hparams_seed:
            rows[run.resolved.row_id, run.superseded].append(run)
        else:
            first_draws.append(run)

    # Draw 0 draws nothing, so one run serves every search that starts from its values.
    offers: dict[Any, list[Run]] = defaultdict(list)
    for searched in {members[0].resolved.searched for members in rows.values()}:
        for run in (run for run in first_draws if set(searched) <= set(run.resolved.searched)):
            if (row := (run.resolved.row_id_in_search(searched), run.superseded)) in rows:
                offers[row, searched, place_of(run), run.spec.seed].append(run)
    taken: set[Run] = set()
    for (row, searched, *_), offered in offers.items():
        # If a search has trained a draw 0 for itself, it keeps that one.
        exact = [run for run in offered if run.resolved.searched == searched]
        chosen = exact if any(run.state is State.DONE for run in exact) else offered
        rows[row] += chosen
        taken.update(chosen)
    for run in (run for run in first_draws if run not in taken):
        rows[run.resolved.row_id, run.superseded].append(run)
    return [entry for members in rows.values() for entry in _by_reads(members)]

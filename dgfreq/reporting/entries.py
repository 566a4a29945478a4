"""A table's row before any selection, and how dgfreq's own runs form such rows."""

import functools
import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from dgfreq.reporting.runs import Run
from dgfreq.runs.record import NEUTRAL, Record
from dgfreq.spec import canonical

# A trial seed, and a number for runs that differ only in `--seed`.
Trial = tuple[int, int]
# The domains that a run holds out, in ascending order.
Held = tuple[int, ...]
# Settings that are shown even if the user left them alone. Rows are compared only if these agree.
ALWAYS_NAMED = ("backbone", "weights", "steps", "precision", "trainer")

encode = msgspec.json.Encoder(order="sorted").encode


class Missing(NamedTuple):
    """A run that gives no result. `state` is as in `Run`."""

    state: str
    held: Held
    trial_seed: int
    draw: int
    seed: int
    withdrawn: bool


@dataclass(eq=False)
class Entry:
    """The runs that differ in nothing but their seeds, held-out domains and draws.

    Attributes:
        settings: the values that they all share.
        overrides: the names of the settings that their commands chose.
        searched: the names of the hyperparameters that were left to the search or set by target.
        members: those that have records, whether finished or not.
        repeat: from 1, if other runs of the same experiment and seeds gave other results.
        name: what its sweep file calls it.
        shown: the settings that its label names, or would without that name.
        runs: the finished members, without copies.
        index: those, by trial and held-out domains, and then by draw.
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
    missing: list[Missing] = field(default_factory=list)

    @property
    def named(self) -> frozenset[str]:
        """The settings that a reader is told, in the row's label or under the table's title."""
        return self.overrides.union(ALWAYS_NAMED)

    @property
    def by_domainbed(self) -> bool:
        return self.settings.get("trainer") == "DomainBed"

    @functools.cached_property
    def held_sets(self) -> set[Held]:
        """What its runs hold out, or are planned to."""
        planned = {missing.held for missing in self.missing if not missing.withdrawn}
        return planned.union(held for _, held in self.index)


def place_of(run: Run) -> tuple[int, Held, int]:
    """A run's place in its row: the trial seed, the held-out domains and the draw."""
    args = run.head.args
    return args.trial_seed, tuple(sorted(args.test_envs)), args.hparams_seed


@functools.cache
def overrides_in(text: str | None) -> dict[str, Any]:
    """The meaning of a command's `--hparams`. The result is shared, and must not be changed."""
    try:
        value = json.loads(text or "{}")
    except json.JSONDecodeError:
        value = None
    return canonical(value) if isinstance(value, dict) else {"hparams": text}


class _RowKey(NamedTuple):
    """Runs of dgfreq's share a row if they share this. `code` and `settings` are JSON."""

    algorithm: str
    code: bytes
    superseded: bool
    searched: tuple[str, ...]
    settings: bytes


@functools.cache
def _respelled(text: bytes) -> bytes:
    return encode(canonical(msgspec.json.decode(text)))


def _fixed_settings(head: Record, searched: Iterable[str]) -> dict[str, Any]:
    settings = head.settings()
    settings["backbone"], settings["weights"] = head.backbone.partition(".")[0], head.weights
    settings["precision"], settings["trainer"] = head.precision, "dgfreq"
    if head.choice:
        settings["choice"] = head.choice
    for name in {*searched, *head.by_target}:
        settings.pop(name, None)
        if name == "backbone":
            del settings["weights"]
    return settings


def _key_of(run: Run, searched: tuple[str, ...]) -> _RowKey:
    head, settings = run.head, _respelled(encode(_fixed_settings(run.head, searched)))
    return _RowKey(head.args.algorithm, encode(head.code), run.superseded, searched, settings)


def _entry(search: _RowKey, members: list[Run]) -> Entry:
    # Draw 0 may have been launched by the command of another row.
    own = [run for run in members if run.head.args.hparams_seed] or members
    settings = NEUTRAL | msgspec.json.decode(search.settings)
    varying = {*search.searched, *own[0].head.by_target}
    settings = {name: value for name, value in settings.items() if name not in varying}
    overrides: set[str] = set()
    for text in {run.head.args.hparams for run in own}:
        overrides.update(overrides_in(text))
    if "recipe" in overrides:  # It is no setting, and is shorter than the defaults that it brings.
        settings["recipe"] = min(str(run.head.hparams.get("recipe")) for run in own)
    if any(run.head.args.checkpoint_freq for run in own):
        overrides.add("checkpoint_freq")
    searched = frozenset(name for run in own for name in run.head.searched) | varying
    names = Counter(run.plan.row_name for run in own if run.plan and run.plan.row_name)
    return Entry(
        search.algorithm,
        settings,
        frozenset(overrides & settings.keys()),
        searched,
        members[0].head.code,
        search.superseded,
        members,
        name=max(sorted(names), key=names.__getitem__, default=""),
    )


def dgfreq_entries(runs: Iterable[Run]) -> list[Entry]:
    """The rows of runs that dgfreq trained on one benchmark."""
    searches: dict[_RowKey, list[Run]] = defaultdict(list)
    first_draws = []
    for run in runs:
        if run.head.args.hparams_seed:
            searches[_key_of(run, tuple(sorted(run.head.searched)))].append(run)
        else:
            first_draws.append(run)

    # Draw 0 draws nothing, so one run serves every search that starts from its values.
    offers: dict[tuple[_RowKey, Any], list[Run]] = defaultdict(list)
    for searched in {search.searched for search in searches}:
        for run in first_draws:
            fits = set(searched) <= set(run.head.searched)
            if fits and (search := _key_of(run, searched)) in searches:
                offers[search, (place_of(run), run.head.args.seed)].append(run)
    taken: set[Run] = set()
    for (search, _), offered in offers.items():
        # Format version 1 trained draw 0 once for each search, and each keeps its own.
        own = [run for run in offered if len(run.head.searched) == len(search.searched)]
        chosen = own if any(run.state == "done" for run in own) else offered
        searches[search] += chosen
        taken.update(chosen)
    for run in first_draws:
        if run not in taken:
            searches[_key_of(run, ())].append(run)
    return [_entry(search, members) for search, members in searches.items()]

"""How runs of DomainBed and its forks form rows.

DomainBed pools all runs of an algorithm, and its records do not say what was searched. We pool
them too, unless the records show that two runs of one draw had different settings.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from dgfreq.reporting.entries import Entry
from dgfreq.runs.collect import Run
from dgfreq.runs.domainbed import LAST_STEP
from dgfreq.runs.folder import State
from dgfreq.runs.resolved import encode
from dgfreq.spec import canonical, overrides_in

# The names under which DomainBed and its forks record the network. No search draws them.
NETWORK = (
    *("backbone", "model", "model_type", "model_name", "arch", "network"),
    *("resnet18", "resnet50_augmix", "vit", "dinov2"),
)
# What forks record about a run's place and seeds, rather than about its experiment.
_BOOKKEEPING = re.compile(
    r"(.*_)?(seed|dir|device|gpus?|gpu_ids?|workers|timestamp|job_?id)|wandb.*|test_envs?"
    r"|((exp|run|unique)_?)?(name|id)|(data|out|output|save|log)_?(path|root)|steps_per_epoch"
)
_BY_TARGET = "by target"


def _differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> set[str]:
    if first == second:
        return set()
    return {name for name in first.keys() | second.keys() if first.get(name) != second.get(name)}


def differ_in_settings(first: Run, second: Run) -> bool:
    names = _differing(first.record.hparams, second.record.hparams)
    return not all(map(_BOOKKEEPING.fullmatch, names))


def _plain(value: Any) -> Any:
    """A value that can be put in a set."""
    return encode(value) if isinstance(value, list | dict) else value


def _draw_of(run: Run) -> tuple[int, int]:
    """Runs with the same draw get the same hyperparameters. Draw 0 is the same in all trials."""
    args = run.record.args
    return args.hparams_seed, args.trial_seed if args.hparams_seed else 0


def _is_drawn(name: str, draws: Collection[Sequence[Mapping[str, Any]]]) -> bool:
    """Whether a setting has more values in all than it has in any one draw."""
    largest_draw, most = max(map(len, draws)), 0
    seen: set[Any] = set()
    for draw in draws:
        values = {_plain(settings.get(name)) for settings in draw}
        most = max(most, len(values))
        seen |= values
        if len(seen) > largest_draw:
            return True
    return len(seen) > most


def _follows_the_target(name: str, runs: Iterable[Run]) -> bool:
    values = {(run.spec.test_envs, _plain(run.record.hparams.get(name))) for run in runs}
    return len(values) == len({held for held, _ in values})


def _varied(runs: Sequence[Run]) -> tuple[list[str], list[str]]:
    """The settings that set rows apart, and those that only follow the held-out domains."""
    by_draw: dict[Any, list[dict[str, Any]]] = defaultdict(list)
    first_with_target: dict[Any, dict[str, Any]] = {}
    within_a_target: set[str] = set()
    across_targets: set[str] = set()
    for run in runs:
        settings, draw = run.record.hparams, _draw_of(run)
        by_draw[draw].append(settings)
        first = first_with_target.setdefault((draw, run.spec.test_envs), settings)
        within_a_target |= _differing(first, settings)
        if first is settings and not across_targets.issuperset(settings):
            across_targets |= _differing(by_draw[draw][0], settings)
    fixed = {
        name
        for name in within_a_target | across_targets
        if not _BOOKKEEPING.fullmatch(name) and not _is_drawn(name, by_draw.values())
    }
    by_target = (name for name in fixed - within_a_target if _follows_the_target(name, runs))
    return sorted(fixed & within_a_target), sorted(by_target)


def _entry(
    members: list[Run], steps: int | None, splitting: Iterable[str], by_target: Iterable[str]
) -> Entry:
    args, first = members[0].record.args, members[0].record.hparams
    shared = {name: value for name, value in first.items() if not _BOOKKEEPING.fullmatch(name)}
    for other in (run.record.hparams for run in members):
        if not shared.items() <= other.items():
            shared = {name: value for name, value in shared.items() if other.get(name) == value}
    # Without draw 0, a value that all share may still have been drawn.
    has_defaults = any(not run.spec.hparams_seed for run in members)
    free = first.keys() - shared.keys() if has_defaults else first.keys()

    chosen = {name: first[name] for name in NETWORK if first.get(name)}
    chosen |= {name: first.get(name) for name in splitting}
    chosen |= {name: _BY_TARGET for name in by_target if name not in shared}
    chosen |= overrides_in(args.hparams)
    if args.checkpoint_freq:
        chosen["checkpoint_freq"] = args.checkpoint_freq
    if args.task != "domain_generalization":
        chosen["task"] = args.task
    settings = canonical(shared | chosen) | {"steps": steps, "trainer": "DomainBed"}
    searched = frozenset(free - chosen.keys())
    return Entry(args.algorithm, settings, frozenset(chosen), searched, members=members)


def _default_steps(runs: Iterable[Run]) -> int | None:
    """DomainBed's default length, if that is what the runs without `--steps` took."""
    ends = {run.results.steps[-1] for run in runs if run.state is State.DONE and not run.spec.steps}
    return LAST_STEP + 1 if ends == {LAST_STEP} else None


def domainbed_entries(runs: Sequence[Run]) -> list[Entry]:
    """The rows of runs that DomainBed or a fork trained on one benchmark."""
    commands: dict[tuple[bytes, int | None], list[Run]] = defaultdict(list)
    default_steps = _default_steps(runs)
    for run in runs:
        args, settings = run.record.args, run.record.hparams
        network = [settings.get(name) or None for name in NETWORK]
        flags = args.algorithm, args.checkpoint_freq, args.task, overrides_in(args.hparams)
        commands[encode((flags, network)), args.steps or default_steps].append(run)
    entries = []
    for (_, steps), alike in commands.items():
        splitting, by_target = _varied(alike)
        variants: dict[Any, list[Run]] = defaultdict(list)
        for run in alike:
            variants[tuple(_plain(run.record.hparams.get(name)) for name in splitting)].append(run)
        entries += [_entry(members, steps, splitting, by_target) for members in variants.values()]
    return entries

"""`sweep best`: the winning hyperparameters of a sweep, as a sweep file."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import tomli_w

from dgfreq.errors import UserError
from dgfreq.reporting.entries import Entry, overrides_in
from dgfreq.reporting.grouping import Group, group_runs
from dgfreq.reporting.reported import reported_picks
from dgfreq.reporting.runs import collect
from dgfreq.reporting.selection import Pick
from dgfreq.runs.folder import RunFolder
from dgfreq.spec import target_name
from dgfreq.sweeps.manifest import read_plan

_HEADING = """\
# For each row and target, the hyperparameters with the best source validation among all draws and
# seeds. Each target has its own, since the other targets' runs were validated on it.
"""


def _winners(group: Group) -> dict[Entry, dict[str, Pick]]:
    """The best pick by row and target. No file can launch averages or DomainBed's runs."""
    winners: dict[Entry, dict[str, Pick]] = defaultdict(dict)
    for entry, pick in reported_picks(group):
        if not (entry.by_domainbed or pick.run.head.members):
            target = target_name(group.domains, pick.run.head.args.test_envs)
            if pick.score >= winners[entry].get(target, pick).score:
                winners[entry][target] = pick
    return winners


def _variant(entry: Entry, picks: dict[str, Pick]) -> dict[str, Any]:
    head = next(iter(picks.values())).run.head
    variant: dict[str, Any] = {"name": entry.name} if entry.name else {}
    variant["datasets"] = [head.args.dataset]
    # Draw 0 may have been launched by the command of another row.
    asked = overrides_in(
        max(entry.runs, key=lambda run: run.head.args.hparams_seed).head.args.hparams
    )
    searched = entry.searched - entry.overrides
    variant |= {name: value for name, value in asked.items() if name not in searched}
    for target, pick in picks.items():
        if target in variant:
            raise UserError(f"The domain {target} has the name of a setting. Rename its folder.")
        variant[target] = {name: pick.run.head.hparams[name] for name in sorted(searched)}
    return variant


def _flags(group: Group, pick: Pick) -> dict[str, Any]:
    """What a sweep file says once for all its runs."""
    head, info = pick.run.head, RunFolder(pick.run.path).read_info()
    return {
        "protocol": head.protocol,
        "steps": head.args.steps,
        "checkpoint_freq": head.args.checkpoint_freq,
        "holdout_fraction": info.spec.holdout_fraction if info else None,
        "single_source": len(head.args.test_envs) == len(group.domains) - 1 > 1,
    }


def best_as_sweep_file(root: Path, beside: Path) -> str:
    """The file's text. Its plugins' paths are relative to the folder `beside`."""
    variants: dict[str, list[dict[str, Any]]] = defaultdict(list)
    flags: dict[str, set[Any]] = defaultdict(set)
    datasets, trials, warnings = {}, 1, ""
    for group in group_runs(collect([root]))[0]:
        for entry, picks in _winners(group).items():
            variants[entry.algorithm].append(_variant(entry, picks))
            datasets[group.benchmark.dataset] = True
            trials = max(trials, len({trial for trial, _ in entry.index}))
            for pick in picks.values():
                for name, value in _flags(group, pick).items():
                    flags[name].add(value)
            if any(missing.state != "diverged" for missing in entry.missing):
                warnings = "# The sweep had unfinished runs, which might have won.\n"
    if not variants:
        raise UserError(f"{root} has no finished run that dgfreq has trained.")
    if varied := [name for name, values in flags.items() if len(values) > 1]:
        raise UserError(
            f"The runs in {root} differ in {varied[0]}, of which a sweep file has only one. "
            "`dgfreq leaderboard --tables choices` lists their winners."
        )
    sweep: dict[str, Any] = {"datasets": list(datasets), "algorithms": list(variants)}
    sweep |= {name: value for name, (value,) in flags.items() if value}
    sweep |= {"n_hparams": 1, "n_trials": trials}
    plugins = dict.fromkeys(plugin for own in read_plan(root).plugins.values() for plugin in own)
    if plugins:
        sweep["plugins"] = [os.path.relpath(p, beside) if p.endswith(".py") else p for p in plugins]
    return _HEADING + warnings + tomli_w.dumps(sweep | {"variants": variants})

"""`sweep best`: the winning hyperparameters of a sweep, as a sweep file."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import tomli_w

from dgfreq.errors import UserError
from dgfreq.reporting.entries import Entry
from dgfreq.reporting.grouping import BenchmarkRuns, group_runs
from dgfreq.reporting.selected import reported_picks
from dgfreq.reporting.selection import Pick
from dgfreq.runs.collect import Run, collect
from dgfreq.runs.folder import RunFolder, State
from dgfreq.runs.manifest import read_manifest
from dgfreq.spec import target_name

_HEADING = """\
# For each row and target, the hyperparameters with the best source validation among all draws and
# seeds. Each target has its own, since the other targets' runs were validated on it.
"""


def _winners(group: BenchmarkRuns) -> dict[Entry, dict[str, Pick]]:
    """The best pick by row and target. No file can launch averages or DomainBed's runs."""
    winners: dict[Entry, dict[str, Pick]] = defaultdict(dict)
    for entry, pick in reported_picks(group):
        if not (entry.by_domainbed or pick.run.resolved.derived_from):
            target = target_name(group.domains, pick.run.spec.test_envs)
            if pick.score >= winners[entry].get(target, pick).score:
                winners[entry][target] = pick
    return winners


def _variant(entry: Entry, picks: dict[str, Pick]) -> dict[str, Any]:
    record = next(iter(picks.values())).run.record
    variant: dict[str, Any] = {"name": entry.name} if entry.name else {}
    variant["datasets"] = [record.args.dataset]
    # Draw 0 may have been launched by the command of another row.
    asked = max(entry.runs, key=lambda run: run.spec.hparams_seed).spec.hparams
    searched = entry.searched - entry.overrides
    variant |= {name: value for name, value in asked.items() if name not in searched}
    for target, pick in picks.items():
        if target in variant:
            raise UserError(f"The domain {target} has the name of a setting. Rename its folder.")
        variant[target] = {name: pick.run.record.hparams[name] for name in sorted(searched)}
    return variant


def _flags(group: BenchmarkRuns, pick: Pick) -> dict[str, Any]:
    """What a sweep file says once for all its runs."""
    record, info = pick.run.record, RunFolder(pick.run.path).read_info()
    others = len(group.domains) - len(record.val_envs) - 1
    return {
        "protocol": record.protocol,
        "steps": record.args.steps,
        "checkpoint_freq": record.args.checkpoint_freq,
        "holdout_fraction": info.spec.holdout_fraction if info else None,
        "val_envs": record.val_envs or None,
        "single_source": len(record.args.test_envs) == others > 1,
    }


def best_as_sweep_file(root: Path, beside: Path) -> str:
    """The file's text. Its plugins' paths are relative to the folder `beside`."""
    variants: dict[str, list[dict[str, Any]]] = defaultdict(list)
    flags: dict[str, set[Any]] = defaultdict(set)
    datasets, trials, warnings, runs = {}, 1, "", list[Run]()
    for group in group_runs(collect([root]).runs)[0]:
        for entry, picks in _winners(group).items():
            variants[entry.algorithm].append(_variant(entry, picks))
            datasets[group.benchmark.dataset] = True
            trials = max(trials, len({trial for trial, _ in entry.index}))
            runs += (pick.run for pick in picks.values())
            for pick in picks.values():
                for name, value in _flags(group, pick).items():
                    flags[name].add(value)
            if any(missing.state is not State.DIVERGED for missing in entry.missing):
                warnings = "# The sweep had unfinished runs, which might have won.\n"
    if not variants:
        raise UserError(f"{root} has no finished run that dgfreq has trained.")
    flags["precision"] = {run.record.precision for run in runs}
    if len(flags["precision"]) > 1 and all(run.record.args.precision == "auto" for run in runs):
        del flags["precision"]  # Some methods need float32, and `auto` gives it to them.
    if varied := [name for name, values in flags.items() if len(values) > 1]:
        raise UserError(
            f"The runs in {root} differ in {varied[0]}, of which a sweep file has only one. "
            "`dgfreq leaderboard --tables choices` lists their winners."
        )
    sweep: dict[str, Any] = {"datasets": list(datasets), "algorithms": list(variants)}
    sweep |= {name: value for name, (value,) in flags.items() if value}
    sweep |= {"n_hparams": 1, "n_trials": trials}
    plugins = dict.fromkeys(
        p for launch in read_manifest(root).launches for p in launch.site.plugins
    )
    if plugins:
        sweep["plugins"] = [os.path.relpath(p, beside) if p.endswith(".py") else p for p in plugins]
    return _HEADING + warnings + tomli_w.dumps(sweep | {"variants": variants})

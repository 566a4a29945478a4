"""Accuracy against each hyperparameter that a sweep varies."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic, Sweeps
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting import style
from dgfreq.reporting.entries import Entry
from dgfreq.reporting.grouping import BenchmarkRuns, dataset_names, group_runs
from dgfreq.reporting.labels import describe, show, title_of
from dgfreq.reporting.records_by_step import about_run
from dgfreq.reporting.selected import reported_picks
from dgfreq.reporting.selection import Pick, saved_pick
from dgfreq.reporting.sheet import Sheet, wrapped
from dgfreq.runs.collect import collect, distinct_names
from dgfreq.runs.resolved import encode

_SCORES = {"target_acc": "Target accuracy (%)", "val_acc": "Source validation (%)"}


def _scores(pick: Pick) -> dict[str, float]:
    validation = float(pick.run.results.validation[pick.at])
    return {"val_acc": validation, "target_acc": pick.accuracy(pick.run.spec.test_envs)}


def _varied(values: list[Any]) -> bool:
    return len(set(map(encode, values))) > 1


def _between_rows(dataset: str, group: BenchmarkRuns) -> Iterator[dict[str, Any]]:
    """The table's own numbers, for each line of rows that differ in one setting alone."""
    picks: dict[Entry, list[Pick]] = defaultdict(list)
    for entry, pick in reported_picks(group):
        picks[entry].append(pick)
    for name in sorted({name for entry in picks for name in entry.overrides}):
        lines = defaultdict(list)
        for entry in (entry for entry in picks if name in entry.settings):
            # Whatever else was chosen must be equal. What merely follows from `name` may differ.
            alike = [e for e in picks if title_of(e, False) == title_of(entry, False)]
            others = {k for e in alike for k in e.shown.keys() | e.overrides} - {name}
            others -= {"weights"} if name == "backbone" else set()
            varied = [k for k in sorted(others) if _varied([e.settings.get(k) for e in alike])]
            settings = describe({key: entry.settings.get(key, "searched") for key in varied})
            label = title_of(entry, False) + (f" ({settings})" if settings else "")
            lines[label, encode(entry.code), entry.repeat].append(entry)
        for (label, *_), entries in lines.items():
            for entry in entries if _varied([e.settings[name] for e in entries]) else ():
                about = {"algorithm": label, "varied_by": "rows", "hyperparameter": name}
                about["value"] = entry.settings[name]
                for pick in picks[entry]:
                    yield about_run(dataset, group, entry, pick.run) | about | _scores(pick)


def _within_searches(dataset: str, group: BenchmarkRuns) -> Iterator[dict[str, Any]]:
    """Every draw, at its own selected checkpoint."""
    reported = defaultdict(set)
    for entry, pick in reported_picks(group):
        reported[entry].add(pick.run.spec.test_envs)
    for entry, targets in reported.items():
        runs = [run for run in entry.runs if run.spec.test_envs in targets]
        if len({run.spec.hparams_seed for run in runs}) == 1:
            continue
        hparams = [run.record.hparams for run in runs]
        names = [k for k in sorted(hparams[0]) if _varied([drawn.get(k) for drawn in hparams])]
        for run in runs:
            row = about_run(dataset, group, entry, run) | {"varied_by": "search"}
            scores = _scores(saved_pick(run))
            for name in (name for name in names if name not in run.record.by_target):
                yield row | {"hyperparameter": name, "value": run.record.hparams.get(name)} | scores


def _over_targets(table: pd.DataFrame) -> pd.DataFrame:
    """A point for each value and seed: the mean over the targets, if all of them have finished."""
    keys = ["algorithm", "value", "trial"]
    if table["varied_by"].iloc[0] == "search":
        keys.append("draw")
    points = table.groupby(keys, sort=False).agg(
        **{name: (name, "mean") for name in _SCORES}, targets=("target", "nunique")
    )
    wanted = table.groupby("algorithm")["target"].nunique()
    points = points.reset_index()
    return points[points["targets"] == points["algorithm"].map(wanted)]


def _places(panel: Any, values: pd.Series) -> pd.Series:
    """Where the values lie on the panel's axis, which is made to suit them."""
    numbers = pd.to_numeric(values, errors="coerce")
    if numbers.isna().any():
        names = sorted(values.unique())
        panel.set_xticks(range(len(names)), [wrapped(name, 30 // len(names)) for name in names])
        panel.set_xlim(-0.5, len(names) - 0.5)
        return values.map(names.index)
    positive, distinct = numbers[numbers > 0], sorted(numbers.unique())
    if numbers.min() >= 0 and len(positive) and positive.max() >= 10 * positive.min():
        # With 0 among the values, the axis is linear up to the least of the others.
        linear = {"linthresh": positive.min(), "linscale": 0.5} if numbers.min() == 0 else {}
        panel.set_xscale("symlog" if linear else "log", **linear)
        panel.minorticks_off()
        panel.xaxis.set_major_formatter("{x:g}")
        ticks = np.geomspace(positive.min(), positive.max(), 3)
        if len(distinct) > 5:
            distinct = [*([0] if linear else []), *(float(f"{tick:.1g}") for tick in ticks)]
    if len(distinct) <= 5:
        panel.set_xticks(distinct, [f"{value:.3g}" for value in distinct])
    return numbers


@DIAGNOSTICS.register
class Sensitivity(Diagnostic):
    NAME, TITLE, OF = "sensitivity", "Sensitivity to hyperparameters", "records"
    NEEDS = "finished runs that vary a hyperparameter, by a [grid] or by --n_hparams 2 or more"

    def measure(self, sweeps: Sweeps) -> pd.DataFrame | None:
        groups, rows = group_runs(collect(sweeps.folders).runs)[0], []
        for dataset, group in zip(dataset_names(groups), groups, strict=True):
            rows += [*_between_rows(dataset, group), *_within_searches(dataset, group)]
        if not rows:
            return None
        table = pd.DataFrame([row | {"value": show(row["value"])} for row in rows])
        return table.assign(run=table["run"].map(distinct_names(set(table["run"]))))

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet | str:
        sheet, drawn = Sheet(), []
        table = table.astype({"value": str})
        for (by, name), rows in table.groupby(["varied_by", "hyperparameter"]):
            points = _over_targets(rows)
            drawn += points["algorithm"].tolist()
            for key, unit in ((k, unit) for k, unit in _SCORES.items() if points[k].notna().any()):
                panel = sheet.panel("Random search" if by == "search" else "", str(name), unit)
                points = points.assign(x=_places(panel, points["value"]))
                if by == "rows":
                    panels.seed_lines(sheet, panel, points, "x", key, colours, 100)
                    continue
                for label, draws in points.groupby("algorithm", sort=False):
                    look = style.look(label, colours)
                    panel.scatter(draws["x"], 100 * draws[key], 12, alpha=0.7, lw=0, **look)
                sheet.note("In a random search each point is a draw, whose other values vary too.")
        sheet.name_colours(drawn, colours)
        return sheet if sheet.panels else "No value has finished on all targets yet."

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "How much do the settings matter? This is the accuracy, averaged over the targets, "
            "against each hyperparameter that the sweep varies. Choose values by source "
            "validation: a choice by the target is no generalization result."
        )

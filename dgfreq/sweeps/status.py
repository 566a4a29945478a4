"""`sweep status`: counts, progress, time left, and failures by cause."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from dgfreq.runs.damage import results_damage, resume_damage
from dgfreq.runs.folder import Failure, RunFolder, State
from dgfreq.runs.manifest import Manifest, launched_manifest
from dgfreq.runs.resolved import ResolvedRun
from dgfreq.tasks.dispatch import unknown_advice
from dgfreq.tasks.failures import failure_text, failures, wait_text, waits
from dgfreq.tasks.state import STATES, Survey, survey
from dgfreq.tasks.time_left import Effort, seconds_left, time_left, time_left_text

_TIMED_PER_GROUP = 20


class _Kind(msgspec.Struct, gc=False):
    dataset: str
    algorithm: str


class _BriefRun(msgspec.Struct, gc=False):
    spec: _Kind
    derived_from: tuple[str, ...] = ()


class _Overview(Manifest, kw_only=True):
    """Decodes only what `status` needs of each run, which halves its time on a large sweep."""

    runs: dict[str, _BriefRun] = {}  # type: ignore[assignment]


def survey_runs(root: Path, names: Iterable[str], thorough: bool = False) -> Survey:
    """`survey`, which also looks into the files. `thorough` reads every finished run's records."""
    state, prefix = survey(root, names), f"{root}{os.sep}"
    causes = {
        name: results_damage(prefix + name, trusted_until=0 if thorough else time)
        for name, time in state.finished_at.items()
    }
    for name in state.having(State.STOPPED, State.FAILED):
        if os.path.isdir(prefix + name):
            causes[name] = resume_damage(RunFolder(prefix + name))
    for name, cause in causes.items():
        if cause:
            state.states[name], state.failures[name] = State.DAMAGED, Failure("damaged", cause)
    return state


def _group(run: ResolvedRun) -> tuple[str, str]:
    return run.spec.dataset, run.spec.algorithm


def _finished_sample(state: Survey, runs: Mapping[str, ResolvedRun]) -> list[str]:
    """A few finished runs of each group, by which the others are timed."""
    finished = defaultdict(list)
    for name in state.having(State.DONE):
        finished[_group(runs[name])].append(name)
    return [name for alike in finished.values() for name in alike[-_TIMED_PER_GROUP:]]


def _efforts(state: Survey, runs: Mapping[str, ResolvedRun], names: list[str]) -> dict[str, Effort]:
    """The efforts of these runs. A finished one without a report of its time is left out."""
    started = set(os.listdir(state.root)) if names and state.root.is_dir() else set()
    efforts = {}
    for name in names:
        group, now = _group(runs[name]), state.states[name]
        is_usable = name in started and now != State.DAMAGED
        if is_usable and (report := RunFolder(state.root / name).read_progress()):
            share = 1 if now == State.DONE else report.step / report.steps
            efforts[name] = Effort(group, report.seconds, share)
        elif now != State.DONE:
            efforts[name] = Effort(group)
    return efforts


def estimate(state: Survey, runs: Mapping[str, ResolvedRun], names: Collection[str]) -> str:
    """A sentence on the time that these runs will take, if earlier ones of their group tell."""
    earlier = [*_finished_sample(state, runs), *state.having(State.RUNNING)]
    left = seconds_left(_efforts(state, runs, [*names, *earlier]))
    if not (known := [left[name] for name in names if name in left]):
        return ""
    which = "They" if len(known) == len(names) else f"{len(known)} of them"
    hours = sum(known) / 3600
    time = f"{hours:,.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"
    return f"{which} will take about {time} on one GPU or core like those of the earlier runs."


def _progress(state: Survey, runs: Mapping[str, ResolvedRun]) -> dict[str, Any]:
    """The share of all runs' steps that is done, and the time left for the launched ones."""
    launched = _efforts(state, runs, state.having(State.RUNNING, State.QUEUED))
    idle = _efforts(state, runs, state.having(State.STOPPED, State.FAILED))
    done = len(state.having(State.DONE)) + sum(e.share for e in (launched | idle).values())
    seconds, untimed = 0.0, 0
    if running := state.having(State.RUNNING):
        finished = _efforts(state, runs, _finished_sample(state, runs))
        seconds, untimed = time_left(launched | finished, len(running))
    share = done / len(runs) if runs else 1.0
    return {"progress": share, "seconds_left": seconds or None, "untimed": untimed}


def status(root: Path, names: Collection[str] | None = None) -> dict[str, Any]:
    """The report on the runs that the sweep still wants, or only on those of `names`."""
    manifest = launched_manifest(root, _Overview)
    runs = manifest.planned() if names is None else {name: manifest.runs[name] for name in names}
    state = survey_runs(root, runs)
    counts = Counter(state.states.values())
    return {
        "runs": len(runs),
        "counts": {name: counts[name] for name in STATES},
        "superseded": len(manifest.superseded),
        "withdrawn": len(manifest.withdrawn - manifest.superseded),
        **_progress(state, runs),
        "failures": failures(state),
        "waiting": waits(state),
        "problem": unknown_advice(state) if counts[State.UNKNOWN] else None,
    }


def status_text(report: dict[str, Any]) -> str:
    counts = ", ".join(f"{count} {name}" for name, count in report["counts"].items() if count)
    lines = [
        f"{report['runs']} runs: {counts or 'none is planned'}.",
        f"Progress: {report['progress']:.1%}.",
    ]
    if report["seconds_left"] is not None:
        left = time_left_text(report["seconds_left"], report["untimed"])
        lines[-1] += f" {left.capitalize()} at this pace."
    if others := [f"{report[k]} {k}" for k in ("superseded", "withdrawn") if report[k]]:
        lines.append(f"Not counted: {' and '.join(others)}.")
    lines.append(wait_text(report["waiting"]))
    if report["counts"][State.TODO]:
        lines.append("No launch has started those that are todo. Launch again, or withdraw them.")
    if report["problem"]:
        lines.append(f"Some states are unknown. {report['problem']}")
    return "\n".join(filter(None, [*lines, failure_text(report["failures"])]))

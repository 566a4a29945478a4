"""`sweep status`: counts, progress, time left, and failures by cause."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec

from dgfreq.runs.damage import results_damage, resume_damage
from dgfreq.runs.folder import Failure, Progress, RunFolder, State
from dgfreq.runs.manifest import Manifest, launched_manifest
from dgfreq.runs.resolved import ResolvedRun
from dgfreq.tasks.dispatch import unknown_advice
from dgfreq.tasks.failures import failure_text, failures, wait_text, waits
from dgfreq.tasks.state import STATES, Survey, survey

_TIMED_PER_KIND = 5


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


def _progress(state: Survey, runs: Mapping[str, ResolvedRun]) -> tuple[float, float | None]:
    """The share of all runs' steps that is done, and the seconds left at the present pace."""
    reports = _reports(
        state.root, state.having(State.RUNNING, State.QUEUED, State.STOPPED, State.FAILED)
    )
    shares = {name: report.step / report.steps for name, report in reports.items()}
    share = (len(state.having(State.DONE)) + sum(shares.values())) / len(runs) if runs else 1.0
    if not (running := state.having(State.RUNNING)):
        return share, None
    usual = _usual_seconds(state, runs, reports)
    if not usual:
        return share, None
    overall = sum(usual.values()) / len(usual)
    left = sum(
        usual.get(_kind(runs[name]), overall) * (1 - shares.get(name, 0))
        for name in state.having(State.RUNNING, State.QUEUED)
    )
    return share, left / len(running)


def estimate(state: Survey, runs: Mapping[str, ResolvedRun], names: Collection[str]) -> str:
    """A sentence on the time that these runs will take, if earlier ones of their kind tell."""
    usual = _usual_seconds(
        state, runs, _reports(state.root, state.having(State.RUNNING, State.STOPPED))
    )
    if not (known := [usual[kind] for name in names if (kind := _kind(runs[name])) in usual]):
        return ""
    which = "They" if len(known) == len(names) else f"{len(known)} of them"
    hours = sum(known) / 3600
    time = f"{hours:,.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"
    return f"{which} will take about {time} on one GPU or core like those of the earlier runs."


def _kind(run: ResolvedRun) -> tuple[str, str]:
    return run.spec.dataset, run.spec.algorithm


def _reports(root: Path, names: list[str]) -> dict[str, Progress]:
    """The progress of those runs that have taken a step."""
    started = set(os.listdir(root)) if names else set()
    reports = {name: RunFolder(root / name).read_progress() for name in names if name in started}
    return {name: report for name, report in reports.items() if report and report.step}


def _usual_seconds(
    state: Survey, runs: Mapping[str, ResolvedRun], unfinished: dict[str, Progress]
) -> dict[tuple[str, str], float]:
    """How long a whole run of each kind takes, by the unfinished ones and a few finished ones."""
    from statistics import median

    done = defaultdict(list)
    for name in state.having(State.DONE):
        done[_kind(runs[name])].append(name)
    timed = [name for names in done.values() for name in names[:_TIMED_PER_KIND]]
    durations = defaultdict(list)
    for name, report in (unfinished | _reports(state.root, timed)).items():
        durations[_kind(runs[name])].append(report.seconds * report.steps / report.step)
    return {kind: median(times) for kind, times in durations.items()}


def status(root: Path, names: Collection[str] | None = None) -> dict[str, Any]:
    """The report on the runs that the sweep still wants, or only on those of `names`."""
    manifest = launched_manifest(root, _Overview)
    runs = manifest.planned() if names is None else {name: manifest.runs[name] for name in names}
    state = survey_runs(root, runs)
    counts, (share, seconds) = Counter(state.states.values()), _progress(state, runs)
    return {
        "runs": len(runs),
        "counts": {name: counts[name] for name in STATES},
        "superseded": len(manifest.superseded),
        "withdrawn": len(manifest.withdrawn - manifest.superseded),
        "progress": share,
        "seconds_left": seconds,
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
        lines[-1] += f" About {timedelta(seconds=round(report['seconds_left']))} left at this pace."
    if others := [f"{report[k]} {k}" for k in ("superseded", "withdrawn") if report[k]]:
        lines.append(f"Not counted: {' and '.join(others)}.")
    lines.append(wait_text(report["waiting"]))
    if report["counts"][State.TODO]:
        lines.append("No launch has started those that are todo. Launch again, or withdraw them.")
    if report["problem"]:
        lines.append(f"Some states are unknown. {report['problem']}")
    return "\n".join(filter(None, [*lines, failure_text(report["failures"])]))

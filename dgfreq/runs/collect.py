"""Finding the runs below some folders, and telling the finished from the rest."""

import itertools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from dgfreq.errors import DamagedFile, UserError, counted
from dgfreq.files import digest, is_system_file
from dgfreq.runs import domainbed, migrate
from dgfreq.runs.damage import resume_damage
from dgfreq.runs.folder import RunFolder, State
from dgfreq.runs.manifest import Manifest, read_manifest
from dgfreq.runs.record import Record
from dgfreq.runs.resolved import ResolvedRun
from dgfreq.runs.results_file import NO_RESULTS, Parsed, Results, parse
from dgfreq.spec import RunSpec


@dataclass(eq=False, slots=True)
class Run:
    """A run in a folder, whether it is planned, running, finished or derived from others.

    Attributes:
        resolved: what its records say that it is or, until it has some, its plan.
        name: what its sweep file calls its row.
        position: its place in its sweep's plan. Runs without one come last.
        superseded: a later launch replaced it.
        withdrawn: its sweep no longer waits for it.
        for_single_source: `--single_source` asked for it.
        overwritten: a later command was run in its folder, so the checkpoints are not its own.
    """

    path: str
    resolved: ResolvedRun
    results: Results
    state: State = State.DONE
    name: str = ""
    position: float = math.inf
    superseded: bool = False
    withdrawn: bool = False
    for_single_source: bool = False
    overwritten: bool = False

    @property
    def spec(self) -> RunSpec:
        return self.resolved.spec

    @property
    def record(self) -> Record:
        """Its last record."""
        return self.results.record

    @property
    def has_records(self) -> bool:
        return self.results is not NO_RESULTS

    @property
    def by_domainbed(self) -> bool:
        return self.resolved.trainer == "DomainBed"

    @property
    def select_by(self) -> str:
        if self.has_records:
            return self.record.select_by
        return self.resolved.hparams.get("select_by", "accuracy")

    def outcome(self) -> bytes:
        """Equal for copies of a run."""
        results = self.results
        return results.steps.tobytes() + results.inside.tobytes() + results.outside.tobytes()

    def digest(self) -> str:
        """Identifies the run and its results, wherever its folder is."""
        record, args = self.record, self.record.args
        what = args.dataset, record.dataset_fingerprint, args.algorithm, record.hparams, record.code
        return digest(what, args.test_envs, args.trial_seed, args.seed, self.outcome())


@dataclass
class Collection:
    """The runs that have finished or are waited for, and notes on what could not be read."""

    runs: list[Run]
    notes: list[str]

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.state is State.DONE]


def distinct_names(paths: Iterable[str]) -> dict[str, str]:
    """For each run's folder, as many of the last parts of its path as tell all of them apart."""
    parts = {path: path.split(os.sep) for path in paths}
    for count in itertools.count(1):
        names = {path: os.sep.join(split[-count:]) for path, split in parts.items()}
        if len(set(names.values())) == len(names):
            break
    return names


def _last_step(run: Run) -> int:
    return int(run.results.steps[-1])


def _state_without_result(path: str, done: bool) -> State:
    """As `sweep status` has it, with UNFINISHED for every state that may still end well."""
    if done:
        return State.DAMAGED
    if not os.path.isdir(path):
        return State.UNFINISHED
    failure = RunFolder(path).read_failure()
    if failure and failure.kind == "diverged":
        return State.DIVERGED
    if resume_damage(RunFolder(path)):
        return State.DAMAGED
    return State.FAILED if failure else State.UNFINISHED


def _started_as(path: str) -> ResolvedRun | None:
    """A run that is in no sweep's plan."""
    try:
        return RunFolder(path).read_info()
    except DamagedFile:  # Other tools write a `run.json` too.
        return None


def _subfolders(folder: str) -> set[str]:
    with os.scandir(folder) as found:
        return {entry.name for entry in found if entry.is_dir()}


class _Walk:
    """A walk through folders."""

    def __init__(self, keeps_lines: bool) -> None:
        self.keeps_lines = keeps_lines
        self.runs: list[Run] = []
        # By what is wrong, the places. Each kind of problem becomes one note.
        self.problems: dict[str, list[str]] = defaultdict(list)
        # DomainBed's runs that no `done` file vouches for.
        self.unmarked: list[Run] = []
        self.positions: dict[str, int] = {}
        self.read_already: set[str] = set()
        self.walked_already: set[str] = set()

    def walk(self, folder: str) -> None:
        """Read the runs below a folder."""
        if folder in self.walked_already:
            return
        self.walked_already.add(folder)
        manifest = read_manifest(Path(folder))
        names = {name for name in _subfolders(folder) if not is_system_file(name)}
        self.positions |= {os.path.join(folder, k): n for n, k in enumerate(manifest.runs)}
        for name in sorted(names | manifest.runs.keys()):
            path = os.path.join(folder, name)
            is_link = name not in manifest.runs and os.path.islink(path)
            if is_link and os.path.dirname(os.path.realpath(path)) == folder:
                continue  # Another name for a folder that is read anyway.
            try:
                self.read(path, name, manifest)
                if name not in manifest.runs and _subfolders(path):
                    target = os.path.realpath(path)
                    if not Path(folder).is_relative_to(target):  # A link may lead back up.
                        self.walk(target)
            except PermissionError:
                self.problems["Left out, as you may not read it"].append(path)

    def read(self, path: str, name: str, manifest: Manifest) -> None:
        """Read a folder, if it is a run's."""
        if path in self.read_already:
            return
        self.read_already.add(path)
        file, done = f"{path}{os.sep}results.jsonl", os.path.exists(f"{path}{os.sep}done")
        found: list[Parsed] = []
        exists, torn, damage = True, False, ""
        try:
            with open(file, "rb", buffering=0) as opened:
                found, torn = parse(opened.read(), file)
        except (FileNotFoundError, NotADirectoryError):
            exists = False
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            damage = str(error)
        except domainbed.SwadFormat:
            self.problems["Left out, as SWAD's format lacks the averaged model"].append(file)
            return

        planned = manifest.runs.get(name)
        runs = [Run(path, *parsed) for parsed in found]
        if runs:
            self._set_states(runs, done, torn)
            if torn:
                self.problems["Skipped a half-written last line"].append(file)
        elif resolved := planned or _started_as(path):
            runs = [Run(path, resolved, NO_RESULTS, _state_without_result(path, done))]
        elif damage:
            self.problems["Left out as damaged"].append(f"{file} ({damage})")
        elif exists or os.path.exists(f"{path}{os.sep}out.txt"):
            self.problems["Left out, as it has no records"].append(path)
        for run in runs:
            if run.has_records and not self.keeps_lines:
                run.results = run.results._replace(lines=b"")
            if planned:
                run.resolved = migrate.with_class_names(run.resolved, planned)
                run.name, run.position = planned.spec.row_name, self.positions.get(path, math.inf)
                if planned.provisional or 0 < run.record.format_version < 3:
                    run.position = -1  # Older manifests kept no order.
                run.for_single_source = name in manifest.single_source
                run.superseded = name in manifest.superseded
                run.withdrawn = name in manifest.withdrawn
        self.runs += runs

    def _set_states(self, runs: list[Run], done: bool, torn: bool) -> None:
        for run in runs:
            run.overwritten = run is not runs[-1]
            if run.results.diverged:
                run.state = State.DIVERGED
            elif not run.by_domainbed:
                if not done or _last_step(run) < (run.record.steps or 0) - 1:
                    run.state = _state_without_result(run.path, done)
            elif not done or torn or len(runs) > 1:
                run.state = State.DAMAGED if done and torn else State.UNFINISHED
                if done and not torn and domainbed.ended_nearly(run.record.args, run.results.steps):
                    run.state = State.DONE
                else:
                    self.unmarked.append(run)

    def count_unmarked(self) -> None:
        """A run of DomainBed's that reached its last step has finished, even without `done`."""
        marked: dict[str, list[int]] = defaultdict(list)
        unmarked: dict[str, list[int]] = defaultdict(list)
        for run in self.runs if self.unmarked else ():
            if run.by_domainbed and not (run.spec.steps or run.results.diverged):
                ends = marked if run.state is State.DONE else unmarked
                ends[run.spec.dataset].append(_last_step(run))
        usual = {
            dataset: domainbed.usual_last_step(marked[dataset], Counter(unmarked[dataset]))
            for dataset in {run.spec.dataset for run in self.unmarked}
        }
        for run in self.unmarked:
            if domainbed.ended(run.record.args, run.results.steps, usual[run.spec.dataset]):
                run.state = State.DONE

    def notes(self) -> list[str]:
        return [
            f"{problem}: {min(places)}"
            + (f", and {counted(len(places) - 1, 'other')}." if len(places) > 1 else ".")
            for problem, places in sorted(self.problems.items())
        ]


def _name_domains(runs: list[Run]) -> None:
    """DomainBed records no names. A fork may not log every domain, so count them over all runs."""
    by_dataset = defaultdict(list)
    for run in runs:
        if run.has_records and not run.resolved.domains:
            by_dataset[run.spec.dataset].append(run)
    for dataset, alike in by_dataset.items():
        counts = [run.results.outside.shape[1] for run in alike]
        has_gaps = any("train_envs" in run.record.hparams for run in alike) or (
            len(set(counts)) > 1 and any(np.isnan(run.results.outside[-1]).any() for run in alike)
        )
        if has_gaps:
            counts = [max(*counts, domainbed.domain_count(dataset))] * len(alike)
        names = {count: domainbed.domain_names(dataset, count) for count in set(counts)}
        for run, count in zip(alike, counts, strict=True):
            run.resolved = run.resolved.replace(domains=names[count])


def _complete_provisional(runs: list[Run]) -> None:
    if provisional := [run for run in runs if run.resolved.provisional]:
        known = (run.resolved for run in runs if not (run.resolved.provisional or run.by_domainbed))
        siblings = migrate.Siblings(known)
        for run in provisional:
            run.resolved = siblings.complete(run.resolved)


def _counts(run: Run) -> bool:
    """Divergence is an outcome, so it stays in sight when its plan is given up."""
    given_up = run.state is not State.DIVERGED and (run.superseded or run.withdrawn)
    return run.state is State.DONE or not (given_up or run.overwritten)


def collect(folders: Iterable[Any], keeps_lines: bool = False) -> Collection:
    """Read every run in these folders and below them. `Results.lines` stays empty unless asked."""
    found, manifests = _Walk(keeps_lines), {}
    for folder in sorted({Path(folder).expanduser().resolve() for folder in folders}):
        if not folder.is_dir():
            raise UserError(f"--input_dir {folder} is not a folder.")
        if RunFolder(folder).info.exists() and folder.parent not in manifests:
            manifests[folder.parent] = read_manifest(folder.parent)
        found.read(str(folder), folder.name, manifests.get(folder.parent) or Manifest())
        found.walk(str(folder))
    if not (found.runs or found.problems):
        raise UserError("Found no runs. Give --input_dir a folder with results.jsonl below it.")
    found.count_unmarked()
    _name_domains(found.runs)
    _complete_provisional(found.runs)
    return Collection(list(filter(_counts, found.runs)), found.notes())

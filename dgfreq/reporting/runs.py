"""Finding the runs below some folders, and telling the finished from the rest."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dgfreq.errors import DamagedFile, UserError, counted
from dgfreq.files import digest, is_system_file
from dgfreq.runs import domainbed
from dgfreq.runs.damage import resume_damage
from dgfreq.runs.folder import RunFolder
from dgfreq.runs.record import Record
from dgfreq.runs.results_file import Results, SwadFormat, parse
from dgfreq.spec import RunSpec
from dgfreq.sweeps.manifest import Manifest, read_manifest


@dataclass(eq=False, slots=True)
class Run:
    """A run that has records.

    Attributes:
        state: "done", "unfinished", "failed", "diverged" or "damaged".
        plan: its entry in its sweep's manifest.
        superseded: a later launch replaced it.
        withdrawn: its sweep no longer waits for it.
        for_single_source: `--single_source` asked for it.
        overwritten: a later command was run in its folder, so the checkpoints are not its own.
    """

    path: str
    head: Record
    results: Results
    state: str
    plan: RunSpec | None = None
    superseded: bool = False
    withdrawn: bool = False
    for_single_source: bool = False
    overwritten: bool = False

    def outcome(self) -> bytes:
        """Equal for copies of a run."""
        results = self.results
        return results.steps.tobytes() + results.inside.tobytes() + results.outside.tobytes()

    def digest(self) -> str:
        """Identifies the run wherever its folder is, and whatever that is called."""
        head, args = self.head, self.head.args
        what = args.dataset, head.dataset_fingerprint, args.algorithm, head.hparams, head.code
        return digest(what, args.test_envs, args.trial_seed, args.seed, self.outcome())


class Unrecorded(NamedTuple):
    """A run of dgfreq's that has no usable records, and is known by its plan."""

    path: str
    spec: RunSpec
    state: str
    superseded: bool
    withdrawn: bool


@dataclass
class Collection:
    """`runs` have finished. `incomplete` ones have records, and give no result."""

    runs: list[Run] = field(default_factory=list)
    incomplete: list[Run] = field(default_factory=list)
    unrecorded: list[Unrecorded] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def distinct_names(paths: Iterable[str]) -> dict[str, str]:
    """For each run's folder, as many of the last parts of its path as tell all of them apart."""
    parts = {path: path.split(os.sep) for path in paths}
    for count in itertools.count(1):
        names = {path: os.sep.join(own[-count:]) for path, own in parts.items()}
        if len(set(names.values())) == len(names):
            break
    return names


def _last_step(run: Run) -> int:
    return int(run.results.steps[-1])


def _state_without_result(path: str, done: bool) -> str:
    """As `sweep status` has it, with "unfinished" for every state that may still end well."""
    if done:
        return "damaged"
    if not os.path.isdir(path):
        return "unfinished"
    failure = RunFolder(path).read_failure()
    if failure and failure.kind == "diverged":
        return "diverged"
    if resume_damage(RunFolder(path)):
        return "damaged"
    return "failed" if failure else "unfinished"


def _own_spec(path: str) -> RunSpec | None:
    """What was asked of a run that is in no sweep's plan."""
    try:
        info = RunFolder(path).read_info()
    except DamagedFile:  # Other tools write a `run.json` too.
        return None
    return info.spec if info else None


def _subfolders(folder: str) -> set[str]:
    with os.scandir(folder) as found:
        return {entry.name for entry in found if entry.is_dir()}


class _Walk:
    """A walk through folders."""

    def __init__(self, keeps_lines: bool) -> None:
        self.keeps_lines = keeps_lines
        self.runs: list[Run] = []
        self.unrecorded: list[Unrecorded] = []
        # By what is wrong, the places. Each kind of problem becomes one note.
        self.problems: dict[str, list[str]] = defaultdict(list)
        # DomainBed's runs that no `done` file vouches for.
        self.unmarked: list[Run] = []
        self.read_already: set[str] = set()
        self.walked_already: set[str] = set()

    def walk(self, folder: str) -> None:
        """Read the runs below a folder."""
        if folder in self.walked_already:
            return
        self.walked_already.add(folder)
        manifest = read_manifest(Path(folder))
        names = {name for name in _subfolders(folder) if not is_system_file(name)}
        for name in sorted(names | manifest.runs.keys()):
            path = os.path.join(folder, name)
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
        found: list[Results] = []
        exists, torn, damage = True, False, ""
        try:
            with open(file, "rb", buffering=0) as opened:
                found, torn = parse(opened.read(), file)
        except (FileNotFoundError, NotADirectoryError):
            exists = False
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            damage = str(error)
        except SwadFormat:
            self.problems["Left out, as SWAD's format lacks the averaged model"].append(file)
            return

        plan = manifest.runs.get(name)
        standing = name in manifest.superseded, name in manifest.withdrawn
        if found:
            if not self.keeps_lines:
                found = [results._replace(lines=b"") for results in found]
            single = name in manifest.single_source
            runs = [Run(path, own.head, own, "done", plan, *standing, single) for own in found]
            self._set_states(runs, done, torn)
            self.runs += runs
            if torn:
                self.problems["Skipped a half-written last line"].append(file)
        elif spec := plan or _own_spec(path):
            state = _state_without_result(path, done)
            self.unrecorded.append(Unrecorded(path, spec, state, *standing))
        elif damage:
            self.problems["Left out as damaged"].append(f"{file} ({damage})")
        elif exists or os.path.exists(f"{path}{os.sep}out.txt"):
            self.problems["Left out, as it has no records"].append(path)

    def _set_states(self, runs: list[Run], done: bool, torn: bool) -> None:
        for run in runs:
            run.overwritten = run is not runs[-1]
            if run.results.diverged:
                run.state = "diverged"
            elif run.head.format_version:
                if not done or _last_step(run) < (run.head.steps or 0) - 1:
                    run.state = _state_without_result(run.path, done)
            elif not done or torn or len(runs) > 1:
                run.state = "damaged" if done and torn else "unfinished"
                if done and not torn and domainbed.ended_nearly(run.head.args, run.results.steps):
                    run.state = "done"
                else:
                    self.unmarked.append(run)

    def count_unmarked(self) -> None:
        """A run of DomainBed's that reached its last step has finished, even without `done`."""
        marked: dict[str, list[int]] = defaultdict(list)
        unmarked: dict[str, list[int]] = defaultdict(list)
        for run in self.runs if self.unmarked else ():
            if not (run.head.format_version or run.head.args.steps or run.results.diverged):
                ends = marked if run.state == "done" else unmarked
                ends[run.head.args.dataset].append(_last_step(run))
        usual = {
            dataset: domainbed.usual_last_step(marked[dataset], Counter(unmarked[dataset]))
            for dataset in {run.head.args.dataset for run in self.unmarked}
        }
        for run in self.unmarked:
            if domainbed.ended(run.head.args, run.results.steps, usual[run.head.args.dataset]):
                run.state = "done"

    def notes(self) -> list[str]:
        return [
            f"{problem}: {min(places)}"
            + (f", and {counted(len(places) - 1, 'other')}." if len(places) > 1 else ".")
            for problem, places in sorted(self.problems.items())
        ]


def _is_waited_for(run: Run | Unrecorded) -> bool:
    """Divergence is an outcome, so it stays in sight when its plan is given up."""
    return run.state == "diverged" or not (run.superseded or run.withdrawn)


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
    if not (found.runs or found.unrecorded or found.problems):
        raise UserError("Found no runs. Give --input_dir a folder with results.jsonl below it.")
    found.count_unmarked()
    incomplete = (run for run in found.runs if run.state != "done" and not run.overwritten)
    return Collection(
        [run for run in found.runs if run.state == "done"],
        list(filter(_is_waited_for, incomplete)),
        list(filter(_is_waited_for, found.unrecorded)),
        found.notes(),
    )

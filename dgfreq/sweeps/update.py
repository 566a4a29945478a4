"""Entering a checked launch into a sweep's manifest: naming its runs, and finding those it has."""

from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from dgfreq.errors import UserError, counted
from dgfreq.runs.folder import RunFolder
from dgfreq.runs.manifest import KnownCode, Launch, Manifest
from dgfreq.runs.resolved import ResolvedRun, encode
from dgfreq.spec import RunSpec
from dgfreq.sweeps import edits
from dgfreq.sweeps.request import LaunchRequest


class Checked(msgspec.Struct):
    """What the check before a launch has found. Reading it needs no torch.

    Attributes:
        sweep: as in `Launch`. None if the launch continues the folder's runs.
        shapes: for each of `runs`, a key that is equal if two can share compiled code.
        resolved: by folder, what the sweep's provisional runs are.
        corrected: those of them whose command means another experiment today.
        code, files, copies: the state of each piece of the user's code, the files of each copy
            that the sweep is to keep, and which copy holds each plugin.
        fingerprints: for each dataset, that of each way in which it is loaded and split.
        native_precision: what `auto` means on this machine, or "auto" if the runs go elsewhere.
        data, notes: what to tell the user.
        memory, imports: as in `Work`.
        unchecked: the user's new or edited methods, each with the values of its hyperparameters.
    """

    sweep: dict[str, Any] | None = None
    runs: list[ResolvedRun] = []
    shapes: list[str] = []
    resolved: dict[str, ResolvedRun] = {}
    corrected: set[str] = set()
    code: dict[str, KnownCode] = {}
    files: dict[str, dict[str, bytes]] = {}
    copies: dict[str, str] = {}
    fingerprints: dict[str, dict[str, str]] = {}
    native_precision: str = "auto"
    libraries: dict[str, str] = {}
    data: list[str] = []
    notes: list[str] = []
    memory: int = 0
    imports: list[str] = []
    unchecked: dict[str, dict[str, Any]] = {}


def other_data(root: Path, dataset: str) -> UserError:
    return UserError(
        f"{root} holds runs on other {dataset} data than --data_dir has now. Restore that data, or "
        "choose another --output_dir."
    )


def _keeps_less(old: RunSpec, new: RunSpec) -> bool:
    return (
        old.skip_model_save > new.skip_model_save
        or old.save_model_every_checkpoint < new.save_model_every_checkpoint
        or old.gradient_probe < new.gradient_probe
    )


class ManifestUpdate:
    """Changes a manifest in memory. The caller saves it, unless this is a dry run.

    Attributes:
        shapes: the folders of the runs that were asked for, each with its `Checked.shapes`.
        changes, notes: what to tell the user.
    """

    def __init__(self, root: Path, manifest: Manifest) -> None:
        self.root, self.manifest = root, manifest
        self.shapes: dict[str, str] = {}
        self.changes: list[str] = []
        self.notes: list[str] = []

    def add(self, request: LaunchRequest, checked: Checked) -> None:
        self.notes += checked.notes
        self._require_same_data(checked)
        self.resolve_provisional(checked)
        self._note_edits(checked)
        if self.manifest.precision == "auto":
            self.manifest.decide_precision(checked.native_precision)
        names = self._enter_runs(checked, as_planned=request.continued is not None)
        self.manifest.update_superseded()
        self._store_launch(request, checked, names)

    def _has_started(self, name: str) -> bool:
        return RunFolder(self.root / name).info.exists()

    def _require_same_data(self, checked: Checked) -> None:
        known, runs = self.manifest.fingerprints, self.manifest.runs
        for dataset, fingerprints in checked.fingerprints.items():
            if any(known.get(key, new) != new for key, new in fingerprints.items()):
                earlier = [name for name, run in runs.items() if run.spec.dataset == dataset]
                if any(map(self._has_started, earlier)):
                    raise other_data(self.root, dataset)
                self.manifest.withdrawn.update(earlier)
            known.update(fingerprints)

    def resolve_provisional(self, checked: Checked) -> None:
        manifest = self.manifest
        resolved = {k: run for k, run in checked.resolved.items() if manifest.runs[k].provisional}
        manifest.runs.update(resolved)
        manifest.replaced |= checked.corrected
        meant = Counter(run.precision for run in resolved.values() if run.spec.precision == "auto")
        del meant["auto"]
        if meant and manifest.precision == "auto":
            manifest.decide_precision(meant.most_common(1)[0][0])
        if corrected := checked.corrected & resolved.keys():
            self.notes.append(
                f"{counted(len(corrected), 'run')} of an older release had settings or data that "
                "have been corrected (see CHANGELOG.md). They stay as superseded."
            )

    def _note_edits(self, checked: Checked) -> None:
        """Make the launch's code the sweep's present code."""
        manifest = self.manifest
        for piece, version in {k: v for run in checked.runs for k, v in run.code.items()}.items():
            old, manifest.code[piece] = manifest.code.get(piece, version), version
            where, state = "", checked.code.get(piece)
            if state:
                known = manifest.known_code.setdefault(piece, [])
                before = [other for other in known if other.version == old]
                if before:
                    where = edits.what_changed(
                        self.root, before[-1], state, checked.files[state.folder]
                    )
                if not any(state.is_part_of(other) for other in known):
                    known.append(state)
                    if state.vouched:
                        self.changes.append(
                            f"The code of {piece} changed{where}. With --same_code you vouch that "
                            "its results did not, so its runs are kept. The sweep records that."
                        )
            if old != version:
                runs = sum(run.code.get(piece) == old for run in manifest.planned().values())
                self.changes.append(
                    f"The code of {piece} changed{where}. The new version is trained, and "
                    f"supersedes {counted(runs, 'run')} of the old one."
                    + " If an edit changes no result, launch with --same_code instead."
                    * bool(state)
                )

    def with_precision(self, run: ResolvedRun) -> ResolvedRun:
        return run.replace(precision=self.manifest.precision) if run.precision == "auto" else run

    def _folders_by_id(self) -> dict[str, str]:
        """Older releases may have trained a run twice. The finished one with checkpoints counts."""
        manifest, folders = self.manifest, dict[str, str]()

        def preference(name: str) -> tuple[bool, bool, str]:
            finished = RunFolder(self.root / name).done.exists()
            return not finished, manifest.runs[name].spec.skip_model_save, name

        for name, run in manifest.runs.items():
            if run.provisional or name in manifest.replaced:
                continue
            if (other := folders.setdefault(run.run_id, name)) != name:
                folders[run.run_id], twin = sorted((name, other), key=preference)
                manifest.withdrawn.add(twin)
        return folders

    def _enter_runs(self, checked: Checked, as_planned: bool) -> list[str]:
        """Enter each experiment once. A run that has started keeps the command it started with."""
        manifest, folders, names, short = self.manifest, self._folders_by_id(), {}, 0
        stored = {}
        if as_planned:  # A default may have changed since, without any edit of the method.
            planned = (run for run in manifest.planned().values() if not run.provisional)
            stored = {encode((run.spec, run.code)): run for run in planned}
        for run, shape in zip(checked.runs, checked.shapes, strict=True):
            run = stored.get(encode((run.spec, run.code))) or self.with_precision(run)
            if (name := folders.get(run.run_id, run.run_id)) in names:
                continue
            old = manifest.runs.get(name, run)
            if old.spec != run.spec and self._has_started(name):
                short += _keeps_less(old.spec, run.spec)
                run = old.replace(
                    spec=msgspec.structs.replace(old.spec, row_name=run.spec.row_name)
                )
            manifest.runs[name], names[name] = run, shape
        # Tables follow this order. The launch's runs share out the places that they have.
        in_launch = iter(names)
        order = [next(in_launch) if name in names else name for name in manifest.runs]
        manifest.runs = {name: manifest.runs[name] for name in order}
        self.shapes |= names
        manifest.withdrawn -= names.keys()
        if checked.sweep and checked.sweep["single_source"]:
            manifest.single_source.update(names)
        if repeats := len(checked.runs) - len(names):
            self.notes.append(f"{counted(repeats, 'run')} of the plan would repeat another.")
        if short:
            self.notes.append(
                f"{counted(short, 'run')} started with fewer checkpoints or no gradient probe, and "
                "cannot add them now. To get them, launch into another --output_dir."
            )
        return list(names)

    def _store_launch(self, request: LaunchRequest, checked: Checked, names: list[str]) -> None:
        manifest, taken = self.manifest, set(names)
        for launch in manifest.launches:
            launch.runs = [name for name in launch.runs if name not in taken]
        sweep = checked.sweep or request.base or None
        new = Launch(request.site, names, sweep, request.is_demo, checked.copies)
        manifest.launches = [launch for launch in manifest.launches if launch.runs] + [new]
        old, now = manifest.libraries, checked.libraries
        if changes := [f"{k} {v} (now {now[k]})" for k, v in old.items() if now.get(k, v) != v]:
            self.notes.append(f"This sweep was last launched with {', '.join(changes)}.")
        manifest.libraries = now

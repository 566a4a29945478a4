"""Entering a checked launch into a sweep's folder: naming its runs, and finding those it has."""

from collections import Counter
from pathlib import Path

import msgspec

from dgfreq.errors import counted
from dgfreq.files import digest, write_bytes
from dgfreq.runs.folder import RunFolder
from dgfreq.spec import RunSpec
from dgfreq.sweeps import edits
from dgfreq.sweeps.checked import Checked, CheckedRun, OldRun
from dgfreq.sweeps.manifest import (
    other_data,
    read_manifest,
    read_plan,
    read_precision,
    save_precision,
)
from dgfreq.sweeps.request import Order
from dgfreq.tasks.work import state_folder


def _keeps_less(old: RunSpec, new: RunSpec) -> bool:
    return (
        old.skip_model_save > new.skip_model_save
        or old.save_model_every_checkpoint < new.save_model_every_checkpoint
        or old.gradient_probe < new.gradient_probe
    )


class Enrolment:
    """The folder's files as they will be after the launch. Only `save` writes them.

    Attributes:
        runs: those that the launch asks for, by their folders' names.
        shapes: likewise their `CheckedRun.shape`.
        changes, notes: what to tell the user.
    """

    def __init__(self, root: Path, order: Order, checked: Checked, same_code: bool) -> None:
        self.root, self.checked, self.notes = root, checked, list(checked.notes)
        self.manifest, self.stored = read_manifest(root), read_plan(root)
        self.code = {part: own for run in checked.runs for part, own in run.spec.code.items()}
        self.changes = edits.note_edits(
            root, self.manifest, self.stored, self.code, checked.files, same_code
        )
        self._require_same_data()
        self.auto = self._auto_precision()
        self._adopt_old_runs()
        self.shapes: dict[str, str] = {}
        self.runs = self._enter_runs()
        edits.supersede(self.manifest, self.stored)
        self._store_plan(order)

    def _has_started(self, name: str) -> bool:
        return RunFolder(self.root / name).info.exists()

    def _require_same_data(self) -> None:
        known = self.manifest.fingerprints
        for dataset, fingerprints in self.checked.fingerprints.items():
            if any(known.get(key, own) != own for key, own in fingerprints.items()):
                earlier = [k for k, spec in self.manifest.runs.items() if spec.dataset == dataset]
                if any(map(self._has_started, earlier)):
                    raise other_data(self.root, dataset)
                self.manifest.withdrawn.update(earlier)
            known.update(fingerprints)

    def _auto_precision(self) -> str:
        """What `auto` means. It stays so only until the first job on a cluster has seen its GPU."""
        if decided := read_precision(self.root):
            return decided
        runs = self.manifest.runs
        started = (old for old in self.checked.old_runs if old.started)
        meant = Counter(
            o.today.spec.precision for o in started if runs[o.folder].precision == "auto"
        )
        if meant:
            return meant.most_common(1)[0][0]
        earlier = {spec.precision for spec in runs.values()}
        if self.checked.native_precision == "auto" and len(earlier) == 1:
            return earlier.pop()
        return self.checked.native_precision

    def _name(self, run: CheckedRun) -> tuple[str, RunSpec]:
        """The hash of a run's experiment, and its spec with the sweep's code and precision."""
        code = self.stored.counted_as(run.spec.code)
        precision = self.auto if run.spec.precision == "auto" else run.spec.precision
        name = digest(run.key, code, precision)
        if precision == self.auto and name not in self.manifest.runs:
            # It may have been launched before the precision was decided.
            undecided = digest(run.key, code, "auto")
            name = undecided if undecided in self.manifest.runs else name
        return name, msgspec.structs.replace(run.spec, code=code, precision=precision)

    def _adopt_old_runs(self) -> None:
        """Give aliases to the runs of format version 1, or supersede them."""
        manifest, outdated, unrecorded = self.manifest, 0, Counter[str]()

        def preference(old: OldRun) -> tuple[bool, bool, str]:
            """Of two runs of one experiment, the finished one with checkpoints is adopted."""
            finished = RunFolder(self.root / old.folder).done.exists()
            return not finished, old.today.spec.skip_model_save, old.folder

        waiting = [old for old in self.checked.old_runs if old.folder in manifest.unnamed]
        for old in sorted(waiting, key=preference):
            name, spec = self._name(old.today)
            code = spec.code
            if not old.unchanged:
                code, outdated = {spec.algorithm: "format version 1"}, outdated + 1
            elif manifest.aliases.setdefault(name, old.folder) != old.folder:
                manifest.withdrawn.add(old.folder)
            elif old.started and not code[spec.algorithm].startswith("revision"):
                unrecorded[spec.algorithm] += 1
            manifest.unnamed.remove(old.folder)
            manifest.runs[old.folder] = msgspec.structs.replace(
                manifest.runs[old.folder], code=code
            )
        self.notes += [
            f"dgfreq 0.1.0 did not record the code of {algorithm}, so its {counted(count, 'run')} "
            "stay in a row of their own. If that code has changed, choose another --output_dir."
            for algorithm, count in unrecorded.items()
        ]
        if outdated:
            self.notes.append(
                f"{counted(outdated, 'run')} of dgfreq 0.1.0 had settings that have been corrected "
                "(see CHANGELOG.md). They stay as superseded, and are trained again."
            )

    def _enter_runs(self) -> dict[str, RunSpec]:
        """Enter each experiment once. A run that has started keeps the command it started with."""
        manifest, runs, short = self.manifest, {}, 0
        for run in self.checked.runs:
            name, spec = self._name(run)
            if (name := manifest.aliases.get(name, name)) in runs:
                continue
            if manifest.runs.get(name, spec) != spec and self._has_started(name):
                short += _keeps_less(manifest.runs[name], spec)
                spec = msgspec.structs.replace(manifest.runs[name], row_name=spec.row_name)
            runs[name] = manifest.runs[name] = spec
            self.shapes[name] = run.shape
        manifest.withdrawn -= runs.keys()
        if self.checked.sweep and self.checked.sweep.single_source:
            manifest.single_source.update(runs)
        if repeats := len(self.checked.runs) - len(runs):
            self.notes.append(f"{counted(repeats, 'run')} of the plan would repeat another.")
        if short:
            self.notes.append(
                f"{counted(short, 'run')} started with fewer checkpoints or no gradient probe, and "
                "cannot add them now. To get them, launch into another --output_dir."
            )
        return runs

    def _store_plan(self, order: Order) -> None:
        stored, checked, site = self.stored, self.checked, order.site
        if checked.sweep:
            stored.sweep, stored.is_demo = checked.sweep, order.is_demo
        if checked.files:
            folder = self._source_folder().name
            stored.sources |= dict.fromkeys(site.plugins, folder)
            for part, version in self.code.items():
                stored.sources.setdefault(f"{part} {version}", folder)
        for algorithm, dataset in {(spec.algorithm, spec.dataset) for spec in self.runs.values()}:
            stored.data_dirs[dataset] = order.site_of(dataset).data_dir
            stored.plugins[f"{algorithm} on {dataset}"] = site.plugins
        stored.allow_partial_data, stored.tensorboard = site.allow_partial_data, site.tensorboard
        old, new = stored.libraries, checked.libraries
        if changes := [f"{k} {v} (now {new[k]})" for k, v in old.items() if new.get(k, v) != v]:
            self.notes.append(f"This sweep was last launched with {', '.join(changes)}.")
        stored.libraries = new

    def _source_folder(self) -> Path:
        return state_folder(self.root) / "code" / digest(self.checked.files)[:8]

    def save(self) -> None:
        """The caller must have held the folder's lock since this object was made."""
        for name, source in self.checked.files.items():
            (path := self._source_folder() / name).parent.mkdir(parents=True, exist_ok=True)
            write_bytes(path, source)
        if self.auto != "auto":
            save_precision(self.root, self.auto)
        self.stored.save(self.root)
        self.manifest.save(self.root)

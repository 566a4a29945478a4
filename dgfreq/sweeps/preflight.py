"""All of a launch that runs the user's code: resolving its runs, and checking them.

It happens in a child process, which leaves the launcher safe to fork. Nothing is written to the
sweep's folder. The caches of data and weights are filled.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dgfreq.datasets import Data, Dataset
from dgfreq.errors import UserError
from dgfreq.files import digest
from dgfreq.networks import BUILT_IN_BACKBONES
from dgfreq.protocols.common import COMMON
from dgfreq.registry import PLUGINS
from dgfreq.runs.folder import RunFolder
from dgfreq.runs.manifest import Manifest
from dgfreq.runs.record import UNRECORDED
from dgfreq.runs.resolved import ResolvedRun
from dgfreq.sources import UserCode
from dgfreq.spec import RunSpec, Site
from dgfreq.sweeps import edits
from dgfreq.sweeps.update import Checked, other_data
from dgfreq.training import hardware
from dgfreq.training.code import current_libraries
from dgfreq.training.experiment import Experiment
from dgfreq.training.schedule import Schedule, images_per_step
from dgfreq.training.settings import Settings
from dgfreq.training.splits import Splits, describe_splits, make_splits, stored_splits


class _Run(NamedTuple):
    settings: Settings
    data: Data
    splits: Splits

    def images_per_step(self) -> int:
        return images_per_step(self.settings, self.splits)

    def shape(self) -> str:
        """Equal for two runs if they can share compiled code."""
        spec, hparams = self.settings.spec, self.settings.hparams
        sizes = hparams["backbone"], hparams["image_size"], self.images_per_step()
        return digest(spec.algorithm, spec.dataset, sizes)


class Preflight:
    """Resolves many runs, and does only once what they share. `checked` holds the findings."""

    def __init__(self, root: Path, manifest: Manifest, site: Site, same_code: bool) -> None:
        self.root, self.manifest, self.site, self.same_code = root, manifest, site, same_code
        self.checked = Checked()
        # Before format version 3 a shared start was not probed. Such a sweep goes on as it began.
        self.keeps_random_head = any(
            run.spec.hparams.get("shared_start")
            and not ("probe_start" in run.spec.hparams or run.hparams.get("probe_start"))
            for run in manifest.runs.values()
        )
        self.shared: dict[bytes, tuple[Settings, str]] = {}
        self.loaded: dict[str, tuple[Dataset, Data, dict[Any, Splits]]] = {}

    def _shared(self, spec: RunSpec) -> tuple[Settings, str]:
        """What runs share if they differ only in target and `seed`, and a key for their data."""
        key = msgspec.json.encode(msgspec.structs.replace(spec, test_envs=(), seed=0))
        if key not in self.shared:
            settings = Settings.of(spec, self.site)
            code = dict(settings.run.code)
            for piece, source in settings.user_code.items():
                code[piece] = self._version(piece, code[piece], source)
            hparams = settings.hparams
            if self.keeps_random_head and "probe_start" not in spec.hparams:
                hparams = hparams | {"probe_start": False}
            settings = settings.with_run(settings.run.replace(code=code, hparams=hparams))
            self.shared[key] = settings, digest(spec.dataset, settings.dataset.hparams)
        return self.shared[key]

    def _version(self, piece: str, source: str, code: UserCode) -> str:
        checked = self.checked
        if piece not in checked.code:
            state = edits.state_of(self.root, self.manifest, piece, source, code, self.same_code)
            checked.code[piece], checked.files[state.folder] = state, code.files(state.reads)
        return checked.code[piece].version

    def _resolve(self, spec: RunSpec) -> _Run:
        settings, data_key = self._shared(spec)
        if data_key not in self.loaded:
            self.loaded[data_key] = settings.dataset, settings.dataset.load(), {}
        dataset, data, known = self.loaded[data_key]
        # Every trial's splits have the same kind and fingerprint, and much the same sizes.
        key = spec.protocol, spec.holdout_fraction, spec.test_envs, spec.val_envs
        if key not in known:
            known[key] = splits = make_splits(spec, dataset, data)
            fingerprints = self.checked.fingerprints.setdefault(spec.dataset, {})
            fingerprints[digest(data_key, splits.kind)] = splits.fingerprint
        run = settings.run.replace(spec=spec)
        settings = Settings(run, settings.algorithm, dataset, settings.user_code, settings.notes)
        return _Run(settings.with_data(data, known[key]), data, known[key])

    def resolve(self, asked: Sequence[RunSpec]) -> list[_Run]:
        """Resolve these runs, and the sweep's provisional ones that may be among them."""
        # Names and hyperparameters first: they take no time, and decoding may. A method that does
        # not train may have nothing to draw.
        settings = [self._shared(spec)[0] for spec in asked]
        drawing = (its.algorithm.TRAINS or its.run.searched for its in settings)
        asked = [s for s, draws in zip(asked, drawing, strict=True) if draws or not s.hparams_seed]
        runs = list(map(self._resolve, asked))
        self.checked.runs = [run.settings.run for run in runs]
        _require_one_row_per_search(self.checked.runs)
        kinds = {(spec.dataset, spec.algorithm, spec.protocol) for spec in asked}
        for name, old in self.manifest.runs.items():
            kind = old.spec.dataset, old.spec.algorithm, old.spec.protocol
            if old.provisional and not old.derived_from and kind in kinds:
                self._resolve_provisional(name, old)
        return runs

    def _resolve_provisional(self, name: str, old: ResolvedRun) -> None:
        try:
            settings, data, _ = self._resolve(old.spec)
        except UserError:  # Its settings are no longer valid, so no launch can ask for it.
            return
        today, run = settings.run, settings.run.replace(precision=old.precision)
        if info := RunFolder(self.root / name).read_info():
            splits = stored_splits(old.spec, settings.dataset, data, info.dataset_fingerprint)
            if splits.fingerprint != info.dataset_fingerprint and not self.manifest.fingerprints:
                raise other_data(self.root, old.spec.dataset)
            run = settings.with_data(data, splits).completed(info).resolved()
            # Nothing tells whether unrecorded code has changed, and tables keep such runs apart.
            code = {k: today.code[k] if v == UNRECORDED else v for k, v in run.code.items()}
            run = run.replace(spec=old.spec, code=code)
            if UNRECORDED in info.code.values():
                self.checked.notes.append(
                    f"dgfreq 0.1.0 did not record the code of {old.spec.algorithm}, so those runs "
                    "stay in a row of their own. If that code has changed, choose another "
                    "--output_dir."
                )
        elif old.code:
            run = run.replace(
                code=old.code | {k: today.code[k] for k in settings.class_names_piece}
            )
        self.checked.resolved[name] = run
        # Other code supersedes a run in the usual way, so that undoing an edit brings it back.
        if run.code == today.code and run.run_id != today.replace(precision=run.precision).run_id:
            self.checked.corrected.add(name)

    def check(self, asked: Sequence[RunSpec], local: bool) -> Checked:
        """Raise what a run would raise before its first step."""
        checked = self.checked
        if local:
            device = hardware.choose_device(self.site.device)
            checked.native_precision = hardware.choose_precision("auto", device)
        runs = self.resolve(asked)
        checked.shapes = [run.shape() for run in runs]
        checked.notes += [note for shared, _ in self.shared.values() for note in shared.notes]
        for dataset, data, splits in self.loaded.values():
            checked.data.append(describe_splits(dataset, data, list(splits.values())))
            checked.notes += dataset.notes
        if any(run.hparams["backbone"] not in BUILT_IN_BACKBONES for run in checked.runs):
            checked.imports.append("timm")
        if any("probe_c" in run.hparams for run in checked.runs):
            checked.imports += ["timm", "sklearn.linear_model"]
        for plugin in self.site.plugins:
            if file := PLUGINS[plugin].file:
                files = UserCode((file,)).files()
                # A method's copy also gets the files that its runs go on to read.
                whole = (k for k, kept in checked.files.items() if kept.items() >= files.items())
                folder = checked.copies[plugin] = next(whole, digest(files)[:8])
                checked.files.setdefault(folder, files)
        checked.libraries, checked.memory = current_libraries(), _rehearse(runs)
        return checked

    def new_methods(self) -> dict[str, dict[str, Any]]:
        """The plugins' methods that the sweep has not had in their present version."""
        runs, methods = self.manifest.runs.values(), {}
        known = {(run.spec.algorithm, run.code.get(run.spec.algorithm)) for run in runs}
        for settings, _ in self.shared.values():
            name = settings.spec.algorithm
            is_plugin = name in settings.user_code and not hasattr(settings.algorithm, "UPSTREAM")
            if is_plugin and (name, settings.run.code[name]) not in known and name not in methods:
                added = settings.algorithm.HPARAMS.keys() - COMMON.keys()
                methods[name] = {key: settings.hparams[key] for key in added}
        return methods


def _require_one_row_per_search(runs: Sequence[ResolvedRun]) -> None:
    rows: dict[str, str] = {}
    for run in (run for run in runs if run.spec.searched):
        spec = run.spec
        search = digest(
            spec.dataset, spec.algorithm, spec.row_hparams(), spec.searched, spec.choice
        )
        if rows.setdefault(search, run.row_id) != run.row_id:
            raise UserError(
                f"The search of {', '.join(spec.searched)} changes the data, the code or a whole "
                "recipe, so its runs cannot share a row. Put that hyperparameter under [grid]."
            )


def _rehearse(runs: Sequence[_Run]) -> int:
    """Build each row's model, and each of its schedules. Returns the largest need of memory."""
    largest: dict[tuple[str, int], _Run] = {}
    for run in sorted(runs, key=lambda run: run.settings.hparams["batch_size"]):
        spec = run.settings.spec
        largest[digest(spec.dataset, spec.algorithm, spec.hparams, spec.steps), id(run.splits)] = (
            run
        )
    memory, built = 0, set()
    for (row, _), run in largest.items():
        Schedule(run.settings, run.splits, run.data.labels)
        if row not in built:
            built.add(row)
            Experiment(run.settings, run.data, hardware.choose_device("cpu"), "fp32", run.splits)
        # About what ResNet-50 needs in float32, with a backward pass and without.
        pixels = run.images_per_step() * run.settings.hparams["image_size"] ** 2
        per_pixel = 2000 if run.settings.algorithm.TRAINS else 300
        memory = max(memory, 2**30 + per_pixel * pixels)
    return memory

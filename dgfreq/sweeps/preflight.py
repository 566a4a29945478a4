"""All of a launch that runs the user's code: resolving its runs, and checking them.

It happens in a child process, which leaves the launcher safe to fork. Nothing is written to the
sweep's folder. The caches of data and weights are filled.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from dgfreq.errors import UserError
from dgfreq.files import digest
from dgfreq.networks import OWN_BACKBONES
from dgfreq.registry import plugin_module
from dgfreq.runs.folder import RunFolder, RunInfo
from dgfreq.runs.migrate import UNRECORDED
from dgfreq.sources import user_code
from dgfreq.spec import RunSpec
from dgfreq.sweeps.checked import Checked, OldRun
from dgfreq.sweeps.config import Sweep
from dgfreq.sweeps.manifest import other_data
from dgfreq.sweeps.plan import describe
from dgfreq.sweeps.request import Order
from dgfreq.sweeps.resolver import Resolved, Resolver
from dgfreq.training import hardware
from dgfreq.training.code import code_behind, current_libraries
from dgfreq.training.experiment import Experiment
from dgfreq.training.schedule import Schedule
from dgfreq.training.settings import Settings
from dgfreq.training.splits import describe_splits, stored_splits


def _user_files(plugins: Sequence[str], settings: Sequence[Settings]) -> dict[str, bytes]:
    """The source of the plugins and of the user's modules that they import, by relative path."""
    definitions: set[Any] = {
        definition
        for own in settings
        for definition in (own.algorithm, type(own.dataset), own.architecture.definition)
    }
    codes = [code_behind(definition) for definition in definitions if definition]
    codes += [user_code(plugin_module(plugin), everything=True) for plugin in plugins]
    return {name: path.read_bytes() for code in codes for name, path in code.files.items()}


def _rehearse(runs: Sequence[Resolved]) -> int:
    """Raise what a run would raise before its first step. Returns the largest need of memory."""
    largest: dict[tuple[str, int], Resolved] = {}
    for run in sorted(runs, key=lambda run: run.shared.settings.hparams["batch_size"]):
        row = digest(run.spec.dataset, run.spec.algorithm, run.spec.hparams, run.spec.steps)
        largest[row, id(run.splits)] = run
    memory, built = 0, set()
    for (row, _), run in largest.items():
        settings = run.settings()
        Schedule(settings, run.splits, run.data.labels)
        if row not in built:
            built.add(row)
            Experiment(settings, run.data, hardware.choose_device("cpu"), "fp32", run.splits)
        # About what ResNet-50 needs in float32.
        memory = max(
            memory, 2**30 + 2000 * run.images_per_step() * settings.hparams["image_size"] ** 2
        )
    return memory


def _share_of_a_gpu(run: Resolved) -> float:
    """Roughly: eight runs of 128 small images fill an H100, and so does one of photographs."""
    pixels = run.images_per_step() * run.shared.settings.hparams["image_size"] ** 2
    return min(1.0, pixels / (8 * 128 * 32**2))


def _is_unchanged(root: Path, info: RunInfo, run: Resolved) -> bool:
    """Whether a stored run's command is still the experiment that it was."""
    today = run.settings()
    then = today.as_started(info)
    splits = stored_splits(run.spec, run.dataset, run.data, info.dataset_fingerprint)
    if splits.fingerprint != info.dataset_fingerprint:
        raise other_data(root, run.spec.dataset)
    same_code = all(own in (today.code[part], UNRECORDED) for part, own in then.code.items())
    same_data = splits.fingerprint == run.splits.fingerprint
    return same_code and same_data and then.training() == today.training()


def _old_runs(
    root: Path, unnamed: Mapping[str, RunSpec], asked: Sequence[RunSpec], resolver: Resolver
) -> Iterator[OldRun]:
    kinds = {(spec.dataset, spec.algorithm, spec.protocol) for spec in asked}
    for folder, spec in unnamed.items():
        if (spec.dataset, spec.algorithm, spec.protocol) not in kinds:
            continue
        try:
            run = resolver.resolve(spec)
        except UserError:  # Its settings are no longer valid, so no launch can ask for it.
            continue
        today, info = run.checked(), RunFolder(root / folder).read_info()
        if info:
            today.spec = msgspec.structs.replace(today.spec, precision=info.precision)
        yield OldRun(folder, today, bool(info), not info or _is_unchanged(root, info, run))


def check(
    root: Path,
    order: Order,
    sweep: Sweep | None,
    asked: Sequence[RunSpec],
    unnamed: Mapping[str, RunSpec],
    local: bool,
) -> Checked:
    """Args:
    unnamed: the folder's runs of format version 1 that no launch has looked at yet.
    """
    resolver, precision = Resolver(order.site_of), "auto"
    if local:
        precision = hardware.choose_precision("auto", hardware.choose_device(order.site.device))
    # Names and hyperparameters first: they take no time, and decoding may.
    trains = [resolver.shared(spec).settings.algorithm.TRAINS for spec in asked]
    # A method that does not train has nothing to search.
    asked = [spec for spec, own in zip(asked, trains, strict=True) if own or not spec.hparams_seed]
    settings = [shared.settings for shared in resolver.known.values()]
    runs = [resolver.resolve(spec) for spec in asked]

    data, notes = [], [note for own in settings for note in own.notes]
    fingerprints: dict[str, dict[str, str]] = {}
    for key, (dataset, loaded) in resolver.loaded.items():
        splits = list(resolver.splits[key].values())
        data.append(describe_splits(dataset, loaded, splits))
        notes += dataset.notes
    for run in {id(run.splits): run for run in runs}.values():
        own = fingerprints.setdefault(run.spec.dataset, {})
        own[digest(run.shared.data_key, run.splits.kind)] = run.splits.fingerprint
    imports = ["torch._dynamo"]  # Every optimiser imports it.
    if any(own.hparams["backbone"] not in OWN_BACKBONES for own in settings):
        imports.append("timm")
    return Checked(
        sweep=sweep,
        runs=[run.checked() for run in runs],
        old_runs=list(_old_runs(root, unnamed, asked, resolver)),
        plan=describe(asked),
        data=list(dict.fromkeys(data)),
        notes=list(dict.fromkeys(notes)),
        fingerprints=fingerprints,
        native_precision=precision,
        libraries=current_libraries(),
        files=_user_files(order.site.plugins, settings),
        memory=_rehearse(runs),
        imports=imports,
        shares={run.shape(): _share_of_a_gpu(run) for run in runs},
    )

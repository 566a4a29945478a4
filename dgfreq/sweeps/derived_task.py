"""Making one derived run, as a task. It leaves a folder like any run's."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dgfreq.errors import UserError
from dgfreq.files import lock_on, write_bytes, write_json
from dgfreq.runs.folder import RunFolder
from dgfreq.runs.predictions import CHECKPOINTS, write_predictions
from dgfreq.runs.resolved import ResolvedRun, RunInfo
from dgfreq.signals import StopFlag
from dgfreq.spec import Site
from dgfreq.sweeps.launch import RunTask
from dgfreq.training import checkpoints, hardware
from dgfreq.training.experiment import Experiment
from dgfreq.training.identity import description
from dgfreq.training.scores import Evaluation, to_store
from dgfreq.training.settings import Settings
from dgfreq.training.splits import stored_splits


class Derived(NamedTuple):
    """A new model's checkpoint and evaluation, the checkpoints in it, and its marks in tables."""

    contents: dict[str, Any]
    evaluation: Evaluation
    files: list[Path]
    caveats: dict[str, str] = {}


# From the first member's experiment, the derived run, and the members' selected checkpoints.
Derive = Callable[[Experiment, ResolvedRun, list[Path], StopFlag], Derived]


def _experiment_of(info: RunInfo, site: Site) -> Experiment:
    settings, device = Settings.of(info.spec, site), hardware.choose_device(site.device)
    hardware.tune(device)
    data = settings.dataset.load()
    splits = stored_splits(info.spec, settings.dataset, data, info.dataset_fingerprint)
    if splits.fingerprint != info.dataset_fingerprint:
        raise UserError(
            f"{site.data_dir} holds other data than the runs used. Give theirs as --data_dir."
        )
    settings = settings.with_run(settings.with_data(data, splits).completed(info))
    precision = hardware.choose_precision(info.precision, device)
    return Experiment(settings, data, device, precision, splits)


def run_derived(derive: Derive, payload: Any, site: Site, path: Path, stop: StopFlag) -> None:
    task, began, folder = msgspec.convert(payload, RunTask), time.monotonic(), RunFolder(path)
    site = msgspec.structs.replace(task.site, device=site.device)
    members = [RunFolder(path.parent / name) for name in task.run.derived_from]
    infos = [info for member in members if (info := member.read_info())]
    with lock_on(path):
        experiment = _experiment_of(infos[0], site)
        info = RunInfo.of(
            task.run,
            data_dir=site.data_dir,
            vouched=any(member.vouched for member in infos),
            resumed_from=tuple(sorted({code for member in infos for code in member.resumed_from})),
            reads={name: version for member in infos for name, version in member.reads.items()},
        )
        about = description(experiment, info, site.data_dir, str(path))
        made = derive(experiment, task.run, [m.checkpoint("selected") for m in members], stop)
        (scores, predictions), last_step = made.evaluation, experiment.schedule.steps - 1
        for name in CHECKPOINTS:
            write_predictions(path, name, to_store(experiment, predictions, last_step))
        record = msgspec.structs.replace(
            about,
            step=last_step,
            seconds=time.monotonic() - began,
            members=tuple(file.parent.name for file in made.files),
            draws=len(members),
            caveats=about.caveats | made.caveats,
        )
        checkpoints.save([folder.checkpoint(name) for name in CHECKPOINTS], made.contents)
        write_json(folder.info, info)
        folder.write_results([record.line(scores, {})])
        write_bytes(folder.done, b"done")

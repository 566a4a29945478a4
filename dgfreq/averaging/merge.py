"""Making and scoring one average, as a task. It leaves a folder like any run's."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor

from dgfreq.errors import UserError
from dgfreq.files import lock_on, write_bytes, write_json
from dgfreq.networks.modes import set_precision
from dgfreq.runs.folder import RunFolder
from dgfreq.runs.predictions import CHECKPOINTS, write_predictions
from dgfreq.runs.resolved import RunInfo
from dgfreq.signals import StopFlag
from dgfreq.spec import Site
from dgfreq.sweeps.launch import RunTask
from dgfreq.sweeps.launch import describe_task as describe_task
from dgfreq.training import checkpoints, hardware, reference
from dgfreq.training.ensemble import Ensemble
from dgfreq.training.experiment import Experiment
from dgfreq.training.identity import description
from dgfreq.training.scores import evaluate, refit_batch_norm, selection_score, to_store
from dgfreq.training.settings import Settings
from dgfreq.training.splits import stored_splits

Weights = Mapping[str, Tensor]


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


def _with_member(mean: Weights, count: int, new: Weights) -> Weights:
    """The mean of `count` members and one more. Counters stay those of the first."""
    return {
        name: old.lerp(new[name], 1 / (count + 1)) if old.is_floating_point() else old
        for name, old in mean.items()
    }


def greedy_choice(
    members: Iterator[Weights], validation: Callable[[Weights, int], float]
) -> tuple[Weights, list[int]]:
    """Keep each member unless the average's score falls with it (Rame et al., 2022).

    `validation` scores an average of so many members. Returns the average, and who is in it.
    """
    mean, kept = next(members), [0]
    best = validation(mean, 1)
    for index, member in enumerate(members, 1):
        candidate = _with_member(mean, len(kept), member)
        if (score := validation(candidate, len(kept) + 1)) >= best:
            mean, best, kept = candidate, score, [*kept, index]
    return mean, kept


def _average(
    experiment: Experiment, files: Sequence[Path], greedy: bool, stop: StopFlag
) -> list[Path]:
    """Put the average into the algorithm. Returns the files that are in it."""
    algorithm = experiment.algorithm

    def install(weights: Weights, count: int) -> None:
        algorithm.load_weights(weights)
        if count > 1:
            refit_batch_norm(experiment, stop)

    def validation(weights: Weights, count: int) -> float:
        install(weights, count)
        scores, _ = evaluate(experiment, stop, last=False, targets=False)
        return selection_score(experiment, scores)

    first = checkpoints.read(files[0])
    install(first["weights"], 1)
    algorithm.steps, expected = first["step"] + 1, first["reference_output"]
    shape = algorithm.input_shape
    if expected is not None and not reference.reproduces(algorithm, shape, expected):
        raise UserError(
            f"The present code does not give the model of {files[0]}. Launch again first."
        )
    others = (checkpoints.read(file)["weights"] for file in files[1:])
    members = itertools.chain([first["weights"]], others)
    mean, kept = greedy_choice(members, validation if greedy else lambda *_: 0.0)
    install(mean, len(kept))
    return [files[index] for index in kept]


def run_task(payload: Any, site: Site, path: Path, stop: StopFlag) -> None:
    task, began, folder = msgspec.convert(payload, RunTask), time.monotonic(), RunFolder(path)
    site, method = (
        msgspec.structs.replace(task.site, device=site.device),
        task.run.hparams["average"],
    )
    members = [RunFolder(path.parent / name) for name in task.run.derived_from]
    infos = [info for member in members if (info := member.read_info())]
    files = [member.checkpoint("selected") for member in members]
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
        last_step = experiment.schedule.steps - 1
        if method == "ensemble":
            contents = {"members": [checkpoints.read(file) for file in files]}
            contents["classes"] = contents["members"][0].get("classes")  # type: ignore[assignment]
            model: Any = Ensemble(list(map(checkpoints.load, files)), len(experiment.data.classes))
            set_precision(model.to(experiment.device), experiment.precision)
            experiment.algorithm = model
        else:
            files = _average(experiment, files, method == "greedy", stop)
            contents = checkpoints.model_contents(experiment, last_step)
        scores, predictions = evaluate(experiment, stop, last=True)
        for name in CHECKPOINTS:
            write_predictions(path, name, to_store(experiment, predictions, last_step))
        record = msgspec.structs.replace(
            about,
            step=last_step,
            seconds=time.monotonic() - began,
            members=tuple(file.parent.name for file in files),
            draws=len(members),
        )
        checkpoints.save([folder.checkpoint("selected"), folder.checkpoint("last")], contents)
        write_json(folder.info, info)
        folder.write_results([record.line(scores, {})])
        write_bytes(folder.done, b"done")

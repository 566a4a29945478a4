"""Making and scoring one average, as a task. It leaves a folder like any run's."""

import itertools
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor

from dgfreq.averaging.plan import Merge
from dgfreq.errors import UserError
from dgfreq.files import lock_on, write_bytes, write_json
from dgfreq.networks.modes import set_precision
from dgfreq.runs.folder import FORMAT_VERSION, RunFolder, RunInfo
from dgfreq.signals import StopFlag
from dgfreq.spec import Site
from dgfreq.sweeps.titles import describe_run
from dgfreq.training import checkpoints, hardware, reference
from dgfreq.training.description import description
from dgfreq.training.ensemble import Ensemble
from dgfreq.training.experiment import Experiment
from dgfreq.training.scores import measure, refit_batch_norm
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
    precision = hardware.choose_precision(info.precision, device)
    return Experiment(settings.as_started(info), data, device, precision, splits)


def _with_member(mean: Weights, count: int, new: Weights) -> Weights:
    """The mean of `count` members and one more. Counters stay those of the first."""
    return {
        name: own.lerp(new[name], 1 / (count + 1)) if own.is_floating_point() else own
        for name, own in mean.items()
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
        return measure(experiment, stop, last=False, targets=False)["val_acc"]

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


def describe_task(payload: Any, folder: Path) -> str:
    merge = msgspec.convert(payload, Merge)
    title = f"{merge.spec.row_name or merge.spec.algorithm} ({merge.method})"
    return describe_run(title, merge.spec, folder)


def run_task(payload: Any, site: Site, folder: Path, stop: StopFlag) -> None:
    merge, began, own = msgspec.convert(payload, Merge), time.monotonic(), RunFolder(folder)
    members = [RunFolder(folder.parent / name) for name in merge.members]
    infos = [info for member in members if (info := member.read_info())]
    files = [member.checkpoint("selected") for member in members]
    site = msgspec.structs.replace(
        site, data_dir=site.data_dir or merge.data_dir, allow_partial_data=merge.allow_partial_data
    )
    with lock_on(folder):
        experiment = _experiment_of(infos[0], site)
        about = description(experiment, infos[0], site.data_dir, str(folder))
        last_step = experiment.schedule.steps - 1
        if merge.method == "ensemble":
            contents = {"members": [checkpoints.read(file) for file in files]}
            contents["classes"] = contents["members"][0].get("classes")  # type: ignore[assignment]
            model: Any = Ensemble(list(map(checkpoints.load, files)), len(experiment.data.classes))
            set_precision(model.to(experiment.device), experiment.precision)
            experiment.algorithm = model
        else:
            files = _average(experiment, files, merge.method == "greedy", stop)
            contents = checkpoints.model_contents(experiment, last_step)
        scores = measure(experiment, stop, last=True)

        searched = set.intersection(
            *(set(experiment.settings.as_started(i).searched) for i in infos)
        )
        spec = merge.spec
        args = msgspec.structs.replace(
            about.args, hparams=json.dumps(spec.hparams), hparams_seed=0, seed=spec.seed
        )
        fixed = {name: value for name, value in about.hparams.items() if name not in searched}
        record = msgspec.structs.replace(
            about,
            args=args,
            hparams=fixed | {"average": merge.method},
            searched=(),
            step=last_step,
            seconds=time.monotonic() - began,
            code=spec.code,
            vouched=any(info.vouched for info in infos),
            resumed_from=tuple(sorted({code for info in infos for code in info.resumed_from})),
            members=tuple(file.parent.name for file in files),
            draws=len(members),
        )
        checkpoints.save([own.checkpoint("selected"), own.checkpoint("last")], contents)
        write_json(
            own.info, msgspec.structs.replace(infos[0], spec=spec, format_version=FORMAT_VERSION)
        )
        own.write_results([record.line(scores, {})])
        write_bytes(own.done, b"done")

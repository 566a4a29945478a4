"""The models and datasets that an analysis covers."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from dgfreq.datasets.layout import key_of
from dgfreq.datasets.loose import LooseImages
from dgfreq.errors import UserError
from dgfreq.hparams import resolve
from dgfreq.inference.models import class_names, is_export, labels_by_key, open_model
from dgfreq.inference.origin import DataOrigin
from dgfreq.registry import DATASETS
from dgfreq.reporting.comparison import baseline_of
from dgfreq.reporting.entries import Entry
from dgfreq.reporting.grouping import BenchmarkRuns, dataset_names, group_runs
from dgfreq.reporting.selected import reported_picks
from dgfreq.reporting.selection import saved_pick
from dgfreq.runs.collect import Run, collect, distinct_names
from dgfreq.runs.folder import RunFolder
from dgfreq.runs.predictions import predictions_file
from dgfreq.spec import Site, target_name
from dgfreq.training.checkpoints import checkpoint_file


class Model(msgspec.Struct, frozen=True):
    """Where a model is, and what is known of it before it is opened.

    Attributes:
        checkpoint: a file, an exported folder or a timm name. Empty if there is no model.
        run: the run's folder, if the model is analysed on that run's data.
        history: (step, file) of the run's checkpoints over training.
        probe: the file of gradient spectra that the run has recorded, if any.
        predictions: "selected" or "last", if the run has stored this checkpoint's.
        classes, input_shape: of a model that was given with other data.
        predictions_as_labels: it lacks that data's classes, so its clean predictions serve.
    """

    checkpoint: str = ""
    run: str = ""
    history: list[tuple[int, str]] = []
    probe: str = ""
    predictions: str = ""
    classes: list[str] = []
    input_shape: tuple[int, ...] = ()
    predictions_as_labels: bool = False


class Subject(msgspec.Struct):
    """Some data and, unless that is analysed alone, a model. `columns` name them in tables."""

    source: DataOrigin
    columns: dict[str, Any]
    model: Model = Model()


def _subject(
    group: BenchmarkRuns, entry: Entry, run: Run, name: str, data_dir: str | None, last: bool
) -> Subject:
    folder, record = RunFolder(run.path), run.record
    files = (
        re.fullmatch(r"(?:model_)?step(\d+)\.(?:pt|pkl)", p.name) for p in folder.path.iterdir()
    )
    history = sorted((int(match[1]), str(folder.path / match[0])) for match in files if match)
    choice, which = saved_pick(run, last), "last" if last else "selected"
    if not run.by_domainbed:
        checkpoint = str(folder.checkpoint(which))
    elif not (checkpoint := dict(history).get(choice.step, "")):
        # DomainBed keeps only the last model, so that is the one whose accuracy counts.
        choice, checkpoint = saved_pick(run, last=True), str(folder.path / "model.pkl")
    targets, baseline = record.args.test_envs, baseline_of(entry, group.entries, "ERM")
    columns = {
        "dataset": name,
        "algorithm": entry.label,
        "target": target_name(group.domains, targets),
        "trial": record.args.trial_seed,
        "run": folder.path.name,
        "step": choice.step,
        "target_accuracy": choice.accuracy(targets),
        "run_digest": run.digest(),
        "_method": entry.algorithm,
        "_baseline": baseline.label if baseline else "",
    }
    probe = str(folder.gradient_spectra) if folder.gradient_spectra.exists() else ""
    stored = which if predictions_file(run.path, which).exists() else ""
    model = Model(checkpoint, run.path, history, probe, stored)
    return Subject(DataOrigin.of(run, data_dir), columns, model)


def find_models(
    input_dirs: Sequence[str | Path], data_dir: str | None, every_run: bool, last: bool
) -> list[Subject]:
    """The runs behind the current rows of the usual table, or `every_run` that has finished."""
    collection = collect(input_dirs)
    groups, subjects = group_runs(collection.runs)[0], []
    # A run that is named by itself is wanted, whatever has become of it.
    alone = len(collection.finished) == 1 and Path(collection.finished[0].path) in {
        Path(folder).expanduser().resolve() for folder in input_dirs
    }
    for name, group in zip(dataset_names(groups), groups, strict=True):
        if every_run or alone:
            runs = [(entry, run) for entry in group.entries for run in entry.runs]
        else:
            runs = [(entry, pick.run) for entry, pick in reported_picks(group)]
        for entry, run in runs:
            if not run.overwritten:
                subjects.append(_subject(group, entry, run, name, data_dir, last))
    # The figures tell models apart by this column, and two sweeps may use the same folder names.
    names = distinct_names(subject.model.run for subject in subjects)
    for subject in subjects:
        subject.columns["run"] = names[subject.model.run]
    return subjects


def find_dataset(name: str, hparams: Mapping[str, Any] | None, site: Site) -> list[Subject]:
    values = resolve(DATASETS.get(name).space(), hparams or {})
    return [Subject(DataOrigin(name, values, site.data_dir), {"dataset": name})]


def _name_and_checkpoint(source: str, last: bool) -> tuple[str, str]:
    if not (path := Path(source).expanduser()).exists():
        return source, source
    path = path.resolve()
    is_run = path.is_dir() and not is_export(path)
    return str(path), str(checkpoint_file(path, "last" if last else "selected") if is_run else path)


def given_models(
    sources: Sequence[str], site: Site, image_size: int | None, last: bool
) -> list[Subject]:
    """`--model`: any models, each on all images of `site.data_dir`."""
    if not site.data_dir:
        raise UserError("--model needs --data_dir, a folder or a table of images.")
    folder, models, known = LooseImages(site.data_dir), {}, []
    folder.find_classes(())  # An empty folder is refused before any weights are fetched.
    for name, checkpoint in (_name_and_checkpoint(source, last) for source in sources):
        network = open_model(checkpoint, image_size=image_size, text_classes=folder.classes)
        if image_size not in (None, size := network.input_shape[1]):
            raise UserError(f"{name} takes {size} px. Only a timm name takes others.")
        classes = class_names(network, checkpoint)
        models[name] = Model(checkpoint, classes=classes, input_shape=tuple(network.input_shape))
        known.append(set(labels_by_key(network, classes)))
    folder.find_classes(set.union(*known))
    lacks_classes = not set(map(key_of, folder.classes)) <= set.intersection(*known)

    names, subjects = distinct_names(models), []
    about = {"trial": 0, "step": 0, "_baseline": next(iter(names.values()))}
    about["labels"] = "own predictions" if lacks_classes else "folders"
    for name, model in models.items():
        data = DataOrigin("", folder.hparams | {"image_size": model.input_shape[1]}, site.data_dir)
        columns = {"dataset": folder.title, "algorithm": names[name], "run": names[name]} | about
        model = msgspec.structs.replace(model, predictions_as_labels=lacks_classes)
        subjects.append(Subject(data, columns, model))
    return subjects

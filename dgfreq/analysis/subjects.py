"""The models and datasets that an analysis covers."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from dgfreq.inference.origin import DataOrigin
from dgfreq.protocols import protocol_named
from dgfreq.reporting.comparison import baseline_of
from dgfreq.reporting.entries import Entry
from dgfreq.reporting.grouping import BenchmarkRuns, dataset_names, group_runs
from dgfreq.reporting.selected import reported_picks
from dgfreq.reporting.selection import saved_pick
from dgfreq.runs.collect import Run, collect, distinct_names
from dgfreq.runs.folder import RunFolder
from dgfreq.spec import target_name


class Subject(msgspec.Struct):
    """A run's model, a model that was given with a folder of images, or a dataset.

    Attributes:
        columns: what identifies it in tables.
        run: the run's folder, if the data is that run's own.
        checkpoint: a file, an exported folder or a timm name. Empty for a dataset.
        history: (step, file) of its checkpoints over training.
        classes, input_shape: of a given model.
        own_predictions: the folder's classes are not the model's, so its predictions are the
            labels.
    """

    source: DataOrigin
    columns: dict[str, Any]
    run: str = ""
    checkpoint: str = ""
    history: list[tuple[int, str]] = []
    probe: str = ""
    seconds_per_image: float = 0.0
    classes: list[str] = []
    input_shape: tuple[int, ...] = ()
    own_predictions: bool = False


def _subject(
    group: BenchmarkRuns, entry: Entry, run: Run, name: str, data_dir: str | None, last: bool
) -> Subject:
    folder, record = RunFolder(run.path), run.record
    files = (
        re.fullmatch(r"(?:model_)?step(\d+)\.(?:pt|pkl)", p.name) for p in folder.path.iterdir()
    )
    history = sorted((int(match[1]), str(folder.path / match[0])) for match in files if match)
    choice = saved_pick(run, last)
    if not run.by_domainbed:
        checkpoint = str(folder.checkpoint("last" if last else "selected"))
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
    sources = 1 if protocol_named(record.protocol).by_epochs else len(group.domains) - len(targets)
    # A training step costs about three forward passes.
    seconds = (record.step_time or 0) / (3 * sources * record.hparams.get("batch_size", 32))
    probe = str(folder.gradient_spectra) if folder.gradient_spectra.exists() else ""
    origin = DataOrigin.of(run, data_dir)
    return Subject(origin, columns, run.path, checkpoint, history, probe, seconds)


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
    names = distinct_names(subject.run for subject in subjects)
    for subject in subjects:
        subject.columns["run"] = names[subject.run]
    return subjects

"""A task for each model or dataset. It leaves a file for each diagnostic, which is their cache."""

import json
import signal
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from dgfreq.analysis.bench import Bench
from dgfreq.analysis.catalogue import Options, diagnostic_named
from dgfreq.analysis.passes import bench_radii
from dgfreq.analysis.subjects import Model, Subject
from dgfreq.datasets.cache import file_stamps
from dgfreq.errors import Interrupted, UserError, counted
from dgfreq.files import code_version, digest, read_json, write_bytes, write_json
from dgfreq.reporting.marks import listed
from dgfreq.runs.folder import RunFolder
from dgfreq.runs.predictions import predictions_file
from dgfreq.signals import StopFlag
from dgfreq.spec import Site
from dgfreq.tasks.child import in_child
from dgfreq.tasks.config import Launcher
from dgfreq.tasks.dispatch import dispatch
from dgfreq.tasks.work import Work
from dgfreq.training.code import code_behind
from dgfreq.training.hardware import choose_device

# In a task's folder: by diagnostic, why it has no result.
_PROBLEMS = "problems.json"


class Job(msgspec.Struct):
    """All the diagnostics of one subject, which one task measures.

    Attributes:
        results: by diagnostic, the name of its file, which lies beside the task's folder.
    """

    subject: Subject
    options: Options
    results: dict[str, str]


def describe_task(payload: Any, folder: Path) -> str:
    columns = payload["subject"]["columns"]
    if "algorithm" not in columns:
        return f"the images of {columns['dataset']}"
    run = f", target {columns['target']}, seed {columns['trial']}" if "target" in columns else ""
    return f"{columns['algorithm']} on {columns['dataset']}{run}"


def run_task(payload: Any, site: Site, folder: Path, stop: StopFlag) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Each result is saved, so it ends at once.
    job, problems = msgspec.convert(payload, Job), {}
    (folder / _PROBLEMS).unlink(missing_ok=True)
    bench = Bench(job.subject, job.options, site)
    for name, file in job.results.items():
        if (result := folder.parent / file).exists():
            continue
        if stop:
            raise Interrupted
        try:
            table = diagnostic_named(name).measure(bench)
            write_bytes(result, json.dumps({} if table is None else table.to_dict("list")).encode())
        except (UserError, ValueError) as error:
            problems[name] = str(error)
        except Exception as error:  # A plugin's fault must not cost the other diagnostics.
            traceback.print_exc()
            problems[name] = f"{error!r}. See {RunFolder(folder).log}."
    if problems:
        write_json(folder / _PROBLEMS, problems)
        raise UserError(f"{', '.join(problems)} could not be measured.")
    write_bytes(RunFolder(folder).done, b"done")


def _data_states(subjects: Sequence[Subject], site: Site) -> Iterator[tuple[str, str]]:
    """For each, what identifies its data, or else why that cannot be used. Fills the caches."""
    loaded: dict[str, Any] = {}
    for subject in subjects:
        try:
            dataset = subject.source.dataset(site)
            key = digest(dataset.name, subject.source.data_dir, dataset.hparams)
            if key not in loaded:
                loaded[key] = dataset, dataset.load()
            dataset, data = loaded[key]
            if subject.source.spec:
                subject.source.splits(dataset, data)  # Refuses other images than the run's.
            corrupted = [(key, part.content) for key, part in data.corruptions.items()]
            names = [str(name) for name in (*data.classes, *dataset.domain_names())]
            yield digest(data.fingerprint, corrupted, names), ""
        except UserError as error:
            yield "", f"{subject.columns['dataset']}: {error}"


def _version(name: str) -> str:
    """A hash of the code that a diagnostic's result depends on."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    definition: type = type(diagnostic_named(name))
    return digest(name, code_version(), sources, code_behind(definition).version)


def _model_state(model: Model) -> Any:
    """What identifies a model's files. A timm name has none."""
    if (path := Path(model.checkpoint)).is_absolute() and path.is_dir():
        return file_stamps(sorted(map(str, path.iterdir())))
    files = [model.checkpoint, model.probe, *(file for _, file in model.history)]
    files += [str(predictions_file(model.run, model.predictions))] if model.predictions else []
    return model.checkpoint if not path.is_absolute() else file_stamps(list(filter(None, files)))


def _plan(
    names: Sequence[str], subjects: Sequence[Subject], options: Options, site: Site, local: bool
) -> tuple[list[Job], list[str]]:
    """The jobs, and what is left out. It runs the user's code."""
    if local:
        choose_device(site.device)
    diagnostics = {name: diagnostic_named(name) for name in names}
    versions = {name: _version(name) for name in names}
    class_map = Path(options.class_map).expanduser()
    settings = options, class_map.read_bytes() if class_map.is_file() else None
    jobs, problems, pictured = [], [], set()
    for subject, (data, problem) in zip(subjects, _data_states(subjects, site), strict=True):
        model = subject.model
        kind = "model" if model.checkpoint else "data"
        wanted = [name for name in names if kind == diagnostics[name].OF]
        if model.run and not Path(model.checkpoint).exists():
            problem = f"There is no checkpoint {model.checkpoint}."
        stored = [name for name in wanted if diagnostics[name].is_stored(model)]
        if problem and stored != wanted:
            problems.append(problem)
            wanted = stored
        row = digest([subject.columns.get(key) for key in ("dataset", "algorithm", "target")])
        if row in pictured:
            wanted = [name for name in wanted if not diagnostics[name].ONE_SEED]
        elif not problem:
            pictured.add(row)
        split = subject.source.hparams, subject.source.spec
        key = digest(split, data, _model_state(model), model.predictions_as_labels, settings)
        if results := {name: f"{digest(key, versions[name])}.json" for name in wanted}:
            jobs.append(Job(subject, options, results))
    return jobs, problems


def _read(file: Path, subject: Subject) -> pd.DataFrame:
    """A result, after the subject's columns."""
    table = pd.DataFrame(json.loads(file.read_bytes()))
    columns = dict(subject.columns)
    if "labels" in columns:  # Each domain is a target of a given model.
        columns["target"] = table.get("domain", columns["dataset"])
    about = pd.DataFrame({k: v for k, v in columns.items() if k not in table}, table.index)
    return pd.concat([about, table], axis=1)


def measure_all(
    names: Sequence[str],
    subjects: Sequence[Subject],
    options: Options,
    site: Site,
    launcher: Launcher,
    cache: Path,
) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """Measure each subject, and the models' datasets. Returns the tables, and what is left out."""
    if not subjects:
        return {}, ["No run has finished, so there is nothing to analyse."]
    models = [subject for subject in subjects if subject.model.checkpoint]
    sources = {subject.columns["dataset"]: subject.source for subject in reversed(models)}
    subjects = [*subjects, *(Subject(source, {"dataset": k}) for k, source in sources.items())]
    sizes = [subject.model.input_shape[1] for subject in models if subject.model.input_shape]
    if sizes and not options.radii:  # Models of several sizes are compared at the same frequencies.
        options = msgspec.structs.replace(options, radii=tuple(bench_radii(min(sizes))))
    local = launcher.command_launcher == "local"
    jobs, problems = in_child(lambda: _plan(names, subjects, options, site, local), site.plugins)
    work, todo = Work(__name__, {}, site, 2**32), []
    for job in jobs:
        if missing := [name for name, file in job.results.items() if not (cache / file).exists()]:
            todo += missing
            task = digest(job.results)
            work.payloads[task] = msgspec.to_builtins(job)
            work.groups[task] = digest(job.subject.columns.get("algorithm"), missing)
            RunFolder(cache / task).done.unlink(missing_ok=True)
    print(f"{counted(len(todo), 'result')} to compute.", flush=True)
    if any("tsne" in name for name in todo):
        work.imports.append("sklearn.manifold")
    if models:
        work.imports.append("timm")
    state = dispatch(work, cache, launcher, wait=True) if todo else None

    parts, failed = defaultdict(list), defaultdict(list)
    for job in jobs:
        task, subject = digest(job.results), job.subject
        for name, file in job.results.items():
            if (cache / file).exists():
                if len(table := _read(cache / file, subject)):
                    parts[name].append(table)
                continue
            assert state
            failure = state.failures.get(task)
            cause = failure.cause if failure else f"It was stopped. See {state.log_of(task)}."
            cause = (read_json(cache / task / _PROBLEMS) or {}).get(name, cause)
            what = subject.model.run or subject.model.checkpoint or subject.columns["dataset"]
            failed[name, cause].append(what)
    for (name, cause), which in failed.items():
        problems.append(cause if which[0] in cause else f"{name} of {listed(which, ', ')}: {cause}")
    return {name: pd.concat(tables, ignore_index=True) for name, tables in parts.items()}, problems

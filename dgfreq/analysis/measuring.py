"""Planning the tasks of an analysis, running them, and reading their results."""

import datetime
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import pandas as pd

from dgfreq.analysis import jobs
from dgfreq.analysis.catalogue import Options, diagnostic_named
from dgfreq.analysis.jobs import DataState, Job
from dgfreq.analysis.subjects import Subject
from dgfreq.datasets.cache import file_stamps
from dgfreq.errors import counted
from dgfreq.files import code_version, digest, read_json
from dgfreq.runs.folder import RunFolder
from dgfreq.spec import Site
from dgfreq.tasks.child import in_child
from dgfreq.tasks.config import Launcher
from dgfreq.tasks.dispatch import dispatch
from dgfreq.tasks.work import Work
from dgfreq.training.code import code_behind
from dgfreq.training.hardware import choose_device


def _version(name: str) -> str:
    """A hash of the code that a diagnostic's result depends on."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    definition: type = type(diagnostic_named(name))
    return digest(name, code_version(), sources, code_behind(definition).version)


def _files(subject: Subject) -> list[str]:
    """The files that a subject's results depend on. A timm name has none."""
    if (path := Path(subject.checkpoint)).is_absolute() and path.is_dir():
        return sorted(map(str, path.iterdir()))
    files = [subject.checkpoint, subject.probe, *(file for _, file in subject.history)]
    return [file for file in files if Path(file).is_absolute()]


def _plan(
    names: Sequence[str], subjects: Sequence[Subject], options: Options, site: Site, local: bool
) -> tuple[list[tuple[Job, float]], list[str]]:
    """Each job with its seconds per pass, and what is left out. It runs the user's code."""
    if local:
        choose_device(site.device)
    diagnostics = {name: (diagnostic_named(name), _version(name)) for name in names}
    states: list[DataState] = jobs.check_data(subjects, site, options.images)
    planned, problems, pictured = [], [], set()
    for subject, data in zip(subjects, states, strict=True):
        row = digest([subject.columns.get(key) for key in ("dataset", "algorithm", "target")])
        kind = "model" if subject.checkpoint else "data"
        if not (own := [name for name, (one, _) in diagnostics.items() if kind == one.OF]):
            continue
        if subject.run and not Path(subject.checkpoint).exists():
            problem = f"There is no checkpoint {subject.checkpoint}."
        else:
            problem = data.problem and f"{subject.columns['dataset']}: {data.problem}"
        if problem:
            # Gradient spectra may come from the probe or from other checkpoints.
            spared = subject.probe or (subject.history and not data.problem)
            kept = [name for name in own if name == "gradients" and spared]
            problems += [problem] if kept != own else []
            own = kept
        if row in pictured:
            own = [name for name in own if not diagnostics[name][0].ONE_SEED]
        elif not problem:
            pictured.add(row)
        model = file_stamps(_files(subject)) if _files(subject) else subject.checkpoint
        key = digest(subject.source.spec, subject.own_predictions, data.fingerprint, model, options)
        results = {name: f"{digest(key, diagnostics[name][1])}.json" for name in own}
        if results:
            planned.append(
                (Job(subject, options, results), data.images * subject.seconds_per_image)
            )
    return planned, problems


def _announce(todo: Sequence[tuple[str, float]], passes: Mapping[str, float]) -> None:
    text = f"{counted(len(todo), 'result')} to compute."
    if (seconds := sum(passes[name] * per_pass for name, per_pass in todo)) > 60:
        text += (
            f" That is about {datetime.timedelta(minutes=round(seconds / 60))} in turn, at the "
            "pace of the runs' own device. A lower --max_images shortens it."
        )
    print(text, flush=True)


def _read(file: Path, subject: Subject) -> pd.DataFrame:
    """A result, after the subject's columns."""
    table = pd.DataFrame(json.loads(file.read_bytes()))
    columns = dict(subject.columns)
    if subject.checkpoint and not subject.run:  # Each domain is a target of a given model.
        columns["target"] = table.get("domain", columns["dataset"])
    about = pd.DataFrame({k: v for k, v in columns.items() if k not in table}, table.index)
    return pd.concat([about, table], axis=1)


def measure_all(
    passes: Mapping[str, float],
    subjects: Sequence[Subject],
    options: Options,
    site: Site,
    launcher: Launcher,
    cache: Path,
) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """The table of each diagnostic in `passes`, and what had to be left out."""
    local = launcher.command_launcher == "local"
    planned, problems = in_child(
        lambda: _plan(list(passes), subjects, options, site, local), site.plugins
    )
    work, todo = Work(jobs.__name__, {}, site, 2**32), []
    for job, per_pass in planned:
        if missing := [name for name, file in job.results.items() if not (cache / file).exists()]:
            todo += [(name, per_pass) for name in missing]
            work.payloads[digest(job.results)] = msgspec.to_builtins(job)
            RunFolder(cache / digest(job.results)).done.unlink(missing_ok=True)
    _announce(todo, passes)
    if any("tsne" in name for name, _ in todo):
        work.imports.append("sklearn.manifold")
    if any(subject.checkpoint for subject in subjects):
        work.imports.append("timm")
    state = dispatch(work, cache, launcher, wait=True) if todo else None

    parts = defaultdict(list)
    for job, _ in planned:
        task, subject = digest(job.results), job.subject
        for name, file in job.results.items():
            if (cache / file).exists():
                if len(table := _read(cache / file, subject)):
                    parts[name].append(table)
                continue
            assert state
            failure = state.failures.get(task)
            cause = failure.cause if failure else f"It was stopped. See {state.log_of(task)}."
            cause = (read_json(cache / task / jobs.PROBLEMS) or {}).get(name, cause)
            what = subject.run or subject.checkpoint or subject.columns["dataset"]
            problems.append(cause if what in cause else f"{name} of {what}: {cause}")
    return {name: pd.concat(own, ignore_index=True) for name, own in parts.items()}, problems

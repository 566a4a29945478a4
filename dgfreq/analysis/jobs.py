"""A task for each model or dataset. It leaves a file for each diagnostic, which is their cache."""

import json
import signal
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dgfreq.analysis.bench import Bench
from dgfreq.analysis.catalogue import Options, diagnostic_named
from dgfreq.analysis.subjects import Subject
from dgfreq.errors import Interrupted, UserError
from dgfreq.files import digest, write_bytes, write_json
from dgfreq.runs.folder import RunFolder
from dgfreq.signals import StopFlag
from dgfreq.spec import Site

# In a task's folder: by diagnostic, why it has no result.
PROBLEMS = "problems.json"


class Job(msgspec.Struct):
    """All the diagnostics of one subject, which one task measures.

    Attributes:
        results: by diagnostic, the name of its file, which lies beside the task's folder.
    """

    subject: Subject
    options: Options
    results: dict[str, str]


class DataState(NamedTuple):
    """Either why a subject's data cannot be used, or what identifies it."""

    problem: str = ""
    fingerprint: str = ""
    images: int = 0


def check_data(subjects: Sequence[Subject], site: Site, max_images: int) -> list[DataState]:
    """Load each dataset once, which also fills its cache."""
    loaded: dict[str, Any] = {}
    states = []
    for subject in subjects:
        try:
            dataset = subject.source.dataset(site)
            key = digest(dataset.name, subject.source.data_dir, dataset.hparams)
            if key not in loaded:
                loaded[key] = dataset, dataset.load()
            dataset, data = loaded[key]
            held = data.domains
            if subject.source.spec.test_envs:
                splits = subject.source.splits(dataset, data)
                held = [splits.held_out(env) for env in range(len(held))]
            corrupted = [(key, part.content) for key, part in data.corruptions.items()]
            names = [str(name) for name in (*data.classes, *dataset.domain_names())]
            images = sum(min(len(rows), max_images or len(rows)) for rows in held)
            states.append(DataState("", digest(data.fingerprint, corrupted, names), images))
        except UserError as error:
            states.append(DataState(str(error)))
    return states


def describe_task(payload: Any, folder: Path) -> str:
    columns = payload["subject"]["columns"]
    if "algorithm" not in columns:
        return f"the images of {columns['dataset']}"
    run = f", target {columns['target']}, seed {columns['trial']}" if "target" in columns else ""
    return f"{columns['algorithm']} on {columns['dataset']}{run}"


def run_task(payload: Any, site: Site, folder: Path, stop: StopFlag) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Each result is saved, so it ends at once.
    job, problems = msgspec.convert(payload, Job), {}
    (folder / PROBLEMS).unlink(missing_ok=True)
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
        write_json(folder / PROBLEMS, problems)
        raise UserError(f"{', '.join(problems)} could not be measured.")
    write_bytes(RunFolder(folder).done, b"done")

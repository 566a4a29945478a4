"""Running diagnostics over runs, models or a dataset, and writing their results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pandas as pd

from dgfreq.analysis.base import Sweeps
from dgfreq.analysis.catalogue import BUILT_IN, Options, all_names, diagnostic_named
from dgfreq.analysis.findings import findings_from
from dgfreq.analysis.output import Output, present_all
from dgfreq.errors import UserError
from dgfreq.files import make_writable_folder, write_bytes
from dgfreq.reporting import leaderboard
from dgfreq.reporting.page import Finding, page
from dgfreq.reporting.tables import Leaderboard
from dgfreq.spec import RunSpec, Site
from dgfreq.tasks.child import in_child
from dgfreq.tasks.config import Launcher
from dgfreq.tasks.dispatch import check_launcher

_OPTIONS, _SITE, _LAUNCHER = Options(), Site(), Launcher()


@dataclass
class Findings:
    """What `analyze` found.

    Attributes:
        tables: by diagnostic.
        problems: what had to be left out.
        sentences: those that open a report.
        undrawn: by diagnostic, the sentence that stands in for a figure with nothing to show.
    """

    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    sentences: list[Finding] = field(default_factory=list)
    undrawn: dict[str, str] = field(default_factory=dict)


class _Needed(NamedTuple):
    """The diagnostics that were asked for, and by name the passes of those to be measured."""

    wanted: list[str]
    passes: dict[str, float]


def _needed(names: Sequence[str]) -> _Needed:
    wanted = list(dict.fromkeys(name for name in names if name != "report"))
    uses = [used for name in wanted for used in diagnostic_named(name).USES]
    wanted = all_names() if "report" in names else wanted
    diagnostics = {name: diagnostic_named(name) for name in (*wanted, *uses)}
    measured = {k: own.PASSES for k, own in diagnostics.items() if own.OF in ("model", "data")}
    return _Needed(wanted, measured)


def _measure(
    passes: Mapping[str, float],
    subjects: list[Any],
    options: Options,
    site: Site,
    launcher: Launcher,
    output: Path,
) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """Measure each model, and each of their datasets once."""
    from dgfreq.analysis.inputs import default_radii
    from dgfreq.analysis.measuring import measure_all
    from dgfreq.analysis.subjects import Subject

    if not subjects:
        return {}, ["No run has finished, so there is nothing to analyse."]
    models = [subject for subject in subjects if subject.checkpoint]
    sources = {model.columns["dataset"]: model.source for model in reversed(models)}
    subjects = subjects + [Subject(source, {"dataset": name}) for name, source in sources.items()]
    if sizes := [model.input_shape[1] for model in models if model.input_shape]:
        # Models of several sizes are compared at the same frequencies.
        radii = options.radii or tuple(default_radii(min(sizes)))
        options = msgspec.structs.replace(options, radii=radii)
    return measure_all(passes, subjects, options, site, launcher, output / ".cache")


def _subjects(
    sweeps: Sweeps,
    dataset: RunSpec | None,
    models: Sequence[str],
    image_size: int | None,
    site: Site,
    last: bool,
) -> list[Any]:
    from dgfreq.analysis.external_models import given_models
    from dgfreq.analysis.subjects import Subject, find_models
    from dgfreq.inference.origin import DataOrigin

    if dataset:
        return [Subject(DataOrigin(dataset, site.data_dir), {"dataset": dataset.dataset})]
    if models:
        return in_child(lambda: given_models(models, site, image_size, last), site.plugins)
    return find_models(sweeps.folders, site.data_dir, sweeps.every_run, last)


def _write_page(
    sweeps: Sweeps, outputs: Mapping[str, Output], result: Findings, folder: Path
) -> None:
    board = Leaderboard([], [])
    if sweeps.folders:
        indicators = folder if "indicators" in result.tables else None
        board = leaderboard(sweeps.folders, ["usual"], diagnostics=indicators)
    sections = [own.section for own in outputs.values() if own.section]
    html = page("Frequency-bias report", board, sections, result.problems, result.sentences)
    write_bytes(folder / "index.html", html.encode())


def analyze(
    names: Sequence[str],
    input_dirs: Sequence[str | Path],
    output_dir: str | Path,
    options: Options = _OPTIONS,
    site: Site = _SITE,
    launcher: Launcher = _LAUNCHER,
    dataset: RunSpec | None = None,
    every_run: bool = False,
    last: bool = False,
    models: Sequence[str] = (),
    image_size: int | None = None,
) -> Findings:
    """Write the named diagnostics into `output_dir`. "report" means all, and `index.html`.

    It forks, so call it before the process has used CUDA or computed with torch.

    Args:
        dataset: analyse this dataset alone, instead of the runs in `input_dirs`.
        every_run: all finished runs, not only those that the leaderboard reports.
        last: each run's last checkpoint, not its selected one.
        models: timm names, exported folders or runs, to analyse on the images in `site.data_dir`.
        image_size: for the timm names among them.
    """
    for name in BUILT_IN:  # Imported here once, and not by each child.
        if name in names or "report" in names:
            diagnostic_named(name)
    needed = in_child(lambda: _needed(names), site.plugins)
    sweeps = Sweeps([] if dataset or models else input_dirs, every_run)
    for folder in sweeps.folders:
        if not Path(folder).expanduser().is_dir():
            raise UserError(f"--input_dir {folder} is not a folder.")
    output, result = Path(output_dir).resolve(), Findings()
    measured: dict[str, pd.DataFrame] = {}
    subjects = _subjects(sweeps, dataset, models, image_size, site, last) if needed.passes else []
    for note in check_launcher(output / ".cache", launcher):
        print(f"note: {note}")
    make_writable_folder(output)
    if needed.passes:
        measured, result.problems = _measure(
            needed.passes, subjects, options, site, launcher, output
        )

    outputs = present_all(needed.wanted, measured, sweeps, output, site.plugins)
    result.tables = measured | {k: own.table for k, own in outputs.items() if len(own.table)}
    if "report" not in names and not result.problems:
        result.problems = [f"{k}: it needs {o.needs}." for k, o in outputs.items() if o.needs]
    result.problems += [own.problem for own in outputs.values() if own.problem]
    result.problems = list(dict.fromkeys(result.problems))
    result.sentences = findings_from({name: own.summary for name, own in outputs.items()})
    for section in (own.section for own in outputs.values() if own.section):
        if not any(exhibit.plate for exhibit in section.exhibits):
            result.undrawn[section.name] = " ".join(own.caption for own in section.exhibits)
    if "report" in names:
        _write_page(sweeps, outputs, result, output)
    return result

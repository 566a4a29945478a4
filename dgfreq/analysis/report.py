"""Running diagnostics over runs, models or a dataset, and writing their results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from dgfreq.analysis.base import Sweeps
from dgfreq.analysis.catalogue import BUILT_IN, Options, diagnostic_named, wanted_names
from dgfreq.analysis.comparisons import Comparison, compare
from dgfreq.analysis.findings import best_methods, differences
from dgfreq.analysis.output import Output, comparisons_section, present_all
from dgfreq.errors import UserError
from dgfreq.files import make_writable_folder, write_bytes
from dgfreq.reporting import leaderboard
from dgfreq.reporting.page import Finding, page
from dgfreq.reporting.tables import Leaderboard
from dgfreq.spec import Site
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


def _needed(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The diagnostics that were asked for, and those that must be measured for them."""
    wanted = wanted_names(names)
    uses = [used for name in wanted for used in diagnostic_named(name).USES]
    needed = dict.fromkeys([*wanted, *uses])
    return wanted, [name for name in needed if diagnostic_named(name).OF in ("model", "data")]


def _write_page(
    sweeps: Sweeps,
    outputs: Mapping[str, Output],
    comparisons: Sequence[Comparison],
    result: Findings,
    folder: Path,
) -> None:
    board = leaderboard(sweeps.folders, ["usual"]) if sweeps.folders else Leaderboard([], [])
    result.sentences[:0] = best_methods(board)
    report = {
        "sections": [output.section for output in outputs.values() if output.section],
        "comparisons": comparisons,
        "comparisons_section": comparisons and comparisons_section(comparisons, folder),
        "findings": result.sentences,
        "problems": result.problems,
    }
    write_bytes(folder / "index.html", page("Frequency-bias report", board, **report).encode())


def analyze(
    names: Sequence[str],
    input_dirs: Sequence[str | Path],
    output_dir: str | Path,
    options: Options = _OPTIONS,
    site: Site = _SITE,
    launcher: Launcher = _LAUNCHER,
    dataset: str | None = None,
    every_run: bool = False,
    last: bool = False,
    models: Sequence[str] = (),
    image_size: int | None = None,
    hparams: Mapping[str, Any] | None = None,
) -> Findings:
    """Write the named diagnostics into `output_dir`.

    "report" adds bands, reliance, indicators and those of plugins, and the page `index.html`.

    It forks, so call it before the process has used CUDA or computed with torch.

    Args:
        dataset, hparams: analyse the dataset of this name alone, instead of any runs.
        every_run: all finished runs, not only those that the leaderboard reports.
        last: each run's last checkpoint, not its selected one.
        models: timm names, exported folders or runs, to analyse on the images in `site.data_dir`.
        image_size: for the timm names among them.
    """
    for name in set(wanted_names(names)) & set(BUILT_IN):  # Imported once, not by each child.
        diagnostic_named(name)
    wanted, to_measure = in_child(lambda: _needed(names), site.plugins)
    sweeps = Sweeps([] if dataset or models else input_dirs, every_run)
    for folder in sweeps.folders:
        if not Path(folder).expanduser().is_dir():
            raise UserError(f"--input_dir {folder} is not a folder.")
    output, result = Path(output_dir).resolve(), Findings()
    measured, problems, cache = dict[str, pd.DataFrame](), list[str](), output / ".cache"
    for note in check_launcher(cache, launcher):
        print(f"note: {note}")
    if to_measure:  # Only now is torch imported.
        from dgfreq.analysis.measuring import measure_all
        from dgfreq.analysis.subjects import find_dataset, find_models, given_models

        if dataset:
            subjects = in_child(lambda: find_dataset(dataset, hparams, site), site.plugins)
        elif models:
            subjects = in_child(lambda: given_models(models, site, image_size, last), site.plugins)
        else:
            subjects = find_models(sweeps.folders, site.data_dir, every_run, last)
        measured, problems = measure_all(to_measure, subjects, options, site, launcher, cache)
    make_writable_folder(output)

    outputs = present_all(wanted, measured, sweeps, output, site.plugins)
    result.tables = measured | {k: out.table for k, out in outputs.items() if len(out.table)}
    if "report" not in names and not problems:
        problems = [f"{k}: it needs {out.needs}." for k, out in outputs.items() if out.needs]
    problems += [out.problem for out in outputs.values() if out.problem]
    result.problems = list(dict.fromkeys(problems))
    comparisons = compare([measure for out in outputs.values() for measure in out.measures])
    result.sentences = list(differences(comparisons))
    for name, out in outputs.items():
        result.sentences += out.sentences
        if out.section and not any(exhibit.plate for exhibit in out.section.exhibits):
            result.undrawn[name] = " ".join(exhibit.caption for exhibit in out.section.exhibits)
    if "report" in names:
        _write_page(sweeps, outputs, comparisons, result, output)
    return result

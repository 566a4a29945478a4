"""Optional leaderboard columns: the numbers per model that `dgfreq analyze` found."""

import csv
import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from dgfreq.errors import UserError
from dgfreq.files import read_text
from dgfreq.reporting.selected import SelectedRuns
from dgfreq.reporting.selection import Pick
from dgfreq.reporting.tables import Cell, Table, average
from dgfreq.runs.collect import Run

INDICATORS = {
    "low_reliance": "Low-band reliance",
    "high_reliance": "High-band reliance",
    "gradient_centroid": "Gradient centroid",
    "phase_reliance": "Phase reliance",
}
ANALYSED = "Analysed"
INDICATOR_TERMS = {
    "Low-band reliance": "accuracy on low-pass images, as a share of clean accuracy",
    "High-band reliance": "accuracy on high-pass images, as a share of clean accuracy",
    "Gradient centroid": "the mean frequency of the loss's gradient, in cycles per pixel",
    "Phase reliance": "accuracy with another class's amplitude, as a share of clean accuracy",
    ANALYSED: "how many of the row's models these means are over",
}
_FILE = "indicators.csv"


def analysis_folders(input_dirs: Iterable[str | Path], runs: Iterable[Run]) -> list[Path]:
    """Where `analyze` writes by default for these folders, or for the sweeps and runs in them."""
    given = {Path(folder).expanduser().resolve() for folder in input_dirs}
    below = {folder for run in runs for folder in (Path(run.path), Path(run.path).parent)}
    found = [f / "analysis" for f in given | below if (f / "analysis" / _FILE).exists()]
    return found or [min(given) / "analysis"]


def _by_name(folder_name: str, step: int, target_accuracy: float) -> tuple[str, int]:
    """The key of a model in a file of release 0.1.0, which has no digests."""
    return f"{folder_name} {target_accuracy:.6f}", step


def _read_row(row: Mapping[str, str]) -> tuple[tuple[str, int], dict[str, float]]:
    step = int(row["step"])
    if row.get("run_digest"):
        key = row["run_digest"], step
    else:
        key = _by_name(row["run"].removeprefix("'"), step, float(row["target_accuracy"]))
    return key, {name: float(row[name]) for name in ("images", *INDICATORS) if row[name]}


class Indicators:
    """The contents of `indicators.csv` in some folders."""

    def __init__(self, folders: Sequence[Path]) -> None:
        rows = [row for folder in folders for row in self._read(folder / _FILE)]
        # A model that was analysed twice keeps the result from more images.
        rows.sort(key=lambda row: (row[1].get("images", 0), list(row[1].values())))
        self._models = dict(rows)

    @staticmethod
    def _read(path: Path) -> list[tuple[tuple[str, int], dict[str, float]]]:
        if not path.exists():
            raise UserError(f"There is no {path}. Run `python -m dgfreq.analyze indicators` first.")
        rows = csv.DictReader(read_text(path).splitlines(), restval="")
        needed = {"run", "step", "target_accuracy", "images", *INDICATORS}
        if lacking := needed - set(rows.fieldnames or ()):
            raise UserError(f"{path} lacks the column {min(lacking)}. Run `dgfreq analyze` again.")
        try:
            return [_read_row(row) for row in rows if row["run"]]
        except ValueError as error:
            raise UserError(
                f"{path}, line {rows.line_num}: {error}. Run `dgfreq analyze` again."
            ) from None

    def of(self, pick: Pick) -> dict[str, float]:
        """A chosen checkpoint's indicators. Empty if it was not analysed."""
        run = pick.run
        named = _by_name(Path(run.path).name, pick.step, pick.accuracy(run.spec.test_envs))
        return self._models.get((run.digest(), pick.step)) or self._models.get(named, {})

    def value(self, name: str, pick: Pick) -> float | None:
        return self.of(pick).get(name)


def add_indicators(table: Table, selected: SelectedRuns, indicators: Indicators) -> None:
    table.columns += [*INDICATORS.values(), ANALYSED]
    for entry, row in zip(selected.entries, table.rows, strict=True):
        sets = dict.fromkeys(target.held for target in selected.layout.planned[entry])
        for name, column in INDICATORS.items():
            read = functools.partial(indicators.value, name)
            row.cells[column] = average([selected.cell(entry, held, read) for held in sets])
            row.cells[column].digits = 3
        picks = [pick for held in sets for pick in selected.picks[entry][held].values()]
        analysed = sum(bool(indicators.of(pick)) for pick in picks)
        row.cells[ANALYSED] = Cell(text=f"{analysed} of {len(picks)}")
    single_source = selected.group.example.record.single_source
    images = "held-out images" if single_source else "source validation images"
    table.notes.append(f"The indicators are means over the analysed models, on {images}.")

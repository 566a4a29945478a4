"""Optional leaderboard columns: the numbers per model that `dgfreq analyze` found."""

import csv
from pathlib import Path

from dgfreq.errors import UserError
from dgfreq.files import read_text
from dgfreq.reporting.accuracy import Selected
from dgfreq.reporting.tables import Cell, Table, average

INDICATORS = {
    "low_reliance": "Low-band reliance",
    "high_reliance": "High-band reliance",
    "gradient_centroid": "Gradient centroid",
    "phase_reliance": "Phase reliance",
}
Indicators = dict[tuple[str, str], dict[str, str]]


def read_indicators(folder: Path) -> Indicators:
    """The rows of `indicators.csv` by run folder name and step."""
    if not (path := folder / "indicators.csv").exists():
        raise UserError(f"There is no {path}. Run `python -m dgfreq.analyze indicators` first.")
    rows = csv.DictReader(read_text(path).splitlines())
    if missing := {"run", "step", *INDICATORS} - set(rows.fieldnames or ()):
        raise UserError(f"{path} lacks the column {min(missing)}. Run `dgfreq analyze` again.")
    return {(row["run"].removeprefix("'"), row["step"]): row for row in rows}


def add_indicators(table: Table, selected: Selected, indicators: Indicators) -> None:
    table.columns += INDICATORS.values()
    for row, (_, by_env) in zip(table.rows, selected, strict=False):
        for key, column in INDICATORS.items():
            cells = []
            for trials in by_env.values():
                found = {
                    trial: indicators.get((Path(c.run.path).name, str(c.step)), {}).get(key)
                    for trial, c in trials.items()
                }
                cells.append(Cell.over({t: float(v) for t, v in found.items() if v}))
            row.cells[column] = average(cells)
            row.cells[column].digits = 3
    table.notes.append(
        "The last four columns are measured on source validation images (the test set, for "
        "single-source data). A dash means that a chosen checkpoint was not analysed."
    )

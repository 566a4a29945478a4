"""Loss and accuracy over training."""

import pandas as pd

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic, Sweeps
from dgfreq.errors import counted
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.records_by_step import history
from dgfreq.reporting.sheet import Sheet

_MAIN = {
    "loss": "Training loss",
    "val_acc": "Source validation (%)",
    "target_acc": "Target accuracy (%)",
}
_NOT_DRAWN = r"trial|draw|step|epoch|step_time|mem_gb|seconds|val_(?!acc$).+|env\d+_(in|out)_.+"


@DIAGNOSTICS.register
class Training(Diagnostic):
    NAME, TITLE, OF = "training", "Training curves", "records"
    NEEDS = "runs with records, so give --input_dir"

    def measure(self, sweeps: Sweeps) -> pd.DataFrame:
        table = history(sweeps.folders, sweeps.every_run)
        # Until a run has finished none is selected, and all are worth watching.
        return table if len(table) else history(sweeps.folders)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        numbers = table.select_dtypes("number").dropna(axis=1, how="all").columns
        logged = numbers[~numbers.str.fullmatch(_NOT_DRAWN)]
        quantities = {k: v for k, v in _MAIN.items() if k in logged}
        quantities |= {name: name for name in logged if name not in _MAIN}
        # Draws and unfinished runs are no seeds of one curve.
        is_plain = bool(table["selected"].all())
        sheet = Sheet(table["target"].nunique())
        for key, name in quantities.items():
            scale = 100 if key in _MAIN and key != "loss" else 1
            for target, rows in table.groupby("target", sort=False):
                panel = sheet.panel(f"target {target}", "Step", name)
                panel.locator_params(axis="x", integer=True, nbins=4)
                if is_plain:
                    panels.seed_lines(sheet, panel, rows, "step", key, colours, scale)
                    continue
                for (label, _), run in rows.groupby(["algorithm", "run"], sort=False):
                    look = {"color": colours[str(label)], "lw": 0.7, "alpha": 0.6}
                    panel.plot(run["step"], scale * run[key], "." if len(run) == 1 else "-", **look)
        sheet.name_colours(table["algorithm"], colours)
        runs = counted(table["run"].nunique(), "run")
        sheet.note(
            f"From the {runs} behind the table." if is_plain else f"Each line is one of {runs}."
        )
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "How did training go? These are the runs' records at each evaluation. A loss is the "
            "mean since the evaluation before. A run with SWAD has one record, of its average."
        )

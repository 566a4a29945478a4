"""What a diagnostic is."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

Colours = Mapping[str, str]


class Sweeps(NamedTuple):
    """What a diagnostic of records measures on. `every_run` is `--runs all`."""

    folders: Sequence[str | Path]
    every_run: bool


class Measure(NamedTuple):
    """A share of images for each model, which the report compares between algorithms.

    Attributes:
        phrase: a sentence without its full stop, with the places {model} and {value}.
        table: rows of the diagnostic's table, with the share in the column "value". A model's rows
            are averaged. A column "variance" replaces the binomial one of a single image.
    """

    phrase: str
    table: pd.DataFrame


class Diagnostic:
    """A measurement with its figure, caption and summary. Register it with `DIAGNOSTICS`.

    A table has the columns that `measure` returned, after those that say what was measured: dataset
    and, for a model, algorithm, target, trial, run and step. Columns that start with _ stay out of
    the CSV file. `figure`, `caption` and `summary` get one dataset's rows at a time.

    Class attributes:
        NAME: the name of its subcommand and of its files.
        OF: what it measures. For "model", `measure` gets a `Bench` with a model, and for "data" one
            without. For "records", it gets the `Sweeps`. For "tables", `combine` does all the work.
        USES: the names of other diagnostics, whose tables `combine` gets.
        PASSES: about how many forward passes it takes per image. It only serves the time estimate.
        ONE_SEED: set it for a picture of one model. Only each row's first seed is then measured.
        NEEDS: the end of the sentence "It needs …", which is shown if there is nothing to measure.
    """

    NAME: ClassVar[str]
    TITLE: ClassVar[str] = ""
    OF: ClassVar[str] = "model"
    USES: ClassVar[tuple[str, ...]] = ()
    PASSES: ClassVar[float] = 1
    ONE_SEED: ClassVar[bool] = False
    NEEDS: ClassVar[str] = "checkpoints, so give --input_dir or --model"

    def measure(self, subject: Any) -> pd.DataFrame | None:
        """The table for one model, dataset or set of sweeps. None if it does not apply there."""
        raise NotImplementedError(f"{type(self).__name__} must define `measure`.")

    def combine(self, table: pd.DataFrame, used: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
        """The final table, from all of its measurements and the tables that it `USES`."""
        return table

    def other_tables(self, table: pd.DataFrame) -> Mapping[str, pd.DataFrame]:
        """Further CSV files, by name."""
        return {}

    def figure(self, table: pd.DataFrame, colours: Colours) -> Figure | str:
        """A `Sheet` or any other figure, or a sentence if there is nothing to show.

        Args:
            colours: by the column "algorithm". They are the same in all figures.
        """
        return "Its CSV file has the results."

    def caption(self, table: pd.DataFrame) -> str:
        """What was measured, and how to read it. The figure's own notes follow it."""
        return ""

    def summary(self, table: pd.DataFrame) -> Iterable[Measure | str]:
        """For the top of the report: measures to compare, and sentences that hold as they are."""
        return ()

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
    """A number for each model, which the report compares between algorithms.

    Attributes:
        phrase: a sentence without its full stop, with the places {model} and {value}.
        table: rows of the diagnostic's table, with the number in the column "value". A model's
            rows are averaged. Given models have no seeds, so they are compared on their sample of
            images. A column "variance" then replaces the binomial one of a single image.
        name: for the list of comparisons. The default is the diagnostic's title.
        is_share: show it in percent.
    """

    phrase: str
    table: pd.DataFrame
    name: str = ""
    is_share: bool = True


def without_guessers(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of algorithms that beat chance. A guess keeps its accuracy on any view."""
    means = table.groupby("algorithm")[["clean_accuracy", "chance", "images"]].transform("mean")
    error = (means["chance"] * (1 - means["chance"]) / means["images"]) ** 0.5
    return table[means["clean_accuracy"] > means["chance"] + 2 * error]


def share_of_clean(table: pd.DataFrame, accuracy: pd.Series) -> pd.DataFrame:
    """A `Measure`'s table: the accuracy over the clean one, with a bound on its variance."""
    clean = table["clean_accuracy"]
    deviation, clean_deviation = ((x * (1 - x)).abs() ** 0.5 for x in (accuracy, clean))
    bound = (deviation + accuracy / clean * clean_deviation) / clean
    return table.assign(value=accuracy / clean, variance=bound**2)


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
        ONE_SEED: set it for a picture of one model. Only each row's first seed is then measured.
        NEEDS: the end of the sentence "It needs …", which is shown if there is nothing to measure.
    """

    NAME: ClassVar[str]
    TITLE: ClassVar[str] = ""
    OF: ClassVar[str] = "model"
    USES: ClassVar[tuple[str, ...]] = ()
    ONE_SEED: ClassVar[bool] = False
    NEEDS: ClassVar[str] = "checkpoints, so give --input_dir or --model"

    def measure(self, subject: Any) -> pd.DataFrame | None:
        """The table for one model, dataset or set of sweeps. None if it does not apply there."""
        raise NotImplementedError(f"{type(self).__name__} must define `measure`.")

    def is_stored(self, model: Any) -> bool:
        """Whether the run has stored what `measure` needs, so that it takes no weights or data."""
        return False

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
        """What it asks, in plain words, and how to read the figure that follows it."""
        return ""

    def summary(self, table: pd.DataFrame) -> Iterable[Measure | str]:
        """For the top of the report: measures to compare, and sentences that hold as they are."""
        return ()

"""The inter-class variance of fixed HOG descriptors, beside the models'."""

from collections.abc import Mapping

import pandas as pd

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours
from dgfreq.analysis.bench import Bench
from dgfreq.analysis.diagnostics.variance import Variance, measure_variance
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet


@DIAGNOSTICS.register
class Hog(Variance):
    NAME, TITLE, OF, USES = "hog", "HOG comparison", "data", ("variance",)
    NEEDS = "images of 16 px or more, with two each of two classes"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        return measure_variance(bench, None) if bench.shape[1] >= 16 else None

    def combine(self, table: pd.DataFrame, used: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
        if "variance" not in used:
            return table
        models = panels.on_targets(used["variance"]).assign(_only_drawn=True)
        return pd.concat([table.assign(_only_drawn=False), models], ignore_index=True)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet | str:
        fixed = table["role"] != "target"
        if not fixed.all():  # Only the domains on which there are models to compare with.
            table = table[table["domain"].isin(table.loc[~fixed, "domain"])]
        table = table.assign(
            algorithm=table["algorithm"].where(~fixed, "HOG"),
            trial=table["trial"].where(~fixed, 0),
            target=table["domain"],
            role="target",
            labels="",
        )
        return super().figure(table, {**colours, "HOG": "#5F6F00"})

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "HOG is a fixed histogram of the directions of edges. Where it still separates the "
            "classes and a model does not, the model has ignored information. "
            + super().caption(table)
        )

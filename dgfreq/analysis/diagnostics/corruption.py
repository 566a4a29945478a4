"""Error on CIFAR-C."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
from torch import nn

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic, Measure
from dgfreq.analysis.bench import Bench
from dgfreq.analysis.inputs import (
    Images,
    Rows,
)
from dgfreq.analysis.passes import (
    accuracy,
)
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting import style
from dgfreq.reporting.sheet import Sheet
from dgfreq.training.scores import sample


def corruption_error(
    model: nn.Module,
    sets: Mapping[tuple[str, int], tuple[Images, Any]],
    batch_size: int | None = None,
) -> pd.DataFrame:
    """The error on each of `sets`, which maps (corruption, severity) to (images, labels).

    The columns are corruption, severity and error (0 to 1). Over all 75 sets of CIFAR-C, the mean
    error in percent is the mCE.
    """
    rows = [(*key, 1 - accuracy(model, *pair, batch_size)) for key, pair in sets.items()]
    return pd.DataFrame(rows, columns=["corruption", "severity", "error"])


@DIAGNOSTICS.register
class Corruption(Diagnostic):
    NAME, TITLE, PASSES = "corruption", "Corruption error", 0
    NEEDS = "CIFAR runs, and CIFAR-C in their --data_dir (see `dgfreq download`)"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        sets = {
            key: Rows(
                data,
                sample(data.domains[0], bench.options.images or len(data.labels)),
                bench.shape,
                bench.device,
            )
            for key, data in bench.data.corruptions.items()
        }
        if not sets:
            return None
        table = corruption_error(bench.model, {key: (x, x.labels) for key, x in sets.items()})
        return table.assign(images=[len(rows) for rows in sets.values()])

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        names = list(table["corruption"].unique())
        sheet = Sheet(height=round(1.2 + 0.16 * len(names), 1))
        panel = sheet.panel("", "Error (%)", margins=(1.25, 0.46, 0.14))
        for label, own in table.groupby("algorithm", sort=False):
            errors = 100 * own.groupby("corruption")["error"].mean().reindex(names)
            look = {"marker": style.marker(str(label), colours), "color": colours[str(label)]}
            panel.plot([*errors, errors.mean()], range(len(names) + 1), ls="", ms=4, **look)
        panel.set_yticks(range(len(names) + 1), [*names, "mean"])
        panel.invert_yaxis()
        sheet.name_colours(table["algorithm"], colours)
        panels.note_sample(sheet, table, "per corruption and severity")
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "Error on corrupted test images, averaged over severities and seeds; lower is better. "
            "The mean is the mCE only with all 15 corruptions and --max_images 0."
        )

    def summary(self, table: pd.DataFrame) -> Iterator[Measure]:
        yield Measure(
            "{model} is wrong on {value} of corrupted images", table.assign(value=table["error"])
        )

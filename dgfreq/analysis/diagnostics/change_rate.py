"""Gradient spectra under Mixup or CutMix, relative to those of ERM."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic
from dgfreq.analysis.diagnostics.gradients import over_training
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet

_MIXING = r"(?:DomainBed\.)?(?:InputMixup|Mixup|CutMix)"
_PLACE = ["dataset", "target", "trial", "domain", "role", "step", "ring"]


def change_rate(mixed: Any, plain: Any, scaled: bool = True) -> np.ndarray:
    """The relative change of gradient spectra from ERM's (`plain`) to Mixup's or CutMix's.

    `scaled` divides by the largest absolute rate, which keeps signs and zeros.
    """
    mixed, plain = np.asarray(mixed, float), np.asarray(plain, float)
    if mixed.shape != plain.shape:
        raise ValueError(f"The spectra differ in shape: {mixed.shape} and {plain.shape}.")
    rate = (mixed - plain) / np.maximum(plain, 1e-8)
    return rate / np.abs(rate).max() if scaled and rate.any() else rate


@DIAGNOSTICS.register
class ChangeRate(Diagnostic):
    NAME, TITLE, OF, USES = "change_rate", "Mixup and CutMix change rate", "tables", ("gradients",)
    NEEDS = (
        "runs of ERM and of InputMixup or CutMix with the same recipe and seed, trained with "
        "--gradient_probe or --save_model_every_checkpoint"
    )

    def combine(self, table: pd.DataFrame, used: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
        """Compare each Mixup or CutMix run with the ERM run of its recipe, target and seed."""
        if "_method" not in (spectra := used["gradients"]):
            return table
        mixed = spectra[spectra["_method"].str.fullmatch(_MIXING)]
        plain = spectra.groupby([*_PLACE, "algorithm"], as_index=False)["mean"].mean()
        plain = plain.rename(columns={"algorithm": "_baseline", "mean": "erm_mean"})
        paired = mixed.merge(plain, on=[*_PLACE, "_baseline"]).drop(columns=["std", "flat"])
        parts = []
        for _, own in paired.groupby(["dataset", "run", "domain"], sort=False):
            # Up to H/2 - 1. The rings beyond, about three in ten, lie only in the corners.
            own = own[own["ring"] < round((own["ring"].max() + 2) / 2**0.5)]
            pair = own["mean"], own["erm_mean"]
            parts.append(own.assign(rate=change_rate(*pair, False), scaled_rate=change_rate(*pair)))
        return pd.concat(parts, ignore_index=True) if parts else table

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        table = panels.on_targets(table)
        if table.groupby("run")["step"].nunique().max() == 1:
            quantities = {"Scaled change": table.assign(value=table["scaled_rate"])}
            return panels.lines_by_target(table, colours, "ring", panels.FREQUENCY, quantities)[0]
        look: Any = {"cmap": "RdBu_r", "vmin": -1, "vmax": 1}
        sheet, _ = over_training(table, "scaled_rate", "Scaled change", **look)
        sheet.note("Red is more, and blue less.")
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "How much more of the gradient a frequency gets than under ERM with the same recipe "
            "and seed, as a share of the run's largest change."
        )

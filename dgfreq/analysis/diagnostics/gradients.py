"""The spectrum of the loss's gradient with respect to the image, and how mixing changes it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic
from dgfreq.analysis.bench import Bench
from dgfreq.analysis.passes import Images, as_labels, batches
from dgfreq.files import read_json
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet
from dgfreq.training.probe import gradient_spectrum

_MIXING = r"(?:DomainBed\.)?(?:InputMixup|Mixup|CutMix)"
_PLACE = ["dataset", "target", "trial", "domain", "role", "step", "ring"]


def gradient_spectra(
    model: nn.Module, images: Images, labels: Any, batch_size: int | None = None
) -> pd.DataFrame:
    """The spectral density of the loss's gradient with respect to the images.

    The columns are ring, mean, std, images and flat. The last counts the images that were left out
    because their gradient has no spectrum.
    """
    labels = as_labels(labels, images)
    pairs = ((x, labels[index].to(x.device)) for index, x in batches(images, model, batch_size))
    return pd.DataFrame(gradient_spectrum(model, pairs))


def _over_training(
    table: pd.DataFrame, value: str, label: str, **colouring: Any
) -> tuple[Sheet, list[tuple[Any, pd.DataFrame]]]:
    """A map of `value` by step and frequency for each model, with each panel and its values."""
    sheet, drawn = Sheet(table["algorithm"].nunique()), []
    for title, rows in panels.by_model(table):
        panel = sheet.panel(title, "Cycles per image", "Step", panels.WITH_COLOUR_BAR)
        drawn.append((panel, values := rows.pivot_table(value, "step", "ring")))
        panels.matrix(sheet, panel, values, label, **colouring)
        panel.set_ylim(bottom=0)
    if table["trial"].nunique() > 1:
        sheet.note("Each map is the mean over seeds.")
    panels.note_sample(sheet, table)
    return sheet, drawn


@DIAGNOSTICS.register
class Gradients(Diagnostic):
    NAME, TITLE = "gradients", "Gradient spectra"

    def is_stored(self, model: Any) -> bool:
        return bool(model.probe)

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        subject, stored = bench.subject, bench.subject.model
        if stored.probe:
            spectra = map(pd.DataFrame, read_json(Path(stored.probe)))
            table = pd.concat(spectra).drop(columns="epoch")
            targets = [*subject.columns["target"].split("+"), subject.columns["target"]]
            return table.assign(role=np.where(table["domain"].isin(targets), "target", "source"))

        def of(model: nn.Module, step: int) -> pd.DataFrame | None:
            return bench.each(
                bench.domains(), lambda x: gradient_spectra(model, x, x.labels).assign(step=step)
            )

        if not stored.history:
            return of(bench.model, subject.columns["step"])
        return pd.concat([of(bench.load(file), step) for step, file in stored.history])

    def combine(self, table: pd.DataFrame, used: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
        """Adds each spectrum's peak."""
        spectra = table.groupby(["dataset", "algorithm", "run", "domain", "step"], sort=False)
        return table.assign(peak=table["ring"].to_numpy()[spectra["mean"].transform("idxmax")])

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        table = panels.on_targets(table)
        steps = table.assign(step=table.get("step", 0)).groupby("run")["step"]
        if (followed := steps.transform("nunique") > 1).any():
            sheet, drawn = _over_training(table[followed], "mean", "Density", vmin=0, vmax=1)
            for panel, values in drawn:
                panel.plot(values.idxmax(axis=1), values.index, ".", color="#D55E00", ms=4)
            sheet.note("Bright bands are those being learnt, and dots mark each step's peak.")
            if not followed.all():
                sheet.note("Runs with only one spectrum are in the CSV file alone.")
            return sheet
        quantities = {"Scaled density": table.assign(value=table["mean"])}
        sheet, _ = panels.lines_by_target(table, colours, "ring", panels.FREQUENCY, quantities)
        sheet.note("A model responds most to the frequencies at which its line is high.")
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "To which frequencies does a model respond most? The gradient of the loss with respect "
            "to the image shows which small changes matter to it. This is its amplitude by "
            "frequency, with each image's curve scaled to [0, 1]."
        )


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
        for _, rows in paired.groupby(["dataset", "run", "domain"], sort=False):
            # Up to H/2 - 1. The rings beyond, about three in ten, lie only in the corners.
            rows = rows[rows["ring"] < round((rows["ring"].max() + 2) / 2**0.5)]
            pair = rows["mean"], rows["erm_mean"]
            parts.append(
                rows.assign(rate=change_rate(*pair, False), scaled_rate=change_rate(*pair))
            )
        return pd.concat(parts, ignore_index=True) if parts else table

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        table = panels.on_targets(table)
        if table.groupby("run")["step"].nunique().max() == 1:
            quantities = {"Scaled change": table.assign(value=table["scaled_rate"])}
            return panels.lines_by_target(table, colours, "ring", panels.FREQUENCY, quantities)[0]
        look: Any = {"cmap": "RdBu_r", "vmin": -1, "vmax": 1}
        sheet, _ = _over_training(table, "scaled_rate", "Scaled change", **look)
        sheet.note("Red is more, and blue less.")
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "Does mixing images change which frequencies a model learns from? This is how much "
            "more of the gradient a frequency gets than under ERM with the same recipe and seed, "
            "as a share of the run's largest change."
        )

"""The spectrum of the loss's gradient with respect to the image."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic
from dgfreq.analysis.bench import Bench
from dgfreq.analysis.inputs import (
    Images,
    as_labels,
    batches,
)
from dgfreq.files import read_json
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet
from dgfreq.training.probe import gradient_spectrum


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


def over_training(
    table: pd.DataFrame, value: str, label: str, **colouring: Any
) -> tuple[Sheet, list[tuple[Any, pd.DataFrame]]]:
    """A map of `value` by step and frequency for each model, with each panel and its values."""
    sheet, drawn = Sheet(table["algorithm"].nunique()), []
    for title, own in panels.by_model(table):
        panel = sheet.panel(title, "Cycles per image", "Step", panels.WITH_COLOUR_BAR)
        drawn.append((panel, values := own.pivot_table(value, "step", "ring")))
        panels.matrix(sheet, panel, values, label, **colouring)
        panel.set_ylim(bottom=0)
    if table["trial"].nunique() > 1:
        sheet.note("Each map is the mean over seeds.")
    panels.note_sample(sheet, table)
    return sheet, drawn


@DIAGNOSTICS.register
class Gradients(Diagnostic):
    NAME, TITLE, PASSES = "gradients", "Gradient spectra", 2

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        subject = bench.subject
        if subject.probe:
            spectra = map(pd.DataFrame, read_json(Path(subject.probe)))
            table = pd.concat(spectra).drop(columns="epoch")
            targets = [*subject.columns["target"].split("+"), subject.columns["target"]]
            return table.assign(role=np.where(table["domain"].isin(targets), "target", "source"))

        def of(model: nn.Module, step: int) -> pd.DataFrame | None:
            return bench.each(
                bench.domains(), lambda x: gradient_spectra(model, x, x.labels).assign(step=step)
            )

        if not subject.history:
            return of(bench.model, subject.columns["step"])
        return pd.concat([of(bench.load(file), step) for step, file in subject.history])

    def combine(self, table: pd.DataFrame, used: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
        """Adds each spectrum's peak."""
        spectra = table.groupby(["dataset", "algorithm", "run", "domain", "step"], sort=False)
        return table.assign(peak=table["ring"].to_numpy()[spectra["mean"].transform("idxmax")])

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        table = panels.on_targets(table)
        if (
            "step" in table
            and (followed := table.groupby("run")["step"].transform("nunique") > 1).any()
        ):
            sheet, drawn = over_training(table[followed], "mean", "Density", vmin=0, vmax=1)
            for panel, values in drawn:
                panel.plot(values.idxmax(axis=1), values.index, ".", color="#D55E00", ms=4)
            sheet.note("Bright bands are those being learnt, and dots mark each step's peak.")
            if not followed.all():
                sheet.note(
                    "Runs without a probe or a checkpoint per step are only in the CSV file."
                )
            return sheet
        quantities = {"Scaled density": table.assign(value=table["mean"])}
        sheet, _ = panels.lines_by_target(table, colours, "ring", panels.FREQUENCY, quantities)
        sheet.note("A model responds most to the frequencies at which its line is high.")
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "The gradient of the loss with respect to the image shows which changes to it matter "
            "to the model. This is its amplitude by frequency, with each image's curve scaled to "
            "[0, 1]."
        )

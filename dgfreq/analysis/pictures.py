"""The diagnostics' heat maps and image grids. The functions are named as in the catalogue."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from dgfreq.analysis.measure import SHOWN
from dgfreq.analysis.panels import FREQUENCY, Colours, by_model, grid, legend, seed_lines, wrapped
from dgfreq.analysis.reliance import PARTS


def _matrices(
    table: pd.DataFrame, down: str, across: str, value: str, label: str, **colouring: Any
) -> tuple[Figure, list[tuple[Any, pd.DataFrame]]]:
    """Each model's mean over seeds on its target domain, with one colour bar."""
    figure, panels = by_model(table[table["role"] == "target"])
    drawn = [(panel, own.pivot_table(value, down, across)) for panel, own in panels]
    for panel, matrix in drawn:
        if not colouring:  # Scaled as a whole, as Lin et al. show it.
            matrix = (matrix - matrix.min(axis=None)) / (np.ptp(matrix.to_numpy()) or 1)
        look = {"cmap": "viridis", "vmin": 0, "vmax": 1} | colouring
        mesh = panel.pcolormesh(matrix.columns, matrix.index, matrix, rasterized=True, **look)
        panel.set(xlabel=FREQUENCY, ylabel="Step")
        panel.locator_params(integer=True)
        if down == "step":
            panel.set_ylim(bottom=0)
    figure.set_figwidth(figure.get_figwidth() + 0.8)
    figure.colorbar(mesh, ax=[panel for panel, _ in drawn], label=label, fraction=0.04, aspect=30)
    return figure, drawn


def gradients(table: pd.DataFrame, colours: Colours) -> Figure:
    table = table[table["role"] == "target"]
    followed = table.groupby("run")["step"].transform("nunique") > 1
    if followed.any():
        figure, drawn = _matrices(table[followed], "step", "ring", "mean", "Scaled density")
        for panel, matrix in drawn:
            panel.plot(matrix.idxmax(axis=1), matrix.index, ".", color="#D55E00", ms=4)
        return figure
    targets = table.groupby("target", sort=False)
    figure, (axes,) = grid(1, len(targets), (2.3, 2.4), sharey=True)
    for panel, (target, own) in zip(axes, targets, strict=True):
        seed_lines(panel, own, "ring", "mean", colours)
        panel.set(title=f"target {target}", xlabel=FREQUENCY)
    axes[0].set_ylabel("Scaled density")
    legend(figure, table["algorithm"], colours)
    return figure


def change_rate(table: pd.DataFrame, colours: Colours) -> Figure:
    return _matrices(table, "step", "ring", "scaled_rate", "Scaled change", cmap="RdBu_r", vmin=-1)[
        0
    ]


def heatmap(table: pd.DataFrame, colours: Colours) -> Figure:
    table = table.assign(error=100 * table["error"])
    figure, drawn = _matrices(table, "u", "v", "error", "Error (%)", vmax=100)
    for panel, _ in drawn:
        panel.set(xlabel="Cycles across", ylabel="Cycles down", aspect="equal")
    return figure


def _pictures(own: pd.DataFrame) -> np.ndarray:
    return np.load(Path(own["_folder"].iloc[0], "pictures.npy"))


def _show(panel: Any, image: np.ndarray) -> None:
    panel.imshow(image if image.shape[2] == 3 else image.mean(2), cmap="grey", vmin=0, vmax=255)
    panel.set_visible(True)


def _image_grid(rows: int, height: float) -> tuple[Figure, np.ndarray]:
    figure, axes = grid(rows, SHOWN, (1.3, height), subplot_kw={"xticks": [], "yticks": []})
    for panel in axes.flat:
        panel.set(frame_on=False, visible=False)
    return figure, axes


def parts(table: pd.DataFrame, colours: Colours) -> Figure:
    targets, models = table.groupby("target", sort=False), table["algorithm"].nunique()
    figure, axes = _image_grid(len(PARTS) * len(targets), 1.1 + 0.13 * models)
    for block, (target, own) in zip(axes.reshape(-1, len(PARTS), SHOWN), targets, strict=True):
        # Models of another seed have other images, so only those of the first one's are listed.
        own = own[own["shown"] & (own["trial"] == own["trial"].iloc[0])]
        panels = block.T.flat
        for panel, image, (_, cell) in zip(
            panels, _pictures(own), own.groupby(["image", "part"], sort=False), strict=False
        ):
            _show(panel, image)
            for line, (label, predicted) in enumerate(
                zip(cell["algorithm"], cell["predicted"], strict=True)
            ):
                place = {"xycoords": "axes fraction", "textcoords": "offset points", "ha": "center"}
                panel.annotate(
                    str(predicted)[:16],
                    (0.5, 0),
                    (0, -9 * (line + 1)),
                    color=colours[label],
                    size=8,
                    **place,
                )
            if cell["part"].iloc[0] == PARTS[0]:
                panel.set_title(wrapped(cell["label"].iloc[0], 16))
        for panel, part in zip(block[:, 0], PARTS, strict=True):
            panel.set_ylabel(f"{wrapped(target, 14)}\n{part}")
    hits = (
        (table["label"] == table["predicted"])
        .groupby([table["algorithm"], table["part"]], sort=False)
        .mean()
    )
    named = {
        f"{label}: "
        + ", ".join(f"{part} {100 * hits[label, part]:.0f}%" for part in PARTS): colours[label]
        for label in table["algorithm"].unique()
    }
    legend(figure, list(named), named)
    return figure


def gradcam(table: pd.DataFrame, colours: Colours) -> Figure:
    targets = table.groupby("target", sort=False)
    figure, axes = _image_grid(sum(1 + own["algorithm"].nunique() for _, own in targets), 1.25)
    lines = iter(axes)
    for target, own in targets:
        line = next(lines)
        for panel, image, label in zip(line, _pictures(own), own["label"], strict=False):
            _show(panel, image[..., :-1])
            panel.set_xlabel(wrapped(label, 16))
        line[0].set_ylabel(wrapped(f"target {target}", 14))
        for (label, model), line in zip(own.groupby("algorithm", sort=False), lines, strict=False):
            for panel, image, predicted in zip(
                line, _pictures(model), model["predicted"], strict=False
            ):
                _show(panel, image[..., :-1].mean(2, keepdims=True))
                panel.imshow(image[..., -1], cmap="viridis", vmin=0, vmax=255, alpha=0.6)
                panel.set_xlabel(wrapped(predicted, 16))
            line[0].set_ylabel(wrapped(label, 14), color=colours[label])
    return figure

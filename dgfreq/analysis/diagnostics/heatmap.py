"""The Fourier heat map: error when noise of one frequency is added."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic, Measure
from dgfreq.analysis.bench import Bench, Sample
from dgfreq.analysis.passes import Images, accuracy, as_labels, outputs_of, share
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet

Frequency = tuple[int, int]


def default_epsilon(size: int) -> float:
    """Yin et al.'s 4 at 32 px and 15.7 at 224 px, and a power law through them elsewhere."""
    return 4 * (15.7 / 4) ** math.log(size / 32, 7)


def fourier_basis(height: int, width: int, u: int, v: int) -> Tensor:
    """(H, W): the cosine of `u` cycles down and `v` across, with unit L2 norm."""
    turns = torch.arange(height).double()[:, None] * u / height + torch.arange(width) * v / width
    wave = torch.cos(2 * math.pi * turns)
    return wave / wave.norm()


def _neighbours(frequency: Frequency, stride: int) -> list[Frequency]:
    """The nearest cells on the lattice of twice the stride."""
    down, across = ([f - stride, f + stride] if f % (2 * stride) else [f] for f in frequency)
    return [(u, v) for u in down for v in across]


def fourier_heatmap(
    model: nn.Module,
    images: Images,
    labels: Any,
    epsilon: float | None = None,
    window: int | None = None,
    stride: int = 1,
    seed: int = 0,
    batch_size: int | None = None,
    sparing: bool = False,
) -> pd.DataFrame:
    """The error when noise of one frequency is added to the images (Yin et al., 2019).

    The columns are u and v (cycles down and across) and error (0 to 1).

    Args:
        epsilon: the L2 norm added to each channel.
        window: only frequencies up to this many cycles on each axis.
        stride: only multiples of this.
        sparing: measure every second frequency first. One between them takes the mean of its
            neighbours if those agree within their sampling error. Adds the column "measured".
    """
    labels, (count, channels, height, width) = as_labels(labels, images), images.shape
    epsilon = default_epsilon(height) if epsilon is None else epsilon
    limit = math.inf if window is None else window
    down, across = (
        [f for f in range(-(n // 2), n - n // 2) if f % stride == 0 and abs(f) <= limit]
        for n in (height, width)
    )
    cells = [(u, v) for u in down for v in across]
    signs = torch.from_numpy(np.random.default_rng(seed).choice([-1, 1], (count, channels, 1, 1)))
    errors: dict[Frequency, float] = {}

    def wave_of(cell: Frequency) -> Frequency:
        """A frequency and its opposite are the same cosine, so each pair is evaluated once."""
        return min((cell[0] % height, cell[1] % width), (-cell[0] % height, -cell[1] % width))

    def noisy(wave: Tensor, index: np.ndarray, batch: Tensor) -> Tensor:
        return torch.addcmul(batch, signs[index].to(batch), wave.to(batch)).clamp_(0, 1)

    def measure(wanted: Sequence[Frequency]) -> None:
        for wave in sorted(set(map(wave_of, wanted)) - errors.keys()):
            view = functools.partial(noisy, epsilon * fourier_basis(height, width, *wave))
            errors[wave] = share(
                outputs_of(model, images, view, None, batch_size).predicted != labels
            )

    guessed: dict[Frequency, float] = {}
    if sparing:
        measure([cell for cell in cells if _neighbours(cell, stride) == [cell]])
        for cell in (cell for cell in cells if wave_of(cell) not in errors):
            nearest = _neighbours(cell, stride)
            around = [errors.get(wave_of(other), math.nan) for other in nearest]
            # Around DC, a model's response changes too quickly to be guessed.
            if (0, 0) not in nearest and np.ptp(around) <= 0.5 / math.sqrt(count):
                guessed[wave_of(cell)] = float(np.mean(around))
    measure([cell for cell in cells if wave_of(cell) not in guessed])
    known = guessed | errors
    table = pd.DataFrame(cells, columns=["u", "v"]).assign(error=[known[wave_of(c)] for c in cells])
    return table.assign(measured=[wave_of(cell) in errors for cell in cells]) if sparing else table


@DIAGNOSTICS.register
class Heatmap(Diagnostic):
    NAME, TITLE = "heatmap", "Fourier heat map"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        # Beyond 32 px all frequencies would take days on a CPU, so take a 16 x 16 lattice.
        size = bench.shape[1]
        stride = 1 if size <= 32 else math.ceil(size / 16)

        def of(images: Sample) -> pd.DataFrame:
            table = fourier_heatmap(
                bench.model, images, images.labels, stride=stride, sparing=stride > 1
            )
            clean = 1 - accuracy(bench.model, images, images.labels)
            return table.assign(
                measured=table.get("measured", True),
                clean_error=clean,
                rise=table["error"] - clean,
                epsilon=default_epsilon(size),
                image_size=size,
            )

        return bench.each(bench.targets(share=0.25), of)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet | str:
        has_clean = "rise" in table
        table = table.assign(value=100 * table["rise" if has_clean else "error"])
        maps = [
            (title, rows, rows.pivot_table("value", "u", "v"))
            for title, rows in panels.by_model(table)
        ]
        if not (top := max(values.abs().max(axis=None) for *_, values in maps)):
            return "No single frequency changes the error of any model."
        look = {"cmap": "RdBu_r", "vmin": -top} if has_clean else {"vmin": 0}
        unit = "Rise (points)" if has_clean else "Error (%)"
        sheet = Sheet(table["algorithm"].nunique())
        for title, rows, values in maps:
            title += f", clean error {rows['clean_error'].mean():.0%}" if has_clean else ""
            panel = sheet.panel(title, "Cycles across", "Cycles down", panels.WITH_COLOUR_BAR)
            panels.matrix(sheet, panel, values, unit, vmax=top, **look)
            panel.set_aspect("equal")
        if table["trial"].nunique() > 1:
            sheet.note("Each map is the mean over seeds.")
        if not np.all(table.get("measured", True)):
            sheet.note("A cell whose neighbours agreed within their sampling error is their mean.")
        panels.note_sample(sheet, table, "each")
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        sizes = " and ".join(
            f"{epsilon:.3g} at {size} px, a peak of {255 * epsilon * 2**0.5 / size:.0f} of 255 "
            "levels"
            for size, epsilon in table.groupby("image_size")["epsilon"].first().items()
        )
        return (
            "Which faint stripes mislead a model? Each cell adds a wave of one frequency to the "
            "images, and shows how far the error rises. The centre is the lowest frequency, and a "
            f"model is sensitive where its map is red. The waves have an L2 norm of {sizes}."
        )

    def summary(self, table: pd.DataFrame) -> Iterator[Measure]:
        # An image's rise lies between -1 and 1, but all frequencies rarely move it the same way.
        phrase = "A wave of one frequency, on average, costs {model} {value} of the images"
        yield Measure(phrase, table.assign(value=table["rise"], variance=0.25), "Harm of a wave")

"""The kinds of panels that several diagnostics draw. Each adds its own notes to the caption."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from dgfreq.analysis.base import Colours
from dgfreq.errors import counted
from dgfreq.reporting import style
from dgfreq.reporting.sheet import WIDTH, Sheet, wrapped

RADIUS = "Radius (cycles per image)"
FREQUENCY = "Frequency (cycles per image)"
WITH_COLOUR_BAR = (0.56, 0.46, 0.72)
NO_PICTURES = "This figure needs the pictures in the table that `analyze` returns."
# Beyond this many lines, their shading hides them.
_MOST_SHADED = 5


def on_targets(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["role"] == "target"]


def target_title(table: pd.DataFrame) -> str:
    """The title of one target's panel. A model given by `--model` has no source domains."""
    name = table["target"].iloc[0]
    return str(name) if "labels" in table or name == "images" else f"target {name}"


def note_sample(sheet: Sheet, drawn: pd.DataFrame, where: str = "per domain") -> None:
    """Say how many models and images the drawn rows rest on."""
    if "images" in drawn:
        low, high = int(drawn["images"].min()), int(drawn["images"].max())
        images = f"{low if low == high else f'{low} to {high}'} images {where}".strip()
        models = f"{counted(drawn['run'].nunique(), 'model')}, on " if "step" in drawn else ""
        sheet.note(f"From {models}{images}.")


def categories(names: Sequence[Any]) -> dict[str, str]:
    """Colours for classes or domains."""
    palette = style.PALETTE
    return {name: palette[(1 + n) % len(palette)] for n, name in enumerate(dict.fromkeys(names))}


def by_model(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """A title and the rows for each algorithm on each target."""
    for _, target in table.groupby("target", sort=False):
        for label, own in target.groupby("algorithm", sort=False):
            yield f"{label}\n{target_title(own)}", own


def seed_lines(
    sheet: Sheet,
    panel: Any,
    table: pd.DataFrame,
    x: str,
    y: str,
    colours: Colours,
    scale: float = 1,
) -> None:
    """A line per algorithm: the mean over its seeds."""
    lines = table.dropna(subset=y).groupby("algorithm", sort=False)
    for label, own in lines:
        seeds = own.groupby([x, "trial"])[y].mean().groupby(x)
        mean, error = scale * seeds.mean(), scale * seeds.std(ddof=0) / np.sqrt(seeds.count())
        look = {"color": colours[str(label)], "marker": style.marker(str(label), colours)}
        panel.plot(mean.index, mean, ms=3.5, lw=1.2, markevery=max(1, len(mean) // 5), **look)
        if seeds.count().max() == 1:
            continue
        sheet.note("Lines are means over seeds.")
        if len(lines) <= _MOST_SHADED:
            shading = {"color": colours[str(label)], "alpha": 0.15, "lw": 0}
            panel.fill_between(mean.index, mean - error, mean + error, **shading)
            sheet.note("Shading is ± one standard error.")


def lines_by_target(
    table: pd.DataFrame,
    colours: Colours,
    x: str,
    x_label: str,
    quantities: Mapping[str, pd.DataFrame],
) -> tuple[Sheet, list[tuple[Any, pd.DataFrame]]]:
    """For each quantity, a panel per target with its column "value", and then the sources' panels.

    Returns the sheet, and each panel with its rows.
    """
    targets = on_targets(table)["target"].nunique()
    sheet, drawn = Sheet(targets), []
    parts = [
        (target_title(own), name, own)
        for name, part in quantities.items()
        for _, own in on_targets(part).groupby("target", sort=False)
    ]
    for name, part in quantities.items():
        if len(own := part[part["role"] == "source"]):
            parts.append(
                ("source validation" + (", all targets' runs" if targets > 1 else ""), name, own)
            )
    for title, name, own in parts:
        drawn.append((panel := sheet.panel(title, x_label, name), own))
        seed_lines(sheet, panel, own, x, "value", colours)
    sheet.name_colours(table["algorithm"], colours)
    note_sample(sheet, pd.concat(own for _, own in drawn))
    return sheet, drawn


def by_band(table: pd.DataFrame, values: pd.Series, what: str) -> dict[str, pd.DataFrame]:
    """The quantities of a table with a low and a high band."""
    table = table.assign(value=values)
    return {f"{band.title()}-pass {what}": table[table["band"] == band] for band in ("low", "high")}


def matrix(sheet: Sheet, panel: Any, values: pd.DataFrame, label: str, **colouring: Any) -> None:
    """A pivot table in colours, in a panel with the margins `WITH_COLOUR_BAR`."""
    mesh = panel.pcolormesh(values.columns, values.index, values, rasterized=True, **colouring)
    panel.locator_params(integer=True)
    sheet.colour_bar(mesh, label)


def clusters(sheet: Sheet, title: str, table: pd.DataFrame, by: str, colours: Colours) -> None:
    panel = sheet.panel(title, margins=(0.15, 0.12, 0.15))
    for name, own in table.groupby(by, sort=False):
        sign = style.marker(str(name), colours)
        panel.scatter(own["x"], own["y"], 10, colours[str(name)], marker=sign, lw=0)
    panel.set(xticks=[], yticks=[])


def picture_text(pixels: np.ndarray) -> str:
    """(H, W, C) uint8 as text, which a table's column can hold."""
    image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels.mean(2).astype(np.uint8))
    image.save(buffer := io.BytesIO(), "png")
    return base64.b64encode(buffer.getvalue()).decode()


def picture_of(text: str) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(text))).convert("RGB"))


def picture_panel(
    sheet: Sheet, title: str, pictures: Sequence[tuple[np.ndarray, str]], lines: int = 1
) -> None:
    """Rows of three pictures, each above its text of that many lines."""
    sheet.new_panel(title)
    step, side = WIDTH / 3 - 0.03, WIDTH / 3 - 0.1
    for number, (pixels, text) in enumerate(pictures):
        row, column = divmod(number, 3)
        bottom = sheet.height - 0.42 - side - row * (side + 0.06 + 0.14 * lines)
        axes = sheet.add_to_panel((0.08 + column * step, bottom, side, side))
        axes.imshow(pixels, interpolation="nearest" if len(pixels) < 64 else "antialiased")
        axes.set_axis_off()
        words = "\n".join(wrapped(line, 14, 1) for line in text.split("\n"))
        axes.text(0.5, -0.04, words, ha="center", va="top", size=8, transform=axes.transAxes)


def picture_height(rows: int, lines: int) -> float:
    """The height of a sheet whose panels are `picture_panel`s."""
    return round(0.45 + rows * (WIDTH / 3 - 0.04 + 0.14 * lines), 1)

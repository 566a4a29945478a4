"""The kinds of panels that several diagnostics draw. Each adds its notes to the caption."""

import base64
import io
import itertools
import math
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
        for label, rows in target.groupby("algorithm", sort=False):
            yield f"{label}\n{target_title(rows)}", rows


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
    for label, rows in lines:
        seeds = rows.groupby([x, "trial"])[y].mean().groupby(x)
        mean, error = scale * seeds.mean(), scale * seeds.std(ddof=0) / np.sqrt(seeds.count())
        look = style.look(label, colours)
        panel.plot(mean.index, mean, ms=3.5, lw=1.2, markevery=max(1, len(mean) // 5), **look)
        if seeds.count().max() == 1:
            continue
        sheet.note("Lines are means over seeds.")
        if len(lines) <= _MOST_SHADED:
            shading = {"color": look["color"], "alpha": 0.15, "lw": 0}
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
        (target_title(rows), name, rows)
        for name, part in quantities.items()
        for _, rows in on_targets(part).groupby("target", sort=False)
    ]
    for name, part in quantities.items():
        if len(rows := part[part["role"] == "source"]):
            parts.append(("source validation", name, rows))
    for title, name, rows in parts:
        drawn.append((panel := sheet.panel(title, x_label, name), rows))
        seed_lines(sheet, panel, rows, x, "value", colours)
    sheet.name_colours(table["algorithm"], colours)
    note_sample(sheet, pd.concat(rows for _, rows in drawn))
    return sheet, drawn


def log_frequencies(panel: Any, ticks: Sequence[float]) -> None:
    """Space the horizontal axis by octaves."""
    panel.set_xscale("symlog" if 0 in ticks else "log")
    has_room = [after >= 1.4 * tick for tick, after in itertools.pairwise([*ticks, math.inf])]
    panel.set_xticks(ticks, [f"{t:g}" if ok else "" for t, ok in zip(ticks, has_room, strict=True)])
    panel.minorticks_off()


def dot_panel(sheet: Sheet, title: str, unit: str, values: pd.DataFrame, colours: Colours) -> Any:
    """A line of dots for each row of `values`, whose columns are algorithms."""
    panel = sheet.panel(title, unit, margins=(1.25, 0.46, 0.14))
    for label, column in values.items():
        panel.plot(column, range(len(values)), ls="", ms=4, **style.look(label, colours))
    panel.set_yticks(range(len(values)), [wrapped(name, 17, 1) for name in values.index])
    panel.set_ylim(len(values) - 0.5, -0.5)
    panel.grid(axis="y", lw=0.4, color="#ddd")
    return panel


def dots_by_target(
    table: pd.DataFrame, colours: Colours, kind: str, unit: str, where: str = "per domain"
) -> Sheet:
    """A panel per target, with a line of dots for each `kind`: the mean "value", in percent."""
    sheet = Sheet(table["target"].nunique(), round(1.3 + 0.16 * table[kind].nunique(), 1))
    for _, rows in table.groupby("target", sort=False):
        means = 100 * rows.pivot_table("value", kind, "algorithm", sort=False)
        panel = dot_panel(sheet, target_title(rows), unit, means, colours)
        panel.set_xlim(-4, max(104, panel.get_xlim()[1]))
    sheet.name_colours(table["algorithm"], colours)
    note_sample(sheet, table, where)
    return sheet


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
    for name, rows in table.groupby(by, sort=False):
        panel.scatter(rows["x"], rows["y"], 10, lw=0, **style.look(name, colours))
    panel.set(xticks=[], yticks=[])


def spread_over(count: int, shown: int) -> np.ndarray:
    """Evenly spaced indices, which reach several classes if the images are sorted by class."""
    return np.linspace(0, count - 1, min(shown, count)).round().astype(int)


def picture_text(image: Any) -> str:
    """A (C, H, W) tensor in [0, 1] as text that a table's column can hold, at 128 px or fewer."""
    pixels = image if len(image) == 3 else image.mean(0).expand(3, -1, -1)
    picture = Image.fromarray(pixels.mul(255).round().byte().permute(1, 2, 0).cpu().numpy())
    picture.thumbnail((128, 128))
    picture.save(buffer := io.BytesIO(), "png")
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

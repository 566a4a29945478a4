"""A figure of equal panels. Each can be read alone, so a page lays them out to fit its width."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from dgfreq.reporting import style

# In inches. A page shows 100 px to the inch, so one panel fits a phone and four a laptop.
WIDTH = 2.8
_TITLE, _LEGEND_LINE, _LETTER = 0.42, 0.17, 0.068
_DPI = 160
# From a panel's bottom left corner: left, bottom, width and height, in inches.
Box = tuple[float, float, float, float]


class Key(NamedTuple):
    """An entry of a legend."""

    label: str
    colour: str
    marker: str


def wrapped(text: Any, width: int, lines: int = 2) -> str:
    """A text that is too long loses its middle, since labels often differ at their end."""
    text, most = str(text), width * lines - 6 * (lines - 1)
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[1 - most // 2 :]}"
    return textwrap.fill(text, width)


class Sheet(Figure):
    """Make it within `style.styled()`, add panels, and call `arrange`.

    Attributes:
        notes: sentences for the caption. Whatever draws something adds what a reader must know.
    """

    def __init__(self, columns: int = 4, height: float = 2.4) -> None:
        super().__init__()
        self.set_layout_engine("none")
        self.columns, self.height = columns if 2 <= columns <= 4 else 4, height
        self.panels: list[tuple[Any, list[tuple[Any, Box]]]] = []
        self.keys: list[Key] = []
        self.notes: list[str] = []

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def new_panel(self, title: str) -> None:
        """An empty one. A line break in its title is kept."""
        lines = title.split("\n")
        title = "\n".join(wrapped(line, 40, 2 // len(lines) or 1) for line in lines)
        self.panels.append((self.text(0, 0, title, ha="center", va="bottom"), []))

    def add_to_panel(self, box: Box, **settings: Any) -> Any:
        """Axes in the latest panel."""
        axes = self.add_axes((0, 0, 1, 1), **settings)
        self.panels[-1][1].append((axes, box))
        return axes

    def panel(
        self,
        title: str,
        x: str = "",
        y: str = "",
        margins: tuple[float, float, float] = (0.62, 0.46, 0.14),
    ) -> Any:
        """A panel with one pair of axes, labelled `x` and `y`. Margins are left, bottom, right."""
        self.new_panel(title)
        left, bottom, right = margins
        box = left, bottom, WIDTH - left - right, self.height - bottom - _TITLE
        axes = self.add_to_panel(box, xlabel=wrapped(x, 34, 1), ylabel=wrapped(y, 28, 1))
        axes.locator_params(nbins=5)
        return axes

    def colour_bar(self, picture: Any, label: str) -> None:
        """Add a colour bar to the latest panel, whose right margin must be 0.7."""
        box = WIDTH - 0.64, 0.5, 0.08, self.height - 0.55 - _TITLE
        self.colorbar(picture, cax=self.add_to_panel(box), label=label).ax.locator_params(nbins=4)

    def name_colours(self, labels: Iterable[str], colours: Mapping[str, str]) -> None:
        """The legend. With more entries than colours, one would mislead."""
        labels = list(dict.fromkeys(labels))
        if len(labels) > len(style.PALETTE):
            self.note(f"Colours repeat among the {len(labels)} entries, which the CSV file names.")
        else:
            self.keys = [Key(k, colours[k], style.marker(k, colours)) for k in labels]

    def arrange(self) -> None:
        self.columns = min(self.columns, len(self.panels))
        width, rows = self.columns * WIDTH, math.ceil(len(self.panels) / self.columns)
        texts = [wrapped(key.label, int((width - 0.6) / _LETTER)) for key in self.keys]
        longest = max((len(line) for text in texts for line in text.splitlines()), default=1)
        across = max(1, min(len(texts), int(width / (0.6 + _LETTER * longest))))
        lines = math.ceil(len(texts) / across) + sum(text.count("\n") for text in texts)
        height = rows * self.height + (0.12 + _LEGEND_LINE * lines if texts else 0)
        self.set_size_inches(width, height)
        for number, (title, contents) in enumerate(self.panels):
            row, column = divmod(number, self.columns)
            x, y = column * WIDTH, height - (row + 1) * self.height
            title.set_position(
                ((x + WIDTH / 2) / width, (y + self.height - _TITLE + 0.07) / height)
            )
            for axes, (left, bottom, *size) in contents:
                axes.set_position(np.divide([x + left, y + bottom, *size], [width, height] * 2))
        if texts:
            handles = [
                Line2D([], [], color=key.colour, marker=key.marker, ms=4) for key in self.keys
            ]
            self.legend(handles, texts, loc="lower center", ncols=across, labelspacing=0.3)


class Plate(NamedTuple):
    """A figure as files and as parts of a page.

    Attributes:
        panels: each one's title and PNG. A figure that is no `Sheet` is one panel.
        columns: the most panels in a row, or 0 for a figure that keeps its own width.
    """

    png: bytes
    pdf: bytes
    panels: list[tuple[str, bytes]]
    columns: int
    width: int
    keys: list[Key]
    notes: list[str]


def _png(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "png", compress_level=3)
    return buffer.getvalue()


def plate_of(figure: Figure) -> Plate:
    lacking = style.give_fonts(figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.set_dpi(_DPI)
        (canvas := FigureCanvasAgg(figure)).draw()
        image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        figure.savefig(pdf := io.BytesIO(), format="pdf", dpi=_DPI)
    notes = (
        [f"No installed font has the letters {lacking}. Install one, such as Noto."]
        if lacking
        else []
    )
    if not isinstance(figure, Sheet):
        png = _png(image)
        return Plate(png, pdf.getvalue(), [("", png)], 0, image.width * 100 // _DPI, [], notes)
    panels, width, height = [], round(WIDTH * _DPI), round(figure.height * _DPI)
    for number, (title, _) in enumerate(figure.panels):
        row, column = divmod(number, figure.columns)
        part = image.crop((column * width, row * height, (column + 1) * width, (row + 1) * height))
        panels.append((title.get_text().replace("\n", " "), _png(part)))
    about = figure.columns, round(100 * WIDTH), figure.keys, figure.notes + notes
    return Plate(_png(image), pdf.getvalue(), panels, *about)

"""The classes that a model recognises from frequencies that do not show the object."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic
from dgfreq.analysis.bench import Bench
from dgfreq.analysis.passes import (
    Images,
    as_labels,
    batches,
    clean_predictions,
    outputs_of,
    share,
    take,
)
from dgfreq.errors import counted
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.marks import listed
from dgfreq.reporting.sheet import Sheet
from dgfreq.training.probe import differentiating

# A mask has at most this share of all frequencies, as the authors' usually do.
_MOST_FREQUENCIES = 0.05
# Below this many cycles, even a single frequency draws part of an object's shape. In each octave
# above, a mask keeps at most this share of other images' power, since more would show outlines.
_LEAST_CYCLES, _MOST_POWER = 4, 0.1
# A class needs this many images. Half of them find its mask, and the others test it.
_FEWEST_IMAGES = 10
# The most images of the class, and of other classes, that each of those halves takes.
_MOST_MEMBERS, _MOST_OTHERS = 64, 48
# The points between an image's mean colour and the image at which the gradient is taken.
_PATH = (0.25, 0.75)


def _contributions(model: nn.Module, images: Tensor, label: int, batch_size: int | None) -> Tensor:
    """(H, W): what each frequency adds to the class's logit, by integrated gradients."""
    total = torch.zeros(images.shape[2:])
    with differentiating(model):
        for _, batch in batches(images, model, batch_size, backward=True):
            flat, gradient = batch.mean((2, 3), keepdim=True), torch.zeros_like(batch)
            for weight in _PATH:
                logits = model(point := torch.lerp(flat, batch, weight).requires_grad_())
                gradient += torch.autograd.grad((logits[:, label] - logits.mean(1)).sum(), point)[0]
            parts = torch.fft.fft2(batch - flat) * torch.fft.fft2(gradient).conj()
            total += parts.real.sum((0, 1)).cpu()
    return total


def _ranked(contributions: Tensor, others: Tensor) -> tuple[list[tuple[int, int]], int]:
    """The best frequencies that could not draw an object, and how many of them stand out."""
    height, width = contributions.shape
    axes = (np.fft.fftfreq(n, 1 / n).round().astype(int) for n in (height, width))
    u, v = np.meshgrid(*axes, indexing="ij")
    cell, opposite = (u % height) * width + v % width, (-u % height) * width + -v % width
    power = torch.fft.fft2(others.cpu()).abs().square().sum((0, 1)).numpy()
    usable = (cell <= opposite) & (np.hypot(u, v) >= _LEAST_CYCLES)  # One of each two opposites.
    columns = {"u": u, "v": v, "score": contributions.numpy(), "power": power + 1e-12}
    table = pd.DataFrame({name: values[usable] for name, values in columns.items()})
    table["octave"] = np.log2(np.hypot(table["u"], table["v"])).astype(int)
    table["power"] /= table.groupby("octave")["power"].transform("sum")
    table = table[table["power"] <= _MOST_POWER].sort_values("score", ascending=False)
    table = table[table.groupby("octave")["power"].cumsum() <= _MOST_POWER]
    table = table[: math.ceil(_MOST_FREQUENCIES * cell.size / 2)]
    strong = int((table["score"] > table["score"].max() / 4).sum())
    return list(zip(table["u"].tolist(), table["v"].tolist(), strict=True)), max(1, strong)


def keep_frequencies(images: Tensor, frequencies: Sequence[tuple[int, int]]) -> Tensor:
    """The images' mean colour, plus only these (down, across) frequencies. In [0, 1]."""
    mask = torch.zeros(images.shape[2:], device=images.device)
    down, across = torch.tensor([(0, 0), *frequencies]).T
    mask[down, across] = mask[-down, -across] = 1
    return torch.fft.ifft2(torch.fft.fft2(images) * mask).real.clamp(0, 1)


def _interval(hits: Tensor) -> tuple[float, float]:
    """Wilson's 95% interval for the share of hits."""
    rate, spread = share(hits), 1.96**2 / len(hits)
    half = math.sqrt(spread * (rate * (1 - rate) + spread / 4))
    return (rate + spread / 2 - half) / (1 + spread), (rate + spread / 2 + half) / (1 + spread)


def _tested(
    model: nn.Module,
    images: Tensor,
    is_member: Tensor,
    label: int,
    recall: float,
    batch_size: int | None,
    frequencies: Sequence[tuple[int, int]],
) -> dict[str, Any]:
    """Test a mask on images of the class and of others."""

    def masked(index: np.ndarray, batch: Tensor) -> Tensor:
        return keep_frequencies(batch, frequencies)

    named = outputs_of(model, images, masked, None, batch_size).predicted == label
    found, mistaken = named[is_member], named[~is_member]
    (low, high), false_high = _interval(found), _interval(mistaken)[1]
    return {
        # A model names some class even for a blank image, so other classes must not be named too.
        "shortcut": share(found) >= 0.8 * recall and low - false_high > 0.5,
        "true_positive_rate": share(found),
        "true_positive_low": low,
        "true_positive_high": high,
        "false_positive_rate": share(mistaken),
        "clean_recall": recall,
        "count": len(frequencies),
        "frequencies": " ".join(f"({u},{v})" for u, v in frequencies),
        "images": len(found),
    }


def frequencies_in(text: str) -> list[tuple[int, int]]:
    """Parse a value of the column "frequencies"."""
    return [(int(u), int(v)) for u, v in re.findall(r"\((-?\d+),(-?\d+)\)", text)]


def frequency_shortcuts(
    model: nn.Module, images: Images, labels: Any, seed: int = 0, batch_size: int | None = None
) -> pd.DataFrame:
    """Look for a shortcut in each class of 10 images or more (Wang et al., 2023).

    The authors remove each frequency in turn. Here gradients rank them all at once, on half of the
    class's images. A mask takes the best, up to 5% of all. One that keeps the object is no
    shortcut, so it has none below 4 cycles, and in no octave over a tenth of other classes' power.
    The mask is then tested on the other half, and on images of other classes.

    Returns label, shortcut, true_positive_rate with its 95% interval, false_positive_rate,
    clean_recall, count, frequencies (cycles down and across, best first) and images. A shortcut
    keeps four fifths of the recall, with the two rates' intervals more than a half apart. Its mask
    is halved for as long as that holds.
    """
    labels, rng, rows = as_labels(labels, images).numpy(), np.random.default_rng(seed), []
    predicted = clean_predictions(model, images, batch_size)
    for label, count in zip(*np.unique(labels, return_counts=True), strict=True):
        if not _FEWEST_IMAGES <= count < len(labels):
            continue
        members = rng.permutation(np.flatnonzero(labels == label))[: 2 * _MOST_MEMBERS]
        searched, tested = members[1::2], members[::2]
        others = rng.permutation(np.flatnonzero(labels != label))[:_MOST_OTHERS]
        contributions = _contributions(model, take(images, searched), label, batch_size)
        ranked, strong = _ranked(contributions, take(images, others))
        both, recall = np.concatenate([tested, others]), share(predicted[tested] == label)
        is_member = torch.from_numpy(labels[both] == label)
        test = functools.partial(
            _tested, model, take(images, both), is_member, label, recall, batch_size
        )
        row = test(ranked)
        while row["shortcut"] and row["count"] > strong:
            if not (smaller := test(ranked[: max(strong, row["count"] // 2)]))["shortcut"]:
                break
            row = smaller
        rows.append({"label": int(label)} | row)
    return pd.DataFrame(rows)


def _mask_picture(frequencies: Sequence[tuple[int, int]]) -> tuple[np.ndarray, int]:
    """White cells around DC, and the highest frequency that the picture reaches."""
    down, across = np.array(frequencies).T
    reach = max(8, 1 + int(abs(np.array(frequencies)).max()))
    pixels = np.zeros((2 * reach + 1, 2 * reach + 1, 3), np.uint8)
    pixels[reach + down, reach + across] = pixels[reach - down, reach - across] = 255
    pixels[reach, reach] = 213, 94, 0
    return pixels, reach


def _cases(table: pd.DataFrame) -> Iterator[tuple[pd.Series, str]]:
    """The clearest row of each algorithm's shortcuts, and how many models have it. Most first."""
    cases = table[table["shortcut"]].groupby(["algorithm", "label"], sort=False)
    for (algorithm, _), rows in sorted(cases, key=lambda case: -len(case[1])):
        models = table.loc[table["algorithm"] == algorithm, "run"].nunique()
        clearest = rows.iloc[rows["true_positive_low"].argmax()]
        yield clearest, f"in {len(rows)} of {counted(models, 'model')}"


@DIAGNOSTICS.register
class Shortcuts(Diagnostic):
    NAME, TITLE = "shortcuts", "Frequency shortcuts"
    NEEDS = f"checkpoints, and a class with {_FEWEST_IMAGES} images or more. Raise --max_images"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        # A shortcut is learnt from the sources, so that is where it shows.
        images = bench.sources(share=len(bench.domains("source") or bench.domains()))
        if not len(table := frequency_shortcuts(bench.model, images, images.labels)):
            return None
        table[["_image", "_masked"]] = ""
        for number, row in table[table["shortcut"]].iterrows():
            example = images[np.flatnonzero(images.labels.numpy() == row["label"])[:1]]
            pair = example, keep_frequencies(example, frequencies_in(row["frequencies"]))
            texts = [panels.picture_text(image[0]) for image in pair]
            table.loc[number, ["_image", "_masked"]] = texts
        names = bench.class_names(table["label"])
        return table.assign(label=names, domain=images.name, role=images.role)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet | str:
        if not table["shortcut"].any():
            return (
                "Does a model recognise a class by a pattern that does not show the object? No "
                f"such shortcut was found in {counted(table['label'].nunique(), 'class')}, for "
                f"{counted(table['run'].nunique(), 'model')} and on {table['images'].min()} or "
                "more test images each."
            )
        sheet = Sheet(height=panels.picture_height(1, lines=2))
        for row, how_many in _cases(table):
            mask, reach = _mask_picture(frequencies_in(row["frequencies"]))
            pictures = [(mask, f"mask of {row['count']}\n±{reach} cycles")]
            if "_image" in row:
                rates = "finds {true_positive_rate:.0%}\nmistakes {false_positive_rate:.0%}"
                pictures.append((panels.picture_of(row["_image"]), "an image"))
                pictures.append((panels.picture_of(row["_masked"]), rates.format_map(row)))
            title = f"{row['algorithm']}\n{row['label']}, {how_many}"
            panels.picture_panel(sheet, title, pictures, lines=2)
        panels.note_sample(sheet, table[table["shortcut"]], "of the class each")
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "Does a model recognise a class by a pattern that does not show the object? Each panel "
            "has the clearest case of such a shortcut: its frequencies in white around the lowest, "
            "an image, and what they leave of it. Below that are the share of the class's masked "
            "images that the model finds, and of other classes' that it mistakes for this one."
        )

    def summary(self, table: pd.DataFrame) -> Iterator[str]:
        for row, how_many in itertools.islice(_cases(table), 2):
            yield (
                f"{row['algorithm']} has a shortcut for “{row['label']}”, {how_many}. In the "
                f"clearest, the frequencies {listed(row['frequencies'].split(), ', ')} (cycles "
                f"down, across) suffice for {row['true_positive_rate']:.0%} of its images, and "
                f"{row['false_positive_rate']:.0%} of other classes' are mistaken for it."
            )

"""The classes that a model recognises from a few frequencies alone."""

import functools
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
from dgfreq.analysis.inputs import (
    Images,
    as_labels,
    batches,
    take,
    thumbnail,
)
from dgfreq.analysis.passes import (
    clean_outputs,
    outputs_on,
    share,
)
from dgfreq.errors import counted
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.marks import listed
from dgfreq.reporting.sheet import Sheet
from dgfreq.training.probe import differentiating

# A mask has at most this many frequencies, and this share of them all. Opposites count as one.
_MOST, _MOST_SHARE = 64, 0.05
# A class needs this many images. Half of them find its mask, and the others test it.
_FEWEST_IMAGES = 10
# The most images of the class, and of other classes, that each of those halves takes.
_MOST_OWN, _MOST_OTHERS = 64, 48
# The points between an image's mean colour and the image at which the gradient is taken.
_PATH = (0.25, 0.75)


def _contributions(model: nn.Module, images: Tensor, label: int, batch_size: int | None) -> Tensor:
    """(H, W): what each frequency adds to the class's logit, by integrated gradients."""
    total = torch.zeros(images.shape[2:])
    with differentiating(model):
        for _, batch in batches(images, model, batch_size):
            flat, gradient = batch.mean((2, 3), keepdim=True), torch.zeros_like(batch)
            for weight in _PATH:
                logits = model(point := torch.lerp(flat, batch, weight).requires_grad_())
                gradient += torch.autograd.grad((logits[:, label] - logits.mean(1)).sum(), point)[0]
            parts = torch.fft.fft2(batch - flat) * torch.fft.fft2(gradient).conj()
            total += parts.real.sum((0, 1)).cpu()
    return total


def _ranked(contributions: Tensor) -> tuple[list[tuple[int, int]], int]:
    """The best frequencies, as cycles down and across, and how many of them stand out."""
    height, width = contributions.shape
    u, v = np.meshgrid(
        *(np.fft.fftfreq(n, 1 / n).round().astype(int) for n in (height, width)), indexing="ij"
    )
    cell, opposite = (u % height) * width + v % width, (-u % height) * width + -v % width
    # One of each two opposites, and not DC, which every mask keeps.
    usable = (cell <= opposite) & (cell > 0)
    scores = contributions.numpy()[usable]
    best = np.argsort(-scores, kind="stable")[
        : max(1, min(_MOST, round(_MOST_SHARE * len(scores))))
    ]
    frequencies = list(zip(u[usable][best].tolist(), v[usable][best].tolist(), strict=True))
    return frequencies, max(1, int((scores[best] > scores.max() / 4).sum()))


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
    own: Tensor,
    others: Tensor,
    label: int,
    frequencies: Sequence[tuple[int, int]],
    recall: float,
    batch_size: int | None,
) -> dict[str, Any]:
    def named(images: Tensor) -> Tensor:
        (masked,) = outputs_on(
            model, images, [None], lambda _, x: [keep_frequencies(x, frequencies)], batch_size
        )
        return masked.predicted == label

    found, mistaken = named(own), named(others)
    (low, high), false_high = _interval(found), _interval(mistaken)[1]
    return {
        # A model names some class even for a blank image, so the mask must also tell this one
        # apart.
        "shortcut": share(found) >= 0.8 * recall and low - false_high > 0.5,
        "true_positive_rate": share(found),
        "true_positive_low": low,
        "true_positive_high": high,
        "false_positive_rate": share(mistaken),
        "clean_recall": recall,
        "count": len(frequencies),
        "frequencies": " ".join(f"({u},{v})" for u, v in frequencies),
        "images": len(own),
    }


def frequencies_in(text: str) -> list[tuple[int, int]]:
    """Parse a value of the column "frequencies"."""
    return [(int(u), int(v)) for u, v in re.findall(r"\((-?\d+),(-?\d+)\)", text)]


def frequency_shortcuts(
    model: nn.Module, images: Images, labels: Any, seed: int = 0, batch_size: int | None = None
) -> pd.DataFrame:
    """The few frequencies that matter most to each class of 10 images or more (Wang et al.).

    The authors remove each frequency in turn. Here gradients rank them all at once, on half of the
    class's images. The mask is then tested on the other half, and on images of other classes.

    Returns label, shortcut, true_positive_rate with its 95% interval, false_positive_rate,
    clean_recall, count, frequencies (cycles down and across, best first) and images. A shortcut
    keeps four fifths of the recall, with the two rates' intervals more than a half apart. Its mask
    is halved for as long as that holds.
    """
    labels, rng, rows = as_labels(labels, images).numpy(), np.random.default_rng(seed), []
    predicted = clean_outputs(model, images, batch_size).predicted
    for label, count in zip(*np.unique(labels, return_counts=True), strict=True):
        if not _FEWEST_IMAGES <= count < len(labels):
            continue
        members = rng.permutation(np.flatnonzero(labels == label))[: 2 * _MOST_OWN]
        searched, tested = members[1::2], members[::2]
        others = rng.permutation(np.flatnonzero(labels != label))[:_MOST_OTHERS]
        ranked, strong = _ranked(_contributions(model, take(images, searched), label, batch_size))
        test = functools.partial(
            _tested,
            model,
            take(images, tested),
            take(images, others),
            label,
            recall=share(predicted[tested] == label),
            batch_size=batch_size,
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


@DIAGNOSTICS.register
class Shortcuts(Diagnostic):
    NAME, TITLE, PASSES = "shortcuts", "Frequency shortcuts", 3
    NEEDS = f"checkpoints, and a class with {_FEWEST_IMAGES} images or more. Raise --max_images"

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        # A shortcut is learnt from the sources, so that is where it shows.
        own = bench.sources(share=max(1, len(bench.domains("source") or bench.domains())))
        if not len(table := frequency_shortcuts(bench.model, own, own.labels)):
            return None
        pictures = []
        for row in table.itertuples():
            example = own[np.flatnonzero(own.labels.numpy() == row.label)[:1]]
            pair = example, keep_frequencies(example, frequencies_in(str(row.frequencies)))
            pictures.append(
                [panels.picture_text(thumbnail(x[0])) if row.shortcut else "" for x in pair]
            )
        table[["_image", "_masked"]] = pictures
        return table.assign(label=bench.class_names(table["label"]), domain=own.name, role=own.role)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet | str:
        if not len(found := table[table["shortcut"]]):
            return (
                f"None of {counted(table['label'].nunique(), 'class')} is clearly recognised from "
                f"{table['count'].max()} frequencies or fewer, by "
                f"{counted(table['run'].nunique(), 'model')} and on {table['images'].min()} or "
                "more test images each."
            )
        sheet = Sheet(height=panels.picture_height(1, lines=2))
        for (label, name), own in found.groupby(["algorithm", "label"], sort=False):
            row = own.iloc[own["true_positive_low"].argmax()]
            mask, reach = _mask_picture(frequencies_in(row["frequencies"]))
            pictures = [(mask, f"mask of {row['count']}\n±{reach} cycles")]
            rates = (
                f"finds {row['true_positive_rate']:.0%}\nmistakes {row['false_positive_rate']:.0%}"
            )
            if "_image" in row:
                pictures += [
                    (panels.picture_of(row["_image"]), "an image"),
                    (panels.picture_of(row["_masked"]), rates),
                ]
            models = table.loc[table["algorithm"] == label, "run"].nunique()
            panels.picture_panel(
                sheet,
                f"{label}\n{name}, in {len(own)} of {counted(models, 'model')}",
                pictures,
                lines=2,
            )
        panels.note_sample(sheet, found, "of the class each")
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "A shortcut is a class that a model still recognises when only a few frequencies are "
            "left. Each panel has the clearest case: those frequencies in white around the lowest, "
            "an image, and what the mask leaves of it. Below that are the share of the class's "
            "masked images that the model finds, and of other classes' that it mistakes for this "
            "one. If you can still see the object in the masked image, the mask holds its shape, "
            "and the model may be right to rely on it."
        )

    def summary(self, table: pd.DataFrame) -> Iterator[str]:
        cases = table[table["shortcut"]].groupby(["algorithm", "label"], sort=False)
        for (label, name), own in sorted(cases, key=lambda case: -len(case[1]))[:2]:
            row = own.iloc[own["true_positive_low"].argmax()]
            models = table.loc[table["algorithm"] == label, "run"].nunique()
            which = (
                f" in {len(own)} of its {models} models. In the clearest," if models > 1 else ":"
            )
            yield (
                f"{label} recognises “{name}” from a few frequencies alone{which} "
                f"{listed(row['frequencies'].split(), ', ')} (cycles down, across) suffice for "
                f"{row['true_positive_rate']:.0%} of its images (95% interval "
                f"{100 * row['true_positive_low']:.0f} to {row['true_positive_high']:.0%}), and "
                f"{row['false_positive_rate']:.0%} of other classes' are mistaken for it."
            )

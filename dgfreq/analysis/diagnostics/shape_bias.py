"""Whether a model names the shape or the texture, on images in which the two conflict."""

import math
import re
from collections.abc import Iterator
from pathlib import PurePath

import numpy as np
import pandas as pd

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic, Measure
from dgfreq.analysis.bench import Bench, Sample
from dgfreq.analysis.passes import batches
from dgfreq.datasets.layout import key_of
from dgfreq.errors import UserError
from dgfreq.inference.classes import Labels, mean_logits, read_class_map
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet
from dgfreq.training.evaluation import run_model

# As in cat3-elephant2.png.
_SHAPE_AND_TEXTURE = re.compile(r"(\D+)\d+-(\D+)\d+")


def _categories(bench: Bench, cues: set[str]) -> dict[str, Labels]:
    """The model's labels for each category among which it decides."""
    labels, source = bench.labels_by_key, bench.options.class_map
    if not source and cues <= labels.keys():
        return {cue: (labels[cue],) for cue in sorted(cues)}
    try:
        categories = read_class_map(source or "imagenet16", labels, len(bench.classes))
        if cues <= categories.keys():
            return categories
    except UserError:
        if source:
            raise
    raise UserError(
        "shape_bias needs a head for ImageNet, or a class for each of these, by name or in "
        f"--class_map: {', '.join(sorted(cues))}."
    )


def _hits(bench: Bench, images: Sample) -> pd.DataFrame | None:
    """Geirhos et al. (2019): of the decisions for either cue, the share that is for the shape."""
    names = () if images.data.names is None else images.data.names[images.rows]
    matches = [_SHAPE_AND_TEXTURE.fullmatch(PurePath(name).stem) for name in names]
    cues = np.array([list(map(key_of, match.groups())) for match in matches if match])
    if not 0 < len(cues) == len(images):
        return None
    categories = _categories(bench, set(cues.flat))
    logits = run_model(bench.model, batches(images, bench.model))
    decided = mean_logits(logits.float(), list(categories.values())).argmax(1).cpu().numpy()
    hits = np.array(list(categories))[decided, None] == cues
    conflicts = hits[cues[:, 0] != cues[:, 1]]
    shape, texture = conflicts.sum(0).tolist()
    row = {"shape_bias": shape / (shape + texture or math.nan), "images": len(conflicts)}
    row |= {"shape_hits": shape, "texture_hits": texture, "labels": "file names"}
    row |= {"shape_accuracy": conflicts[:, 0].mean(), "texture_accuracy": conflicts[:, 1].mean()}
    return pd.DataFrame([row])


@DIAGNOSTICS.register
class ShapeBias(Diagnostic):
    NAME, TITLE = "shape_bias", "Shape bias"
    NEEDS = (
        "--model, and as --data_dir images that are all named like cat3-elephant2.png, by shape "
        "and texture, as in github.com/rgeirhos/texture-vs-shape"
    )

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        return bench.each(bench.targets(bench.all_unless_limited), lambda x: _hits(bench, x))

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet:
        kinds = {"bias": "shape_bias", "shape": "shape_accuracy", "texture": "texture_accuracy"}
        table = pd.concat(table.assign(kind=k, value=table[column]) for k, column in kinds.items())
        return panels.dots_by_target(table, colours, "kind", "%", "each")

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "Is a cat with an elephant's skin a cat? Each image has one class's shape and "
            "another's texture. The panel shows how often a model names each, and its bias: the "
            "shape's share of the two. People have about 96% (Geirhos et al., 2019)."
        )

    def summary(self, table: pd.DataFrame) -> Iterator[Measure]:
        decided = table["shape_hits"] + table["texture_hits"]
        phrase = "Of the images on which {model} names either cue, it names the shape on {value}"
        yield Measure(phrase, table.assign(value=table["shape_bias"], images=decided))

"""Which diagnostics there are, and their settings. Importing this needs no torch."""

import importlib
from collections.abc import Sequence
from typing import Any

import msgspec

from dgfreq.errors import UserError, suggest
from dgfreq.registry import DIAGNOSTICS

# In the report's order: each one's module in `diagnostics`, and what it shows.
BUILT_IN = {
    "bands": ("bands", "Accuracy on low-pass and high-pass images."),
    "reliance": ("reliance", "Whether predictions follow an image's phase or its amplitude."),
    "indicators": ("indicators", "Four numbers for each model, against its target accuracy."),
    "suppression": ("suppression", "How much a model relies on shape, texture and colour."),
    "shape_bias": ("shape_bias", "Shape against texture, on images in which the two conflict."),
    "corruption": ("corruption", "Error on corrupted images."),
    "critical_band": ("critical_band", "The band of frequencies in which noise harms most."),
    "shortcuts": ("shortcuts", "Classes that are recognised by a pattern, not by the object."),
    "heatmap": ("heatmap", "Error when a wave of one frequency is added."),
    "gradients": ("gradients", "The spectrum of the loss's gradient with respect to the image."),
    "change_rate": ("gradients", "How Mixup or CutMix changes that spectrum."),
    "parts": ("reliance", "Predictions from the amplitude alone, and from the phase alone."),
    "gradcam": ("gradcam", "The regions of an image that support its predicted class."),
    "variance": ("variance", "How well the features of filtered images separate the classes."),
    "hog": ("variance", "The same for fixed HOG descriptors, beside the models'."),
    "curves": ("variance", "Each class's density of feature values."),
    "tsne": ("tsne", "A t-SNE map of the target's features, by class."),
    "density": ("density", "The spectral density of the data, by domain and by class."),
    "amplitude": ("density", "The centroid and spread of the data's amplitudes."),
    "spectra_tsne": ("tsne", "A t-SNE map of the data's low-frequency amplitudes, by domain."),
    "confusion": ("confusion", "Accuracy by class on the target, and confusion matrices."),
    "training": ("training", "Loss and accuracy over training."),
    "sensitivity": ("sensitivity", "Accuracy against each hyperparameter that a sweep varies."),
}
# Which frequencies does a model rely on, and does that go with its accuracy?
IN_EVERY_REPORT = ("bands", "reliance", "indicators")
_USUAL_IMAGES = 512


class Options(msgspec.Struct, frozen=True):
    """What decides a diagnostic's result, beside the checkpoint and the data.

    Attributes:
        max_images: per domain; 0 means all, and None the usual number.
        radii: empty for those that suit the image size.
        class_map: for `shape_bias`, as `dgfreq evaluate` takes it.
    """

    max_images: int | None = None
    radii: tuple[float, ...] = ()
    range_mode: str = "minmax"
    precision: str = "auto"
    class_map: str = ""

    @property
    def images(self) -> int:
        return _USUAL_IMAGES if self.max_images is None else self.max_images


def wanted_names(names: Sequence[str]) -> list[str]:
    """The diagnostics that these words stand for. A report has those of the loaded plugins too."""
    if "report" in names:
        plugins = [name for name in DIAGNOSTICS.names() if name not in BUILT_IN]
        names = [*IN_EVERY_REPORT, *names, *plugins]
    return list(dict.fromkeys(name for name in names if name != "report"))


def diagnostic_named(name: str) -> Any:
    """An instance. A built-in is imported only now, so curves of records need no torch."""
    if name in BUILT_IN:
        importlib.import_module(f"dgfreq.analysis.diagnostics.{BUILT_IN[name][0]}")
    elif name not in DIAGNOSTICS.names():
        hint = suggest(name, ["report", *BUILT_IN, *DIAGNOSTICS.names()])
        raise UserError(f"Unknown diagnostic {name!r}. {hint} A plugin's needs --plugin.")
    return DIAGNOSTICS.get(name)()

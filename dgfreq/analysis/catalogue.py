"""The diagnostics that `dgfreq analyze` offers, and their settings."""

from typing import NamedTuple

import msgspec


class Options(msgspec.Struct, frozen=True):
    """What decides a diagnostic's result, beside the checkpoint and the data.

    Attributes:
        max_images: per domain; 0 means all.
        radii: empty for those that suit the image size.
    """

    max_images: int = 512
    radii: tuple[float, ...] = ()
    range_mode: str = "minmax"
    precision: str = "auto"


class Diagnostic(NamedTuple):
    """Attributes:
    of: "model", "data", or "tables" if it is computed from those that it `uses`.
    passes: forward passes per sampled image and domain, roughly.
    one_seed: a picture of one model, so only each row's first seed is shown.
    """

    title: str
    guide: str
    of: str = "model"
    passes: float = 1
    one_seed: bool = False
    uses: tuple[str, ...] = ()


DIAGNOSTICS = {
    "bands": Diagnostic(
        "Band accuracy",
        "Accuracy when only the frequencies below or above a radius are kept. A model relies on "
        "the frequencies over which its curve climbs or falls.",
        passes=8,
    ),
    "variance": Diagnostic(
        "Inter-class variance",
        "How well the penultimate features of filtered images separate the classes, from 0 to 1. "
        "Small samples raise it, so compare at equal sample sizes.",
        passes=8,
    ),
    "curves": Diagnostic(
        "Feature densities",
        "Each line is one class's density of feature values on the target domain, at the second "
        "radius. Lines that coincide mean that the band does not separate the classes.",
        one_seed=True,
    ),
    "hog": Diagnostic(
        "HOG comparison",
        "The same variance for fixed HOG descriptors, beside the models'. Where HOG still "
        "separates the classes and a model does not, the model has ignored information.",
        of="data",
        uses=("variance",),
    ),
    "gradients": Diagnostic(
        "Gradient spectra",
        "The spectrum of the loss's gradient with respect to the image, on the target domain. "
        "Over training, bright bands are those being learnt, and dots mark each row's peak.",
        passes=3,
    ),
    "change_rate": Diagnostic(
        "Mixup and CutMix change rate",
        "Gradient spectra relative to those of ERM with the same recipe and seed. Red bands get "
        "more of the gradient, and blue ones less.",
        of="tables",
        uses=("gradients",),
    ),
    "density": Diagnostic(
        "Spectral density of the data",
        "Log amplitude by frequency, each image's curve scaled to [0, 1]. Bands are one standard "
        "deviation. Domains whose curves part differ in texture.",
        of="data",
    ),
    "amplitude": Diagnostic(
        "Amplitude statistics",
        "Each image's power-weighted centroid and spread: of the amplitude, which mostly reflects "
        "brightness, and of the frequency. Whiskers span 5% to 95%.",
        of="data",
    ),
    "spectra_tsne": Diagnostic(
        "t-SNE of amplitude spectra",
        "Each point is one image's low-frequency amplitude. If domains form clusters, amplitude "
        "gives the domain away.",
        of="data",
    ),
    "parts": Diagnostic(
        "Amplitude-only and phase-only images",
        "Target images rebuilt from one part of their spectrum, with each model's prediction "
        "below. The legend has the accuracies over all sampled images.",
        one_seed=True,
    ),
    "tsne": Diagnostic(
        "t-SNE of features",
        "Penultimate features of the target domain, by class. Tight, separate clusters are good; "
        "distances between clusters mean little.",
        passes=0.3,
        one_seed=True,
    ),
    "gradcam": Diagnostic(
        "Grad-CAM",
        "Bright regions support the predicted class, which is named below each target image.",
        passes=0,
        one_seed=True,
    ),
    "corruption": Diagnostic(
        "Corruption error",
        "Error on CIFAR-C, averaged over severities; lower is better. It is the mCE only with "
        "all 15 corruptions and --max_images 0.",
        passes=0,
    ),
    "heatmap": Diagnostic(
        "Fourier heat map",
        "Error on the target domain when one frequency is added to the images. The centre is the "
        "lowest frequency, and bright regions are those that the model is sensitive to.",
        passes=514 / 4,
    ),
    "reliance": Diagnostic(
        "Amplitude and phase reliance",
        "Each image takes more and more of the amplitude of one from another class. A model that "
        "relies on phase keeps following the phase's label.",
        passes=5,
    ),
    "indicators": Diagnostic(
        "Frequency bias against target accuracy",
        "Each point is a model, described on source validation images and scored on its target. "
        "Titles give Spearman's rho with a 95% interval; one that spans 0 shows no relation.",
        passes=4,
    ),
}

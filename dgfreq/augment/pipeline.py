"""From a batch of stored pixels to the images that a network sees."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dgfreq.augment import colour, geometry
from dgfreq.augment.transfer import to_device
from dgfreq.fourier.basics import chunk_size

_PADDING = 4


@dataclass(frozen=True)
class Augmentation:
    """A recipe. With no field set, it only resizes, as evaluation does.

    Attributes:
        crop_area: the least area of a random resized crop.
        padding: "grey" or "reflect" for a padded crop.
        jitter: the strength of brightness, contrast, saturation and hue jitter.
        grey, flip: the probabilities of greyscale and of mirroring.
    """

    crop_area: float | None = None
    padding: str | None = None
    jitter: float = 0.0
    grey: float = 0.0
    flip: float = 0.0


AUGMENTATIONS = {
    "none": Augmentation(),
    "domainbed": Augmentation(crop_area=0.7, jitter=0.3, grey=0.1, flip=0.5),
    "crop_jitter": Augmentation(crop_area=0.8, jitter=0.4),
    "crop_jitter_flip": Augmentation(crop_area=0.8, jitter=0.4, flip=0.5),
    "pad_flip": Augmentation(padding="grey", flip=0.5),
    "reflect_flip": Augmentation(padding="reflect", flip=0.5),
}


def prepare(
    pixels: np.ndarray | Tensor,
    sizes: np.ndarray,
    size: int,
    device: torch.device,
    recipe: Augmentation = AUGMENTATIONS["none"],
    rng: np.random.Generator | None = None,
) -> Tensor:
    """Augment and resize a batch on `device`.

    Args:
        pixels: (B, H, W, C), uint8. Each image lies in the top left corner of its slot.
        sizes: (B, 2), each image's height and width.
        rng: on the host, so that the draws are the same on every device.

    Returns:
        (B, C, size, size), float32, in [0, 1].
    """
    count, rng = len(pixels), rng or np.random.default_rng(0)
    if recipe.crop_area:
        boxes = geometry.draw_boxes(sizes, recipe.crop_area, rng)
    else:
        boxes = geometry.whole_boxes(sizes)
    flips = rng.random(count) < recipe.flip
    grey = rng.random(count) < recipe.grey
    factors, order = colour.draw_jitter(count, recipe.jitter, rng)
    source = to_device(pixels, device)
    images = torch.empty(count, source.shape[3], size, size, device=device)

    if not (recipe.crop_area or recipe.jitter) and (sizes == size).all():
        images.copy_(source.permute(0, 3, 1, 2)).div_(255)
        if flips.any():
            rows = to_device(np.flatnonzero(flips), device)
            images[rows] = images[rows].flip(3)
    else:
        step = chunk_size(images)
        for start in range(0, count, step):
            part = slice(start, start + step)
            height, width = sizes[part].max(0)
            used = source[part, :height, :width]
            cropped = geometry.resized_crop(used, boxes[part], flips[part], size)
            if recipe.jitter:
                colour.jitter(cropped.transpose(2, 3), factors[part], order[part], grey[part])
            images[part] = cropped
    if recipe.padding:
        corners = rng.integers(0, 2 * _PADDING + 1, (count, 2))
        images = geometry.padded_crop(images, corners, _PADDING, recipe.padding == "reflect")
    return images

"""From a batch of stored pixels to the images that a network sees."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dgfreq.augment import colour, geometry
from dgfreq.augment.transfer import to_device
from dgfreq.fourier.basics import chunk_size
from dgfreq.protocols.inputs import AUGMENTATIONS, Augmentation

_PADDING = 4
# Of each image: for its box, its jitter, its flip, greyscale, and the corner of a padded crop.
_DRAWS = [geometry.BOX_DRAWS, colour.JITTER_DRAWS, 1, 1, 2]
# How many source pixels, padding included, are turned into floats at once.
_MOST_CPU_PIXELS = 2**21
_MOST_GPU_PIXELS = 2**25


def _parts(
    pixels: Any, sizes: np.ndarray, most_images: int, most_pixels: int
) -> Iterator[slice | np.ndarray]:
    """Which images are resized together: neighbours, or of uneven ones those of like shape."""
    if isinstance(pixels, Tensor):
        step = max(1, min(most_images, most_pixels // int(sizes.max(0).prod())))
        yield from (slice(start, start + step) for start in range(0, len(sizes), step))
        return
    waiting = np.argsort(sizes[:, 0] / sizes[:, 1], kind="stable")
    while len(waiting):
        slot = np.maximum.accumulate(sizes[waiting[:most_images]]).prod(1)
        count = max(1, np.count_nonzero(slot * np.arange(1, len(slot) + 1) <= most_pixels))
        yield waiting[:count]
        waiting = waiting[count:]


def draw_uniform(rng: np.random.Generator, count: int) -> np.ndarray:
    """The draws for `count` images. They are made on the host, to be the same on every device."""
    return rng.random((count, sum(_DRAWS)), np.float32)


def augment(
    pixels: Tensor,
    sizes: Tensor,
    uniform: Tensor,
    size: int,
    augmentation: Augmentation,
    resize: bool = True,
    longest: int | None = None,
) -> Tensor:
    """A pure function, which never waits for the host, and so can be compiled.

    Args:
        pixels: (B, H, W, C), uint8. Each image lies in the top left corner of its slot.
        sizes: (B, 2), each image's height and width.
        uniform: from `draw_uniform`.
        resize: False if every image has the wanted size already.
        longest: as in `resized_crop`.

    Returns:
        (B, C, size, size), float32, in [0, 1].
    """
    for_box, for_jitter, for_flip, for_grey, for_padding = uniform.split(_DRAWS, dim=1)
    flips = for_flip[:, 0] < augmentation.flip
    if augmentation.crop_area:
        boxes = geometry.random_boxes(sizes, augmentation.crop_area, for_box)
        images = geometry.resized_crop(pixels, boxes, flips, size, longest)
    elif resize:
        images = geometry.resized_crop(pixels, geometry.whole_boxes(sizes), flips, size, longest)
    else:
        images = pixels.permute(0, 3, 1, 2).contiguous() / 255
        if augmentation.flip:
            images = torch.where(flips[:, None, None, None], images.flip(3), images)
    if augmentation.jitter:
        amounts, turns = colour.random_jitter(augmentation.jitter, for_jitter)
        grey = for_grey[:, 0] < augmentation.grey
        # An uncompiled crop lies transposed in memory, and colours are quickest in that order.
        axes = (2, 2) if torch.compiler.is_compiling() else (2, 3)
        images = colour.jitter(images.transpose(*axes), amounts, turns, grey).transpose(*axes)
    if augmentation.padding:
        corners = geometry.whole_numbers(for_padding, 2 * _PADDING)
        images = geometry.padded_crop(images, corners, _PADDING, augmentation.padding == "reflect")
    return images


def prepare(
    pixels: Any,
    sizes: np.ndarray,
    size: int,
    device: torch.device,
    augmentation: Augmentation = AUGMENTATIONS["none"],
    uniform: np.ndarray | None = None,
    function: Callable[..., Tensor] = augment,
) -> Tensor:
    """`augment`, or a `function` like it, on `device`, a part at a time, for a store's batch."""
    count, resize = len(pixels), bool((sizes != size).any())
    uniform = draw_uniform(np.random.default_rng(0), count) if uniform is None else uniform
    if isinstance(pixels, np.ndarray | Tensor):
        pixels = to_device(pixels, device)
        channels = pixels.shape[3]
    else:
        channels = pixels[:1].shape[3]
    images = torch.empty(count, channels, size, size, device=device)
    most_pixels = _MOST_CPU_PIXELS if device.type == "cpu" else _MOST_GPU_PIXELS
    only_resizes = resize and augmentation == AUGMENTATIONS["none"] and device.type != "cpu"
    for part in _parts(pixels, sizes, chunk_size(images), most_pixels):
        height, width = sizes[part].max(0)
        used = to_device(pixels[part], device)[:, :height, :width]
        rows = part if isinstance(part, slice) else to_device(part, device)
        if only_resizes and (sizes[part] == (height, width)).all():
            images[rows] = geometry.resized(used, size)
        else:
            inputs = used, to_device(sizes[part], device), to_device(uniform[part], device)
            images[rows] = function(*inputs, size, augmentation, resize)
    return images

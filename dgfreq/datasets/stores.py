"""Decoded images, read a batch at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from dgfreq.datasets.decode import pixel_checksum

# Padding may make a batch this many times as large as its images.
_MOST_PADDING = 2


class UnevenSlots:
    """Slots that would be mostly padding if all had one size. They are filled as they are indexed.

    Indexing gives the slots of those images, only as large as they need to be.
    """

    def __init__(self, fill: Callable[[np.ndarray], Any], count: int) -> None:
        self.fill, self.count = fill, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: Any) -> Any:
        return self.fill(np.arange(self.count)[index])


Batch = tuple[Any, np.ndarray]


def batch_of(fill: Callable[[np.ndarray], Any], sizes: np.ndarray) -> Batch:
    """Build a batch, given a function that writes some images into it and their (B, 2) sizes."""
    if len(sizes) * sizes.max(0).prod() > _MOST_PADDING * sizes.prod(1).sum():
        return UnevenSlots(fill, len(sizes)), sizes
    return fill(np.arange(len(sizes))), sizes


class ImageStore(Protocol):
    @property
    def checksums(self) -> np.ndarray:
        """Each image's `pixel_checksum`. A store that comes from the cache knows them already."""

    def fetch(self, rows: np.ndarray) -> Batch:
        """uint8 (B, H, W, C) slots with an image in each top left corner, and (B, 2) sizes.

        The slots are an array, a tensor if the store is on a GPU, or `UnevenSlots` of either.
        """


def slots_of(images: Sequence[np.ndarray]) -> Batch:
    sizes = np.array([image.shape[:2] for image in images])

    def fill(chosen: np.ndarray) -> np.ndarray:
        pixels = np.zeros((len(chosen), *sizes[chosen].max(0), images[0].shape[2]), np.uint8)
        for slot, number in zip(pixels, chosen, strict=True):
            height, width = sizes[number]
            slot[:height, :width] = images[number]
        return pixels

    return batch_of(fill, sizes)


class ArrayImages:
    """Images of one size: a uint8 (N, H, W, C) array or memory map."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = np.asarray(array)

    flat = property(lambda self: self.array.reshape(-1))
    shapes = property(lambda self: np.tile(self.array.shape[1:], (len(self.array), 1)))

    @functools.cached_property
    def checksums(self) -> np.ndarray:
        return np.array([pixel_checksum(image) for image in self.array], np.int64)

    def fetch(self, rows: np.ndarray) -> Batch:
        return self.array[rows], np.tile(self.array.shape[1:3], (len(rows), 1))


class RaggedImages:
    """Images of the given (N, 3) shapes, one after another in a flat array."""

    def __init__(self, flat: np.ndarray, shapes: np.ndarray) -> None:
        self.flat, self.shapes = np.asarray(flat), shapes
        self.ends = np.concatenate([[0], shapes.prod(1).cumsum()])

    @functools.cached_property
    def checksums(self) -> np.ndarray:
        images = np.split(self.flat, self.ends[1:-1])
        return np.array([pixel_checksum(image) for image in images], np.int64)

    def fetch(self, rows: np.ndarray) -> Batch:
        ends = self.ends
        return slots_of([self.flat[ends[i] : ends[i + 1]].reshape(self.shapes[i]) for i in rows])

"""Images that are decoded as they are needed, for a dataset too large for the cache."""

import functools
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dgfreq.datasets.decode import DECODE_THREADS, Decoded, pixels_of
from dgfreq.datasets.stores import Batch, slots_of
from dgfreq.errors import DatasetError


class Packer:
    """Writes images into one large file, which a shared file system reads best. None is re-encoded.

    If all the files fit into `room`, they are kept as they are. What room is left holds pixels.

    Args:
        reserved: about the bytes of the images that are stored smaller. They take the longest to
            decode, so other images' pixels leave that much room for theirs.
    """

    def __init__(self, file: BinaryIO, paths: Sequence[str], room: float, reserved: float) -> None:
        total = sum(os.path.getsize(path) for path in paths if os.path.exists(path))
        self.file, self.holds_files = file, total <= room
        self.spare = room - total if self.holds_files else room
        self.reserved = reserved
        self.is_decoded: list[bool] = []
        self.ends = [0]

    def add(self, image: Decoded, truncated: bool) -> None:
        extra = image.pixels.size - (len(image.content) if self.holds_files else 0)
        if image.downscaled:
            self.reserved = max(0, self.reserved - image.pixels.size)
        free = self.spare if image.downscaled else self.spare - self.reserved
        # Pillow reads a truncated file only under a switch that all threads share.
        if is_decoded := truncated or extra <= free:
            self.spare -= extra
            self.file.write(image.pixels.data)
        elif self.holds_files:
            self.file.write(image.content)
        self.is_decoded.append(is_decoded)
        self.ends.append(self.file.tell())


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since a forked one does not inherit its parent's threads."""
    return ThreadPoolExecutor(DECODE_THREADS)


class StreamedImages:
    """Gives the same pixels as the cache would.

    Args:
        pack: what a `Packer` wrote.
        index: its `is_decoded` and `ends`, and the images' `shapes` and `checksums`.
    """

    def __init__(
        self, paths: Sequence[str], side: int, pack: np.ndarray, index: dict[str, np.ndarray]
    ) -> None:
        self.paths, self.side, self.pack = paths, side, np.asarray(pack)
        self.is_decoded, self.ends = index["is_decoded"], index["ends"]
        self.shapes, self.checksums = index["shapes"], index["checksums"]
        self._ahead: dict[bytes, list[Future[list[np.ndarray]]]] = {}

    def _image(self, row: int) -> np.ndarray:
        stored = self.pack[self.ends[row] : self.ends[row + 1]]
        if self.is_decoded[row]:
            return stored.reshape(self.shapes[row])
        try:
            content = stored.tobytes() or Path(self.paths[row]).read_bytes()
            return pixels_of(content, self.side)[0]
        except Exception as error:  # Pillow's readers raise many types.
            raise DatasetError(f"{self.paths[row]} can no longer be read: {error}") from None

    def _start(self, rows: np.ndarray) -> list[Future[list[np.ndarray]]]:
        parts = np.array_split(rows, DECODE_THREADS)
        return [_threads(os.getpid()).submit(list, map(self._image, part)) for part in parts]

    def fetch_ahead(self, batches: Iterable[np.ndarray]) -> None:
        """Start decoding the batches that will be fetched next, and give up any others."""
        earlier, self._ahead = self._ahead, {}
        for rows in batches:
            self._ahead[rows.tobytes()] = earlier.pop(rows.tobytes(), []) or self._start(rows)
        for future in (future for parts in earlier.values() for future in parts):
            future.cancel()

    def fetch(self, rows: np.ndarray) -> Batch:
        if len(rows) == 1:  # As DomainBed's loaders ask, each in its own process.
            return slots_of([self._image(rows[0])])
        parts = self._ahead.pop(rows.tobytes(), None) or self._start(rows)
        return slots_of([image for part in parts for image in part.result()])

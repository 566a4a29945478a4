"""The cache of decoded pixels, which all runs share through a memory map."""

import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import numpy as np

from dgfreq.datasets.base import Data, Dataset
from dgfreq.datasets.decode import DECODE_THREADS, Decoded, decode, reading_truncated, stored_side
from dgfreq.datasets.progress import progress
from dgfreq.datasets.stores import ArrayImages, RaggedImages
from dgfreq.datasets.streaming import Packer, StreamedImages
from dgfreq.errors import DatasetError, UserError, counted, listing
from dgfreq.files import atomic, cache_folder, digest, lock_on, make_writable_folder, write_json

# Part of every key. Raise it when decoding or a generated dataset changes.
_VERSION = 7
_BLOCK = 32
TITLE_FILE = "dataset.json"
# The share of truncated files above which a benchmark is a damaged copy.
_MOST_TRUNCATED = 0.01

Index = dict[str, Any]


def cache_entry(
    title: str, key: Sequence[Any], write: Callable[[BinaryIO], Index]
) -> tuple[Index, np.ndarray]:
    """An entry's index and flat pixels. Of the jobs that miss it together, one calls `write`.

    Args:
        title: of the dataset, by which `dgfreq cache` lists the entry.
    """
    folder = cache_folder() / digest(_VERSION, *key)
    index_path, pixels_path = folder / "index.npz", folder / "pixels.bin"

    def read() -> Index | None:
        try:
            with index_path.open("rb") as file:
                index = dict(np.load(file))
            return index if index["bytes"] == pixels_path.stat().st_size else None
        except Exception:  # Missing, or damaged in one of the many ways that NumPy reports.
            return None

    if (index := read()) is None:
        make_writable_folder(folder, "Set DGFREQ_CACHE to a folder that you can write to.")
        with lock_on(folder):
            if (index := read()) is None:
                for leftover in folder.glob(".*.tmp"):
                    leftover.unlink()
                write_json(folder / TITLE_FILE, title)
                with atomic(pixels_path) as file:
                    index = write(file) | {"bytes": file.tell()}
                with atomic(index_path) as file:
                    np.savez(file, **index)
    if not index["bytes"]:
        return index, np.empty(0, np.uint8)
    return index, np.memmap(pixels_path, np.uint8, "r")


def cached(key: Sequence[Any], build: Callable[[], Data]) -> Data:
    """`build()`, which gives images of one size, made once for each `key`: a name, and more."""

    def write(file: BinaryIO) -> Index:
        data = build()
        assert isinstance(data.images, ArrayImages)
        file.write(np.ascontiguousarray(data.images.array).data)
        fields = ("labels", "domain_sizes", "classes", "content")
        index = {"shape": data.images.array.shape, "checksums": data.images.checksums}
        return index | {name: getattr(data, name) for name in fields}

    index, flat = cache_entry(str(key[0]), key, write)
    sizes, classes = (np.asarray(index[name]).tolist() for name in ("domain_sizes", "classes"))
    images = ArrayImages(flat.reshape(index["shape"]))
    images.checksums = index["checksums"]
    return Data(images, index["labels"], sizes, classes, str(index["content"]))


def file_stamps(paths: Sequence[Any]) -> str:
    """Changes when any file does, and not when their folder is moved."""
    stamps = []
    with progress("Checking for changes", len(paths), "files") as report:
        for path in paths:
            try:
                stat = os.stat(path)
                stamps.append((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))
            except OSError:  # A broken link is named later, with the other unreadable files.
                stamps.append((0, 0, 0, 0))
            if len(stamps) % _BLOCK == 0:
                report(len(stamps))
    return digest(stamps)


def size_limit() -> float:
    """The most bytes that one dataset may take in the cache."""
    text = os.environ.get("DGFREQ_CACHE_GB", "").strip() or "16"
    if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+|inf)\s*(?:([mgt])(?:i?b)?)?", text.lower())):
        raise UserError(f"DGFREQ_CACHE_GB must be a number of gigabytes, such as 16, not {text!r}.")
    return float(match[1]) * {"m": 2**20, "g": 2**30, "t": 2**40}[match[2] or "g"]


def _try_decode(paths: Sequence[str], side: int) -> list[Decoded | str]:
    results: list[Decoded | str] = []
    for path in paths:
        try:
            results.append(decode(path, side))
        except DatasetError as error:
            results.append(str(error))
    return results


def _room() -> float:
    return min(size_limit(), 0.8 * shutil.disk_usage(cache_folder()).free)


def _packer(paths: Sequence[str], side: int, file: BinaryIO) -> Packer | None:
    """None if, judging by a sample, the pixels of all images fit into the cache."""
    sample = _try_decode(paths[:: max(1, len(paths) // _BLOCK)], side)
    decoded, scale = [one for one in sample if isinstance(one, Decoded)], len(paths) / len(sample)
    if scale * sum(image.pixels.size for image in decoded) <= _room():
        return None
    reserved = scale * sum(image.pixels.size for image in decoded if image.downscaled)
    return Packer(file, paths, _room(), reserved)


def _decode_each(paths: Sequence[str], side: int) -> Iterator[tuple[Decoded | str, str]]:
    """Each file's pixels or why it has none, and Pillow's complaint if it is only truncated."""
    window = 2 * DECODE_THREADS * _BLOCK  # Bounds the memory held by decoded images.
    with ThreadPoolExecutor(DECODE_THREADS) as pool:
        for start in range(0, len(paths), window):
            blocks = [paths[i : i + _BLOCK] for i in range(start, start + window, _BLOCK)]
            with reading_truncated(False):
                decoded = list(pool.map(_try_decode, blocks, [side] * len(blocks)))
            for row, result in enumerate(itertools.chain(*decoded), start):
                if isinstance(result, Decoded):
                    yield result, ""
                    continue
                with reading_truncated(True):
                    (retried,) = _try_decode([paths[row]], side)
                yield retried, result


def _decode_all(name: str, paths: Sequence[str], side: int, file: BinaryIO) -> Index:
    packer = _packer(paths, side, file)
    keep, content, downscaled = True, hashlib.sha256(), 0
    shapes, checksums, truncated, problems = [], [], [], []
    with progress(f"Decoding {name}", len(paths), "images") as report:
        for row, (result, problem) in enumerate(_decode_each(paths, side)):
            report(row + 1)
            if problem:
                problems.append(problem)
            if isinstance(result, str):
                keep = False
                continue
            if problem:
                truncated.append(row)
            content.update(result.checksum)
            shapes.append(result.pixels.shape)
            checksums.append(result.pixel_checksum)
            downscaled += result.downscaled
            if keep and packer:
                packer.add(result, bool(problem))
            elif keep:
                file.write(result.pixels.data)
    if len(shapes) < len(paths):
        raise DatasetError(
            f"{counted(len(problems), 'image')} of {name} cannot be read. Replace or remove:"
            + listing(problems, limit=1000)
        )
    packed = {k: np.array(getattr(packer, k)) for k in ("is_decoded", "ends")} if packer else {}
    return packed | {
        "shapes": np.array(shapes),
        "checksums": np.array(checksums, np.int64),
        "truncated": np.array(truncated, np.int64),
        "content": content.hexdigest(),
        "downscaled": downscaled,
    }


def _accept_truncated(dataset: Dataset, data: Data, paths: Sequence[str]) -> None:
    """A few are part of a published benchmark. Any others make the copy a partial one."""
    amount = counted(len(paths), "truncated image")
    if not (dataset.PUBLISHED and len(paths) <= _MOST_TRUNCATED * len(data.labels)):
        if not dataset.allow_partial:
            raise DatasetError(
                f"{dataset.title} has {amount}. Replace them, or pass --allow_partial_data to "
                f"read each as far as it goes:{listing(paths, limit=1000)}"
            )
        data.partial = True
    data.caveats["truncated"] = f"Read {amount} as far as possible, as DomainBed does."
    dataset.notes.append(f"{dataset.title} has {amount}:{listing(paths)}")


def load_files(
    dataset: Dataset, paths: list[str], labels: np.ndarray, sizes: list[int], classes: Sequence[str]
) -> Data:
    """Load the images of domains of these `sizes`. Every file is decoded, and so checked, once."""
    side = stored_side(dataset.hparams["image_size"])
    key = ("files", side, str(size_limit()), file_stamps(paths))
    index, flat = cache_entry(
        dataset.title, key, lambda file: _decode_all(dataset.title, paths, side, file)
    )
    shapes = index["shapes"]
    images: StreamedImages | ArrayImages | RaggedImages
    if "is_decoded" in index:
        images = StreamedImages(paths, side, flat, index)
    elif (shapes == shapes[0]).all():
        images = ArrayImages(flat.reshape(-1, *shapes[0]))
    else:
        images = RaggedImages(flat, shapes)
    images.checksums = index["checksums"]
    content, downscaled = str(index["content"]), int(index["downscaled"])
    data = Data(images, labels, sizes, classes, content, downscaled=downscaled)
    if truncated := [paths[row] for row in index["truncated"]]:
        _accept_truncated(dataset, data, truncated)
    return data

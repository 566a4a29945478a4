"""Reading folders as people have them: any letter case, any separator, stray system files."""

import functools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from dgfreq.errors import DatasetError
from dgfreq.files import is_system_file

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".bmp", ".dib", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".jpf", ".jpx", ".tga", ".pcx", ".qoi"),
    *(".webp", ".avif", ".heic"),
)
_TEXT_SUFFIXES = (".txt", ".md", ".json", ".xml", ".csv", ".yaml", ".html", "readme", "license")
# What marks a folder that dgfreq or DomainBed wrote. It may hold figures.
_OUTPUT_MARKS = {".dgfreq", "run.json", "results.jsonl"}
# How the name of a downloaded image starts if its source did not keep the original one.
UNNAMED = "unnamed_"
TRAIN, VALIDATION, TEST = "train", "val", "test"
# "full" is train and crossval together, in the copy of VLCS that has splits.
_SPLIT_OF = {
    **dict.fromkeys(("train", "training", "trainval", "full"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "crossval", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}


@functools.lru_cache(2**16)
def key_of(name: str) -> str:
    """What names have in common if they differ only in case, or in space, `_` and `-`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip()).casefold()


def bare(name: str) -> str:
    """`key_of` without separators, for the names of datasets and their domains."""
    return key_of(name).replace("_", "")


@functools.lru_cache(2**16)
def split_named(name: str) -> str:
    """`TRAIN`, `VALIDATION` or `TEST` for a name such as "Test set". Other names give ""."""
    return _SPLIT_OF.get(re.sub("(set|data|images|split)$", "", bare(name)), "")


def natural_order(key: str) -> tuple[bool, int, str]:
    """Sorts folders named by numbers as numbers."""
    return not key.isdecimal(), int(key) if key.isdecimal() else 0, key


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES) and not is_system_file(name)


def may_be_image(path: str) -> bool:
    return not path.lower().endswith(_TEXT_SUFFIXES)


def suffix_counts(paths: Iterable[str]) -> str:
    """As in "180 .dcm, 2 .txt"."""
    counts = Counter(os.path.splitext(path)[1].lower() or "without a suffix" for path in paths)
    return ", ".join(f"{count} {suffix}" for suffix, count in counts.most_common(5))


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((e for e in entries if not is_system_file(e.name)), key=lambda e: e.name)


def folders_in(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if entry.is_dir()]


def subfolders(folder: Path) -> dict[str, Path]:
    """A folder's subfolders by key. Two with the same key are ambiguous."""
    found: dict[str, Path] = {}
    for path in folders_in(folder):
        if (twin := found.setdefault(key_of(path.name), path)) is not path:
            raise DatasetError(
                f"{twin} and {path} differ only in letter case or separator. Merge or rename them."
            )
    return found


def files_by_name(folder: Path) -> dict[str, Path]:
    """A folder's files by their names in lower case."""
    return {e.name.lower(): Path(e.path) for e in _entries(folder) if e.is_file()}


def find_root(start: Path, names: Iterable[str], holds: Callable[[Path], bool]) -> Path | None:
    """The nearest folder that `holds` the data: `start`, or one below it through `names`.

    A name may end in a commit or a branch, as GitHub's archives unpack.
    """

    def stem(name: str) -> str:
        return bare(re.sub(r"-([0-9a-f]{7,40}|main|master)$", "", name))

    wanted, level = {stem(name) for name in names}, [start]
    for _ in range(4):
        found = [folder for folder in level if holds(folder)]
        if len({folder.resolve() for folder in found}) > 1:
            raise DatasetError(
                f"Both {found[0]} and {found[1]} hold this dataset. Give one as --data_dir."
            )
        if found:
            return found[0]
        level = [
            path for folder in level for path in folders_in(folder) if stem(path.name) in wanted
        ]
    return None


class Row(msgspec.Struct, gc=False):
    """An image. `name` is its path below the folder that was listed. What is unknown is empty."""

    path: str
    name: tuple[str, ...]
    split: str = ""
    domain: str = ""
    label: str = ""
    subject: str = ""
    group: str = ""


def walk(folder: Path) -> Iterator[tuple[tuple[str, ...], str]]:
    """The name and the path of each file below a folder, other than in the output of runs."""
    pending: list[tuple[tuple[str, ...], str]] = [((), str(folder))]
    seen = set()  # Links may form a loop.
    while pending:
        prefix, path = pending.pop()
        if (real := os.path.realpath(path)) in seen or (prefix and is_output(path)):
            continue
        seen.add(real)
        for entry in _entries(path):
            if entry.is_dir():
                pending.append(((*prefix, entry.name), entry.path))
            else:
                yield (*prefix, entry.name), entry.path


def is_output(folder: Path | str) -> bool:
    return any(os.path.exists(os.path.join(folder, mark)) for mark in _OUTPUT_MARKS)


def holds_images(folder: Path) -> bool:
    return not is_output(folder) and any(is_image(name[-1]) for name, _ in walk(folder))


def list_images(
    folder: Path, passed_over: list[str], split: str = "", domain: str = "", label: str = ""
) -> list[Row]:
    """The images in a folder and below it. Its other files are added to `passed_over`."""
    images = []
    for name, path in walk(folder):
        if path.lower().endswith(IMAGE_SUFFIXES):
            inner_split = next(filter(None, map(split_named, name[:-1])), "")
            images.append(Row(path, name, split or inner_split, domain, label))
        else:
            passed_over.append(path)
    return sorted(images, key=lambda image: image.name)

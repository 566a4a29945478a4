"""Reading folders as people have them: any letter case, any separator, stray system files."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from dgfreq.errors import DatasetError
from dgfreq.files import is_system_file

IMAGE_SUFFIXES = tuple(
    f".{suffix}" for suffix in "jpg jpeg jfif png bmp gif ppm pgm tif tiff webp avif heic".split()
)
_VALIDATION = {"val", "valid", "validation", "crossval"}
_SPLITS = {"train", "test", *_VALIDATION}


def key_of(name: str) -> str:
    """What names have in common if they differ only in case, or in space, `_` and `-`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip()).casefold()


def natural_order(key: str) -> tuple[bool, int, str]:
    """Sorts folders named by numbers as numbers."""
    return not key.isdecimal(), int(key) if key.isdecimal() else 0, key


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((e for e in entries if not is_system_file(e.name)), key=lambda e: e.name)


def subfolders(folder: Path) -> dict[str, Path]:
    """A folder's subfolders by key. Two with the same key are ambiguous."""
    found: dict[str, Path] = {}
    for path in (Path(entry.path) for entry in _entries(folder) if entry.is_dir()):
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

    def bare(name: str) -> str:
        return key_of(re.sub(r"-([0-9a-f]{7,40}|main|master)$", "", name)).replace("_", "")

    wanted, level = {bare(name) for name in names}, [start]
    for _ in range(4):
        found = [folder for folder in level if holds(folder)]
        if len({folder.resolve() for folder in found}) > 1:
            raise DatasetError(
                f"Both {found[0]} and {found[1]} hold this dataset. Give one as --data_dir."
            )
        if found:
            return found[0]
        entries = (entry for folder in level for entry in _entries(folder))
        level = [Path(e.path) for e in entries if e.is_dir() and bare(e.name) in wanted]
    return None


class ImageFile(NamedTuple):
    """An image: its path below its class folder, its whole path, and whether it is under `val`."""

    name: tuple[str, ...]
    path: str
    validation: bool


def list_images(folder: Path | str, validation: bool = False) -> list[ImageFile]:
    """The images in a folder and below it."""
    images: list[ImageFile] = []
    pending: list[tuple[tuple[str, ...], str]] = [((), str(folder))]
    seen = set()  # Links may form a loop.
    while pending:
        prefix, path = pending.pop()
        if (real := os.path.realpath(path)) in seen:
            continue
        seen.add(real)
        for entry in _entries(path):
            if entry.is_dir():
                pending.append(((*prefix, entry.name), entry.path))
            elif entry.name.lower().endswith(IMAGE_SUFFIXES):
                images.append(ImageFile((*prefix, entry.name), entry.path, validation))
    return images


class ClassFolder(NamedTuple):
    path: Path
    images: list[ImageFile]


def read_domain(folder: Path, notes: list[str]) -> dict[str, ClassFolder]:
    """`<class>/<image>` or `{train,val}/<class>/<image>`, by class key, in torchvision's order."""
    children = subfolders(folder)
    parts = {"": folder}
    if "train" in children and len(children.keys() & _SPLITS) > 1 and subfolders(children["train"]):
        if strays := [path for key, path in children.items() if key not in _SPLITS]:
            raise DatasetError(f"{strays[0]} lies beside the train and val folders. Move it away.")
        parts = children
    classes: dict[str, ClassFolder] = {}
    for split, part in parts.items():
        if loose := [name for name in files_by_name(part) if name.endswith(IMAGE_SUFFIXES)]:
            notes.append(f"{len(loose)} images directly in {part} have no class, and are not used.")
        for key, path in subfolders(part).items():
            images = classes.setdefault(key, ClassFolder(path, [])).images
            images.extend(list_images(path, split in _VALIDATION))
    for _, images in classes.values():
        images.sort(key=lambda image: (image.name[:-1], image.name[-1]))
    return classes

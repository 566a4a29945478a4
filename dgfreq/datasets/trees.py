"""Domains, classes and splits in a tree of folders.

The split folders may be at any level: above the domains, above the classes, or below them.
"""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dgfreq.datasets import layout
from dgfreq.datasets.layout import ImageFile, split_named
from dgfreq.errors import DatasetError, counted, listing
from dgfreq.files import is_system_file

# What marks a folder that dgfreq or DomainBed wrote. It may hold figures.
OUTPUT_MARKS = {".dgfreq", "run.json", "results.jsonl"}
_TEXT_SUFFIXES = (".txt", ".md", ".json", ".xml", ".csv", ".yaml", ".html", "readme", "license")


class DomainFolder(NamedTuple):
    """A domain's name as written, and each of its folders with the split that it lies in."""

    name: str
    parts: dict[Path, str]

    @property
    def path(self) -> Path:
        return next(iter(self.parts))


class ClassImages(NamedTuple):
    """A class's name as written, where messages say that it is, and its images in one domain."""

    name: str
    place: Path | str
    images: list[ImageFile]


class DomainImages(NamedTuple):
    """A domain's name as written, where messages say that it is, and its classes by key."""

    name: str
    place: Path | str
    classes: dict[str, ClassImages]


def _split_folders(folders: Sequence[Path]) -> dict[Path, str]:
    """The folders that are named as splits. A "full" beside "train" only repeats the others."""
    splits = {path: split for path in folders if (split := split_named(path.name))}
    unions = [path for path in splits if layout.bare(path.name) in ("full", "trainval")]
    if any(split == layout.TRAIN and path not in unions for path, split in splits.items()):
        return {path: split for path, split in splits.items() if path not in unions}
    return splits


def _holds_only_folders(folder: Path) -> bool:
    with os.scandir(folder) as entries:
        if any(layout.is_image(entry.name) for entry in entries):
            return False
    return bool(layout.folders_in(folder))


def holds_images(folder: Path) -> bool:
    """Whether there is any image below a folder, other than in the output of runs."""
    seen = set()  # Links may form a loop.
    for path, folders, files in os.walk(folder, followlinks=True):
        if OUTPUT_MARKS.intersection(folders + files) or os.path.realpath(path) in seen:
            folders.clear()
        elif any(map(layout.is_image, files)):
            return True
        seen.add(os.path.realpath(path))
        folders[:] = [name for name in folders if not is_system_file(name)]
    return False


def domains_in(root: Path) -> dict[str, DomainFolder]:
    """`<domain>/` and `<split>/<domain>/`, by key."""
    children = list(layout.subfolders(root).values())
    splits = _split_folders(children)
    below = {path: split for part, split in splits.items() for path in layout.folders_in(part)}
    # `train/<class>/<image>` has no domains below the split, and is a domain itself.
    places = dict.fromkeys(children, "")
    if any(map(_holds_only_folders, below)) and not any(
        layout.is_image(name) for path in below for name in os.listdir(path)
    ):
        places = below | {path: "" for path in children if not split_named(path.name)}
    domains: dict[str, DomainFolder] = {}
    for path, split in places.items():
        domain = domains.setdefault(layout.key_of(path.name), DomainFolder(path.name, {}))
        domain.parts[path] = split
    return domains


def _class_parents(folder: Path, split: str) -> dict[Path, str]:
    """The folders that hold a domain's class folders, each with its split."""
    children = layout.subfolders(folder)
    named = [path for path in children.values() if split_named(path.name)]
    others = [path for path in children.values() if path not in named]
    inner = {key for path in named for key in layout.subfolders(path)}
    # A class may be called "train". It is the only one with such a name, and repeats no sibling.
    repeats_siblings = any(layout.key_of(path.name) in inner for path in others)
    if not inner or (others and len(named) == 1 and not repeats_siblings):
        return {folder: split}
    if others:
        raise DatasetError(
            f"{others[0]} lies beside the split folder {named[0].name}. Move it into a split "
            "folder, or away."
        )
    return _split_folders(named)


def read_domain(domain: DomainFolder, passed_over: list[str], notes: list[str]) -> DomainImages:
    """A domain's images, in torchvision's order. Its other files are added to `passed_over`."""
    classes: dict[str, ClassImages] = {}
    for folder, outer_split in domain.parts.items():
        parents = _class_parents(folder, outer_split)
        if folder not in parents:
            notes += [
                f"{path} is taken to repeat the split folders beside it, and is not used."
                for path in layout.folders_in(folder)
                if path not in parents
            ]
        for parent in dict.fromkeys([folder, *parents]):
            passed_over += map(str, layout.files_by_name(parent).values())
        for parent, split in parents.items():
            for key, path in layout.subfolders(parent).items():
                found = classes.setdefault(key, ClassImages(path.name, path, []))
                found.images.extend(layout.list_images(path, passed_over, split))
    for found in classes.values():
        found.images.sort(key=lambda image: (image.name[:-1], image.name[-1]))
    return DomainImages(domain.name, domain.path, classes)


def may_be_image(path: str) -> bool:
    return not path.lower().endswith(_TEXT_SUFFIXES)


def by_suffix(paths: Sequence[str]) -> str:
    """Count files by their suffix, as in "180 .dcm, 2 .txt"."""
    counts = Counter(os.path.splitext(path)[1].lower() or "without a suffix" for path in paths)
    return ", ".join(f"{count} {suffix}" for suffix, count in counts.most_common(5))


def passed_over_note(paths: Sequence[str]) -> str:
    likeliest_images = sorted(paths, key=lambda path: (not may_be_image(path), path))
    return (
        f"Passed over {counted(len(paths), 'file')} outside a class folder or of a type that is "
        f"not read ({by_suffix(paths)}):{listing(likeliest_images, 5)}"
    )

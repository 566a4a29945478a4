"""Domains, classes and splits in a tree of folders.

The split folders may be at any level: above the domains, above the classes, or below them.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dgfreq.datasets import layout
from dgfreq.datasets.layout import split_named
from dgfreq.datasets.progress import progress
from dgfreq.datasets.table import Table
from dgfreq.errors import DatasetError


class DomainFolder(NamedTuple):
    """A domain's name as written, and each of its folders with the split that it lies in."""

    name: str
    parts: dict[Path, str]

    @property
    def path(self) -> Path:
        return next(iter(self.parts))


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


def _read_domain(domain: DomainFolder, table: Table, notes: list[str]) -> None:
    classes: dict[str, Path] = {}
    for folder, outer_split in domain.parts.items():
        parents = _class_parents(folder, outer_split)
        if folder not in parents:
            notes += [
                f"{path} is taken to repeat the split folders beside it, and is not used."
                for path in layout.folders_in(folder)
                if path not in parents
            ]
        for parent in dict.fromkeys([folder, *parents]):
            table.passed_over += map(str, layout.files_by_name(parent).values())
        for parent, split in parents.items():
            for key, path in layout.subfolders(parent).items():
                label = classes.setdefault(key, path).name
                table.rows += layout.list_images(path, table.passed_over, split, domain.name, label)
    table.class_folders += classes.values()


def read_tree(root: Path, domains: Sequence[DomainFolder], title: str, notes: list[str]) -> Table:
    """The domains' images, in torchvision's order."""
    table = Table(root, domains={domain.name: domain.path for domain in domains})
    with progress(f"Listing {title}", len(domains), "domains") as report:
        for done, domain in enumerate(domains, start=1):
            _read_domain(domain, table, notes)
            report(done)
    table.rows.sort(key=lambda row: (row.name[:-1], row.name[-1]))
    return table

"""Split lists such as `sketch_train.txt`: a line per image, with its path and a label."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from dgfreq.datasets import layout
from dgfreq.datasets.layout import TEST, TRAIN, Row, key_of
from dgfreq.errors import DatasetError, listing
from dgfreq.files import read_text

_SUFFIX = "|".join(map(re.escape, layout.IMAGE_SUFFIXES))
_LINE = re.compile(rf"""["']?(.+?(?:{_SUFFIX}))["']?(?:[\s,;|]+["']?\d+["']?)?[\s,;]*""", re.I)
_NAME = re.compile(r"(.+?)[\s_-]([a-z]+)(?:_kfold)?\.txt")


def identity(path: str) -> tuple[str, ...]:
    """Domain, class and file name, wherever the dataset lay when the list was written."""
    *folders, name = re.split(r"[\\/]+", path)[-3:]
    return (*(key_of(folder) for folder in folders if folder != "."), name.casefold())


def read_list(path: Path) -> set[tuple[str, ...]]:
    """The images that a list names. Its labels are ignored: they come from the class folders."""
    images = set()
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        if line := line.strip():
            if not (match := _LINE.fullmatch(line)):
                raise DatasetError(
                    f"{path}, line {number}: expected 'domain/class/image label', "
                    f"not {line[:80]!r}."
                )
            images.add(identity(match[1]))
    return images


def is_list_folder(name: str) -> bool:
    return "split" in name.lower() or "list" in name.lower()


def places(near: Iterable[Path]) -> Iterator[Path]:
    """The folders in which lists are looked for."""
    for folder in dict.fromkeys(near):
        yield folder
        yield from (path for path in layout.folders_in(folder) if is_list_folder(path.name))


def lists_in(folder: Path, spellings: Sequence[set[str]]) -> list[dict[str, Path]]:
    """Each domain's lists by split, given the `bare` names that the domain goes by."""
    found: list[dict[str, Path]] = [{} for _ in spellings]
    for name, path in layout.files_by_name(folder).items():
        if (match := _NAME.fullmatch(name)) and (split := layout.split_named(match[2])):
            for lists, names in zip(found, spellings, strict=True):
                if layout.bare(match[1]) in names:
                    lists[split] = path
    return found


def assign(rows: Sequence[Row], lists: Mapping[str, Path], all_present: bool) -> None:
    """Set the split of each of a domain's rows. Without a train list, the unlisted ones train.

    Args:
        all_present: refuse a list that names an image which is not there.
    """
    listed = {split: read_list(path) for split, path in lists.items()}
    depth = min((len(image) for images in listed.values() for image in images), default=3)
    listed = {split: {image[-depth:] for image in images} for split, images in listed.items()}
    present = [identity(row.path)[-depth:] for row in rows]
    # PACS's test list is the whole domain, for when it is the target.
    if listed.get(TRAIN) and listed.get(TEST, set()).issuperset(present):
        del listed[TEST]
    names = " and ".join(lists[split].name for split in listed)
    where = f"{names} in {next(iter(lists.values())).parent}"

    found = [[split for split, images in listed.items() if image in images] for image in present]
    if twice := [row.path for row, splits in zip(rows, found, strict=True) if len(splits) > 1]:
        raise DatasetError(
            f"{len(twice)} images are in two of {where}. Keep each in one.{listing(twice, 5)}"
        )
    unlisted = [row.path for row, splits in zip(rows, found, strict=True) if not splits]
    if unlisted and TRAIN in listed:
        raise DatasetError(
            f"{len(unlisted)} images are in neither of {where}. List them, or move them away."
            + listing(unlisted, 5)
        )
    if empty := [lists[split] for split, images in listed.items() if not images]:
        raise DatasetError(f"{empty[0]} is empty. Restore it, or delete it.")
    absent = sorted("/".join(image) for image in set().union(*listed.values()).difference(present))
    if absent and all_present:
        raise DatasetError(
            f"{len(absent)} images of {where} are not there. Restore them, or remove their lines."
            + listing(absent, 5)
        )
    for row, splits in zip(rows, found, strict=True):
        row.split = splits[0] if splits else TRAIN

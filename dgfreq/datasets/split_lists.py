"""Official split lists: a line per image, with its path and a label."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from dgfreq.datasets.layout import key_of
from dgfreq.errors import DatasetError, listing
from dgfreq.files import read_text

_LINE = re.compile(r"""["']?(.+?\.(?:jpe?g|png))["']?(?:[\s,;|]+["']?\d+["']?)?[\s,;]*""", re.I)


def _identity(path: str) -> tuple[str, ...]:
    """Domain, class and file name, wherever the dataset lay when the list was written."""
    *folders, name = re.split(r"[\\/]+", path)[-3:]
    return (*map(key_of, folders), name.casefold())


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
            images.add(_identity(match[1]))
    return images


def validation_mask(
    paths: Sequence[str], train_lists: Iterable[Path], validation_lists: Iterable[Path]
) -> np.ndarray:
    """Which of `paths` the lists put in validation. Each must be in exactly one split."""
    train_lists = list(train_lists)
    train = set().union(*map(read_list, train_lists))
    validation = set().union(*map(read_list, validation_lists))
    identities = [_identity(path) for path in paths]
    for count, fault in (
        (2, "both the train and the crossval"),
        (0, "neither a train nor a crossval"),
    ):
        wrong = [
            path
            for path, image in zip(paths, identities, strict=True)
            if (image in train) + (image in validation) == count
        ]
        if wrong:
            raise DatasetError(
                f"{len(wrong)} images are in {fault} list of {train_lists[0].parent}. "
                f"Restore the official lists.{listing(wrong, 5)}"
            )
    return np.array([image in validation for image in identities])

"""Any folder or table of images, for a model that was not trained on it."""

import functools
from collections.abc import Collection

from dgfreq.datasets import layout
from dgfreq.datasets.base import Data
from dgfreq.datasets.description import read_table
from dgfreq.datasets.layout import Row, key_of, split_named
from dgfreq.datasets.table import Table
from dgfreq.datasets.user_folder import Folder
from dgfreq.errors import DatasetError
from dgfreq.hparams import Fixed

UNLABELLED = -1


class LooseImages(Folder):
    """`<image>`, `<class>/<image>`, `<domain>/<class>/<image>`, a table or its description."""

    HPARAMS = {
        "class_level": Fixed(
            default=UNLABELLED,
            limits=(UNLABELLED, 100),
            doc="How many folders lie above the classes' folders. They name the domain.",
        )
    }

    @property
    def is_labelled(self) -> bool:
        return self.hparams["class_level"] != UNLABELLED

    @functools.cached_property
    def _found(self) -> Table:
        if self.file:
            return read_table(self.file, ["path"], self.notes)
        others: list[str] = []
        table = Table(self.data_dir, layout.list_images(self.data_dir, others))
        if not table.rows:
            raise DatasetError(
                f"{self.data_dir} holds no images. They end in {' '.join(layout.IMAGE_SUFFIXES)}."
            )
        table.passed_over = list(filter(layout.may_be_image, others))
        self.notes += table.notes()
        return table

    def find_classes(self, known: Collection[str]) -> None:
        """Take the level of folders that has most of the `known` class keys, or else the last."""
        rows = self._found.rows
        shallow, deep = (pick(rows, key=lambda row: len(row.name)) for pick in (min, max))
        if len(deep.name) < 2:
            self.hparams["class_level"] = 0 if rows[0].label else UNLABELLED
            return

        def is_class(row: Row, level: int) -> bool:
            name, *below = row.name[level:-1] or [""]
            # Domains are numbered too, so a number is a class only where it holds the images.
            is_above = name.isdecimal() and not all(map(split_named, below))
            return key_of(name) in known and not is_above

        matches = [sum(is_class(row, level) for row in rows) for level in range(len(deep.name) - 1)]
        level = matches.index(max(matches)) if max(matches) else max(0, len(shallow.name) - 2)
        if len(shallow.name) < level + 2:
            raise DatasetError(
                f"{shallow.path} is in no class's folder, as {deep.path} is. Move it into one, or "
                "away."
            )
        self.hparams["class_level"] = level

    def read_table(self) -> Table:
        table, level, title = self._found, self.hparams["class_level"], self.title
        for row in table.rows:
            if not self.file:
                row.domain = "/".join(row.name[: max(0, level)]) or title
                row.label = row.name[level] if self.is_labelled else ""
        table.domains = {name: name for name in sorted({row.domain for row in table.rows})}
        return table

    @property
    def classes(self) -> list[str]:
        """The names of the classes, before any image is decoded."""
        return self.read_table().classes()

    def keep_classes(self, names: Collection[str]) -> int:
        """Leave out the images of other classes, and count them."""
        rows, keys = self.read_table().rows, set(map(key_of, names))
        self._found.rows = [row for row in rows if key_of(row.label) in keys]
        return len(rows) - len(self._found.rows)

    def domain_names(self) -> list[str]:
        return list(self.read_table().domains)

    def load(self) -> Data:
        if count := sum(row.split == layout.TRAIN for row in self._found.rows):
            self.notes.append(f"Every split is used, and {count} of the images are marked train.")
        return self.read_table().load(self, self.classes)

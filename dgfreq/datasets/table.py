"""The one table that every reader gives, whether the data is folders, lists, CSV or Parquet."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dgfreq.datasets.base import Data, Dataset
from dgfreq.datasets.cache import load_files
from dgfreq.datasets.layout import Row, key_of, may_be_image, natural_order, suffix_counts
from dgfreq.errors import DatasetError, counted, listing

# Up to this many domains that lack a class are named one by one.
_NAMED_GAPS = 8


@dataclass
class Table:
    """A row for each image. Within a domain and a class, their order is the reader's.

    Attributes:
        folder: where the images' names start.
        domains: each domain's name, in order, and where messages say that it is.
        class_folders: those of a tree, empty ones too.
        passed_over: the files that are not read.
    """

    folder: Path
    rows: list[Row] = field(default_factory=list)
    domains: dict[str, Path | str] = field(default_factory=dict)
    class_folders: list[Path] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)

    def by_domain(self) -> list[list[Row]]:
        rows: dict[str, list[Row]] = {name: [] for name in self.domains}
        for row in self.rows:
            rows[row.domain].append(row)
        return list(rows.values())

    def sizes(self) -> list[int]:
        return [len(rows) for rows in self.by_domain()]

    def spellings(self) -> dict[str, str]:
        """By key, each class as most domains spell it."""
        pairs = dict.fromkeys((row.domain, row.label) for row in self.rows)
        names = Counter([path.name for path in self.class_folders] or [name for _, name in pairs])
        return {key_of(name): name for name, _ in reversed(names.most_common())}

    def classes(self) -> list[str]:
        """The classes that have images, sorted, and those named by numbers as numbers."""
        spellings, keys = self.spellings(), {key_of(row.label) for row in self.rows}
        return [spellings[key] for key in sorted(keys, key=natural_order)]

    def check(self, classes: Sequence[str]) -> list[str]:
        """Refuse a table that nothing can be trained on. Returns what the user should know."""
        gaps = []
        for place, rows in zip(self.domains.values(), self.by_domain(), strict=True):
            if not rows:
                raise DatasetError(
                    f"{place} holds no images. Expected <class>/<image> in it. "
                    + "".join(self.notes())
                )
            present = {key_of(row.label) for row in rows}
            if absent := [name for name in classes if key_of(name) not in present]:
                gaps.append(f"{place} has no images of the class {', '.join(absent)}.")
        if len(classes) < 2:
            raise DatasetError(f"{self.folder} holds one class, and training needs at least two.")
        if len(gaps) > _NAMED_GAPS:
            gaps = [f"{len(gaps)} of the {len(self.domains)} domains lack some of the classes."]
        return gaps + self.notes()

    def notes(self) -> list[str]:
        if not (paths := sorted(self.passed_over, key=lambda path: (not may_be_image(path), path))):
            return []
        return [
            f"Passed over {counted(len(paths), 'file')} outside a class folder or of a type that "
            f"is not read ({suffix_counts(paths)}):{listing(paths, 5)}"
        ]

    def load(self, dataset: Dataset, classes: Sequence[str]) -> Data:
        """Sort the rows by domain and class, and decode their images."""
        label_of = {key_of(name): label for label, name in enumerate(classes)}
        domains = [
            sorted(rows, key=lambda r: label_of[key_of(r.label)]) for rows in self.by_domain()
        ]
        rows = self.rows = [row for rows in domains for row in rows]
        labels = np.array([label_of[key_of(row.label)] for row in rows], np.int64)
        data = load_files(dataset, [row.path for row in rows], labels, self.sizes(), classes)
        start = f"{self.folder}/"
        data.names = np.array([row.path.removeprefix(start) for row in rows], object)
        if unknown := sum(not row.subject for row in rows) % len(rows):
            data.caveats["no_subject"] = (
                f"The subject of {counted(unknown, 'image')} is unknown, so each counts as another."
            )
        if any(row.subject for row in rows):
            data.subjects = np.array([row.subject or row.path for row in rows], object)
        if rows[0].group:
            data.groups = np.array([row.group for row in rows], object)
        return data

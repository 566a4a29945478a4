"""Datasets stored as `<domain>/<class>/<image>`."""

from collections import Counter
from pathlib import Path
from typing import ClassVar

import numpy as np

from dgfreq.datasets import layout, split_lists, trees
from dgfreq.datasets.base import Data, Dataset
from dgfreq.datasets.layout import TEST, TRAIN, VALIDATION, bare, key_of
from dgfreq.datasets.table import Table
from dgfreq.datasets.trees import DomainFolder
from dgfreq.errors import DatasetError, counted, listing


class ImageFolderDomains(Dataset):
    """Declare `DIRECTORY`, `DOMAINS` and `NUM_CLASSES`; the rest is done here.

    Class attributes:
        CLASSES: the class folders in label order, where they are known.
        ALIASES: other names of the folders that lead from `--data_dir` to the domains.
        LISTED_SPLITS: the splits for which a published dataset has a list per domain.
    """

    CLASSES: ClassVar[tuple[str, ...]] = ()
    ALIASES: ClassVar[tuple[str, ...]] = ()
    LISTED_SPLITS: ClassVar[tuple[str, ...]] = (TRAIN, VALIDATION)

    # What `load` read, and the split of each of its rows once that has been asked for.
    table = Table(Path())
    _splits: np.ndarray | None = None

    def spellings(self) -> list[set[str]]:
        """The `bare` names that each domain's folder and lists may have."""
        return [set(map(bare, (d.folder or d.name, *d.aliases))) for d in self.DOMAINS]

    def root(self) -> Path:
        def present(folder: Path) -> list[bool]:
            near = layout.folders_in(folder)
            below = [p for d in near if layout.split_named(d.name) for p in layout.folders_in(d)]
            found = {bare(path.name) for path in near + below}
            return [bool(names & found) for names in self.spellings()]

        # Datasets share names of domains, so a folder with all of them comes first.
        names = (self.DIRECTORY, self.name, "images", *self.ALIASES)
        root = layout.find_root(self.data_dir, names, lambda folder: all(present(folder)))
        root = root or layout.find_root(self.data_dir, names, lambda folder: any(present(folder)))
        if root:
            return root
        expected = self.data_dir / self.DIRECTORY / self.DOMAINS[0].folder
        raise DatasetError(
            f"No {self.name} in {self.data_dir}: expected {expected}/<class>/<image>."
            + self.how_to_get()
        )

    def domain_folders(self) -> list[DomainFolder]:
        root = self.root()
        found = list(trees.domains_in(root).values())
        folders = []
        for domain, names in zip(self.DOMAINS, self.spellings(), strict=True):
            matches = [folder for folder in found if bare(folder.name) in names]
            if not matches:
                raise DatasetError(
                    f"{root} lacks the domain {domain.folder}. Restore it, or move the folder "
                    f"aside.{self.how_to_get()}"
                )
            if len(matches) > 1:
                raise DatasetError(
                    f"{matches[0].path} and {matches[1].path} are both the domain {domain.name}. "
                    "Move one away."
                )
            folders.append(matches[0])
        self.notes += [
            f"{folder.path} is not a domain of {self.name}, and is not used."
            for folder in found
            if folder not in folders and not split_lists.is_list_folder(folder.name)
        ]
        return folders

    def read_table(self) -> Table:
        return trees.read_tree(self.root(), self.domain_folders(), self.title, self.notes)

    def class_names(self, table: Table) -> list[str]:
        """The one class map of all domains."""
        presence = Counter(key_of(path.name) for path in table.class_folders)
        rarest, strays = min(presence.values(), default=0), set()
        if self.CLASSES:
            strays = presence.keys() - map(key_of, self.CLASSES)
        elif len(presence) > (self.NUM_CLASSES or len(presence)) and rarest < len(table.domains):
            strays = {key for key, count in presence.items() if count == rarest}
        if folders := [path for path in table.class_folders if key_of(path.name) in strays]:
            raise DatasetError(
                f"{self.name} has {self.NUM_CLASSES} classes. Move out the folders that are not "
                f"among them:{listing(folders)}"
            )
        # Sorted as DomainBed sorts, so that labels and splits match its.
        return list(self.CLASSES) or sorted(table.spellings().values())

    def _refuse_other_level(self, table: Table) -> None:
        """Refuse folders that stand where the classes should, and are something else."""
        classes, rows = table.classes(), table.rows
        if not (rows and table.class_folders) or len(classes) == self.NUM_CLASSES:
            return
        if all(map(layout.split_named, classes)):
            raise DatasetError(
                f"{table.class_folders[0]} is a split, and holds no class folders. Sort its images "
                "into <class>/<image>."
            )
        if all(len(row.name) > 1 and not layout.split_named(row.name[0]) for row in rows):
            raise DatasetError(
                f"The images lie deeper than <domain>/<class>/<image>, as {rows[0].path} does. "
                "Give the folder that holds the domains as --data_dir, and call split folders "
                "train, val and test."
            )

    def load(self) -> Data:
        table = self.table = self.read_table()
        self._splits = None
        self._refuse_other_level(table)
        classes = self.class_names(table)
        self.notes += table.check(classes)
        differences = self.count_differences(table.sizes(), len(classes))
        partial = self.tolerate(differences and differences + self.notes)
        data = table.load(self, classes)
        data.partial |= partial
        counts_agree = self.DOMAINS and self.DOMAINS[0].size and not partial
        if (unread := list(filter(layout.may_be_image, table.passed_over))) and not counts_agree:
            data.caveats["passed_over"] = (
                f"Passed over {counted(len(unread), 'file')} of the data "
                f"({layout.suffix_counts(unread)})."
            )
        if self.PUBLISHED and any(row.name[-1].startswith(layout.UNNAMED) for row in table.rows):
            data.caveats["renamed"] = (
                "This copy lacks the original file names, so its seeded splits are not DomainBed's."
            )
        return data

    def list_places(self) -> list[Path]:
        """The folders in which, and in whose list folders, split lists are looked for."""
        if self.PUBLISHED:
            return [self.root(), self.root().parent, self.data_dir]
        beside = self.data_dir / f"{self.DIRECTORY}_splits"
        return [self.root(), beside] if beside.is_dir() else [self.root()]

    def lists(self) -> list[dict[str, Path]]:
        """Each domain's split lists, from the nearest folder that has them."""
        for folder in split_lists.places(self.list_places()):
            found = split_lists.lists_in(folder, self.spellings())
            if not self.PUBLISHED:
                if any(found):
                    return found
                continue
            missing = [
                f"{domain.folder}_{split}"
                for domain, lists in zip(self.DOMAINS, found, strict=True)
                for split in self.LISTED_SPLITS
                if split not in lists
            ]
            if not missing:
                return [{split: lists[split] for split in self.LISTED_SPLITS} for lists in found]
            # Fewer lists than that are another dataset's, whose domains have the same names.
            if len(missing) < len(self.DOMAINS):
                raise DatasetError(f"{folder} lacks the lists {', '.join(missing)}.")
        return []

    def side_files(self) -> list[Path]:
        return [path for lists in self.lists() for path in lists.values()]

    def _mask(self, split: str) -> np.ndarray | None:
        """The rows of a split, by the split folders or else by the lists."""
        if self._splits is None:
            for rows, lists in zip(self.table.by_domain(), self.lists(), strict=False):
                if lists and not any(row.split for row in rows):
                    split_lists.assign(rows, lists, all_present=not self.PUBLISHED)
            self._splits = np.array([row.split for row in self.table.rows])
        mask = self._splits == split
        return mask if mask.any() else None

    def official_validation(self) -> np.ndarray | None:
        return self._mask(VALIDATION)

    def official_test(self) -> np.ndarray | None:
        return self._mask(TEST)


class SortedDomains(ImageFolderDomains):
    """As DomainBed reads a dataset: folders with no known name are its domains in sorted order."""

    PUBLISHED = True

    def root(self) -> Path:
        try:
            return super().root()
        except DatasetError:
            root = self.data_dir / self.DIRECTORY
            if root.is_dir() and layout.folders_in(root) and not self._knows_a_name(root):
                return root
            raise

    def _knows_a_name(self, root: Path) -> bool:
        known = set().union(*self.spellings())
        return any(bare(folder.name) in known for folder in trees.domains_in(root).values())

    def domain_folders(self) -> list[DomainFolder]:
        if self._knows_a_name(root := self.root()):
            return super().domain_folders()
        return self.sorted_folders(root)

    def sorted_folders(self, root: Path) -> list[DomainFolder]:
        found = trees.domains_in(root)
        if len(found) != len(self.DOMAINS):
            raise DatasetError(
                f"{root} should hold the {len(self.DOMAINS)} domains of {self.name} and nothing "
                f"else, but holds: {', '.join(folder.name for folder in found.values())}."
            )
        folders = [found[key] for key in sorted(found)]
        pairs = (f"{f.name} as {d.name}" for f, d in zip(folders, self.DOMAINS, strict=True))
        self.notes.append(f"{self.name} takes its folders in sorted order: {', '.join(pairs)}.")
        return folders

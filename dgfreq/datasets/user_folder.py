"""`Folder`: a user's images, as a tree of folders, a table or a description of one."""

import functools
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from dgfreq.datasets import layout, split_lists, trees
from dgfreq.datasets.description import descriptions_in, read_table
from dgfreq.datasets.folders import ImageFolderDomains
from dgfreq.datasets.layout import TEST, VALIDATION, bare, key_of, split_named
from dgfreq.datasets.table import Table
from dgfreq.datasets.trees import DomainFolder
from dgfreq.errors import DatasetError, UserError
from dgfreq.registry import DATASETS


def _has_lists_beside_images(folder: Path) -> bool:
    """Whether it is laid out as `images/` beside `splits/`."""
    names = {bare(path.name) for path in layout.folders_in(folder)}
    return not names.isdisjoint({"images", "split", "splits", "list", "lists"})


@DATASETS.register
class Folder(ImageFolderDomains):
    """`--data_dir` itself: `<domain>/<class>/<image>`, a table or its description."""

    CHECKPOINT_FREQ = 300

    @property
    def family(self) -> str:
        # Small images are trained from scratch, and never mirrored.
        return "digits" if self.hparams["image_size"] <= 32 else "photos"

    @property
    def file(self) -> Path | None:
        """The table or the description, if that is what `--data_dir` is."""
        path = Path(self._data_dir or "")
        return path if path.is_file() else None

    @property
    def title(self) -> str:
        name = self.file.stem if self.file else Path(os.path.abspath(self.data_dir)).name
        # Nothing here has checked that it is the benchmark of that name.
        is_taken = bare(name) in map(bare, DATASETS.names(plugins=False))
        return f"{name} ({self.name})" if is_taken else name

    @property
    def metric(self) -> str:
        descriptions = descriptions_in(self.file).values() if self.file else ()
        return next((one.metric for one in descriptions if one.metric), self.METRIC)

    def root(self) -> Path:
        if self.file:
            return self.file
        if _has_lists_beside_images(self.data_dir):
            filled = list(filter(layout.holds_images, layout.folders_in(self.data_dir)))
            if len(filled) == 1:
                return filled[0]
        return self.data_dir

    @functools.cached_property
    def _file_table(self) -> Table:
        is_described = self.root().suffix.lower() == ".toml"
        required = ["path", "label"] if is_described else ["path", "label", "domain"]
        return read_table(self.root(), required, self.notes)

    @functools.cached_property
    def _folders(self) -> list[DomainFolder]:
        found = [folder for _, folder in sorted(trees.domains_in(self.root()).items())]
        filled = [folder for folder in found if any(map(layout.holds_images, folder.parts))]
        # One with the others' class folders is a domain even so, and `load` says what it lacks.
        classes = {key for folder in filled for key in layout.subfolders(folder.path)}
        domains = []
        for folder in found:
            below = {key_of(path.name) for path in layout.folders_in(folder.path)}
            if folder in filled or below & classes:
                domains.append(folder)
            elif not split_lists.is_list_folder(folder.name):
                self.notes.append(f"{folder.path} holds no images of classes, and is not a domain.")
        if len(domains) < 2:
            raise DatasetError(
                f"{self.root()} has {len(domains)} subfolders with images, and Folder needs two "
                "domains or more. Give the folder that holds <domain>/<class>/<image>, or a table, "
                f"as --data_dir. Images end in {' '.join(layout.IMAGE_SUFFIXES)}."
            )
        return domains

    def domain_folders(self) -> list[DomainFolder]:
        return self._folders

    def domain_names(self) -> list[str]:
        return list(self._file_table.domains) if self.file else [f.name for f in self._folders]

    def spellings(self) -> list[set[str]]:
        return [{bare(name)} for name in self.domain_names()]

    def list_places(self) -> list[Path]:
        if self.file:
            return []
        root = Path(os.path.abspath(self.root()))
        beside = os.access(root.parent, os.R_OK) and _has_lists_beside_images(root.parent)
        return [root, root.parent] if beside else [root]

    def read_table(self) -> Table:
        table = self._file_table if self.file else super().read_table()
        # `{train,val,test}/<class>/` has no other domains than its splits.
        if {VALIDATION, TEST} <= set(map(split_named, table.domains)):
            for row in table.rows:
                row.split = row.split or split_named(row.domain)
        return table

    def validation_domains(self) -> list[int]:
        self.table = self.read_table()
        self.official_validation()  # It reads the lists.
        splits = [{row.split for row in rows} for rows in self.table.by_domain()]
        return [env for env, names in enumerate(splits) if names == {VALIDATION}]

    def check_test_envs(self, test_envs: Sequence[int]) -> None:
        super().check_test_envs(test_envs)
        for env, name in enumerate(self.domain_names()):
            if split_named(name) == TEST and env not in test_envs:
                raise UserError(
                    f"The domain {name} holds test images, which are never trained on. Hold it "
                    f"out with --test_envs {env}, or rename it."
                )

    def class_names(self, table: Table) -> list[str]:
        classes = [{key_of(row.label) for row in rows} for rows in table.by_domain()]
        presence = Counter(key for keys in classes for key in keys)
        for place, keys in zip(table.domains.values(), classes, strict=True):
            # Of a table's hundreds of cameras, one may well have seen only one rare animal.
            is_telling = len(classes) > 1 and len(keys) > (1 if self.file else 0)
            if is_telling and all(presence[key] == 1 for key in keys):
                raise DatasetError(
                    f"{place} shares no class with the other domains. Rename its classes, as a "
                    "table's description can with [classes], or take it out if it is no domain."
                )
        return table.classes()

"""Any folder of images, for a model that was not trained on it."""

import functools
import os
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from dgfreq.datasets import layout
from dgfreq.datasets.base import Data, Dataset
from dgfreq.datasets.cache import load_files
from dgfreq.datasets.layout import ImageFile, key_of
from dgfreq.datasets.trees import OUTPUT_MARKS, may_be_image, passed_over_note
from dgfreq.errors import DatasetError
from dgfreq.hparams import Fixed

UNLABELLED = -1


class LooseImages(Dataset):
    """`<image>`, `<class>/<image>` or `<domain>/<class>/<image>`."""

    HPARAMS = {
        "class_level": Fixed(
            default=UNLABELLED,
            limits=(UNLABELLED, 100),
            doc="How many folders lie above the classes' folders. They name the domain.",
        )
    }

    @property
    def title(self) -> str:
        return Path(os.path.abspath(self.data_dir)).name

    @property
    def is_labelled(self) -> bool:
        return self.hparams["class_level"] != UNLABELLED

    @functools.cached_property
    def files(self) -> list[ImageFile]:
        others: list[str] = []
        images = layout.list_images(self.data_dir, others)
        # What dgfreq wrote may hold figures.
        folders = {image.name[:depth] for image in images for depth in range(1, len(image.name))}
        written = {
            folder
            for folder in folders
            if any(self.data_dir.joinpath(*folder, mark).exists() for mark in OUTPUT_MARKS)
        }
        images = [own for own in images if not any(own.name[: len(f)] == f for f in written)]
        if not images:
            raise DatasetError(
                f"{self.data_dir} holds no images. They end in {' '.join(layout.IMAGE_SUFFIXES)}."
            )
        outputs = tuple(str(self.data_dir.joinpath(*folder)) + os.sep for folder in written)
        if unread := [
            path for path in others if may_be_image(path) and not path.startswith(outputs)
        ]:
            self.notes.append(passed_over_note(unread))
        return sorted(images)

    def find_classes(self, known: Collection[str]) -> None:
        """Take the level of folders that has most of the `known` class keys, or else the last."""
        shallow, deep = (pick(self.files, key=lambda own: len(own.name)) for pick in (min, max))
        if len(deep.name) == 1:
            return
        matches = [
            sum(
                len(own.name) > level + 1 and key_of(own.name[level]) in known for own in self.files
            )
            for level in range(len(deep.name) - 1)
        ]
        level = matches.index(max(matches)) if max(matches) else max(0, len(shallow.name) - 2)
        if len(shallow.name) < level + 2:
            raise DatasetError(
                f"{shallow.path} is in no class's folder, as {deep.path} is. Move it into one, or "
                "away."
            )
        self.hparams["class_level"] = level

    @functools.cached_property
    def domains(self) -> dict[str, list[ImageFile]]:
        domains = defaultdict(list)
        for image in self.files:
            above = image.name[: max(0, self.hparams["class_level"])]
            domains["/".join(above) or self.title].append(image)
        return domains

    def class_of(self, image: ImageFile) -> str:
        return image.name[self.hparams["class_level"]] if self.is_labelled else ""

    def domain_names(self) -> list[str]:
        return list(self.domains)

    def load(self) -> Data:
        names = {key_of(name): name for name in sorted(set(map(self.class_of, self.files)))}
        labels = {key: label for label, key in enumerate(names)}
        domains = [
            [(image.path, labels[key_of(self.class_of(image))]) for image in images]
            for images in self.domains.values()
        ]
        return load_files(self, domains, list(names.values()))

"""TerraIncognita: DomainBed's four locations of Caltech Camera Traps (Beery et al., 2018)."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from dgfreq.datasets.base import Data, Domain, Source
from dgfreq.datasets.folders import SortedDomains
from dgfreq.errors import DatasetError
from dgfreq.registry import DATASETS

_LILA = "https://storage.googleapis.com/public-datasets-lila/caltechcameratraps/"
_CATEGORIES = "bird bobcat cat coyote dog empty opossum rabbit raccoon squirrel".split()
# What DomainBed's download script gave from July 2021 to June 2024.
_SMALLER_VERSION = [4741, 9736, 3970, 5883]


@DATASETS.register
class TerraIncognita(SortedDomains):
    """Ten classes of animals at four camera traps, in either of its two versions."""

    DIRECTORY = "terra_incognita"
    ALIASES = ("Terra", "TerraInc")
    NUM_CLASSES = 10
    CHECKPOINT_FREQ = 300
    DOMAINS = (
        Domain("L100", folder="location_100", size=4879, aliases=("L100",)),
        Domain("L38", folder="location_38", size=9767, aliases=("L38",)),
        Domain("L43", folder="location_43", size=4020, aliases=("L43",)),
        Domain("L46", folder="location_46", size=6122, aliases=("L46",)),
    )
    SOURCES = (
        Source(
            f"{_LILA}eccv_18_all_images_sm.tar.gz",
            more_urls=(f"{_LILA}eccv_18_annotations.tar.gz",),
        ),
    )
    TERMS = "See lila.science/datasets/caltech-camera-traps. Cite Beery et al. (2018)."

    def count_differences(self, sizes: Sequence[int], classes: int) -> list[str]:
        return super().count_differences(() if sizes == _SMALLER_VERSION else sizes, classes)

    @property
    def title(self) -> str:
        if self.table.sizes() in (_SMALLER_VERSION, [domain.size for domain in self.DOMAINS]):
            return f"{self.name} ({len(self.table.rows):,} images)"
        return self.name

    def load(self) -> Data:
        data = super().load()
        if data.domain_sizes == _SMALLER_VERSION:
            data.caveats["version"] = (
                "This is the version of TerraIncognita with 24,330 images. The tables of "
                "DomainBed, SWAD and MIRO use the one with 24,788."
            )
        return data

    def arrange(self) -> None:
        """Sort the camera traps' images by their annotations. One may have two classes."""
        images = self.data_dir / "eccv_18_all_images_sm"
        files = sorted(self.data_dir.glob("eccv_18_annotation_files/[!.]*_annotations.json"))
        if images.is_dir() != bool(files):
            raise DatasetError(
                "it needs both eccv_18_all_images_sm.tar.gz and eccv_18_annotations.tar.gz"
            )
        for file in files:
            try:
                self._copy_annotated(file, images)
            except (ValueError, KeyError, FileNotFoundError) as error:
                raise DatasetError(f"{file.name} does not fit the images: {error}") from None

    def _copy_annotated(self, file: Path, images: Path) -> None:
        content = json.loads(file.read_bytes())
        categories = {category["id"]: category["name"] for category in content["categories"]}
        by_id = {image["id"]: image for image in content["images"]}
        locations = {domain.folder for domain in self.DOMAINS}
        for annotation in content["annotations"]:
            image, category = by_id[annotation["image_id"]], categories[annotation["category_id"]]
            location, name = f"location_{image['location']}", Path(image["file_name"]).name
            if location in locations and category in _CATEGORIES:
                folder = self.data_dir / self.DIRECTORY / location / category
                folder.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(images / name, folder / name)

"""What a dataset declares, and what it gives once loaded."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from dgfreq.datasets.stores import ArrayImages, ImageStore
from dgfreq.errors import DatasetError, UserError, listing
from dgfreq.files import digest
from dgfreq.hparams import Fixed, Space, resolve


@dataclass(frozen=True)
class Domain:
    """A domain's name in tables, its folder, its published number of images, and other folders."""

    name: str
    folder: str = ""
    size: int | None = None
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Source:
    """Where a dataset can be downloaded.

    Attributes:
        url: of an archive, or `hf://datasets/<owner>/<name>` for Parquet files on Hugging Face.
        md5: of the file at `url`.
        more_urls: the other files, if the dataset comes in several.
    """

    url: str
    md5: str | None = None
    more_urls: tuple[str, ...] = ()


@dataclass
class Data:
    """A loaded dataset: all images in one store, domain after domain.

    Attributes:
        content: identifies the images' content and order.
        partial: whether the copy differs from the published dataset.
        downscaled: how many images are stored smaller than their files.
        corruptions: CIFAR-C's test sets, by (corruption, severity).
        caveats: what a reader of any result on this copy should know, a sentence per kind.
        names: each image's path within the dataset, if it came from a file.
        subjects: each image's patient or lesion, which lies on one side of every split, if known.
        groups: each image's group for `worst_group`, if the data names them.
    """

    images: ImageStore
    labels: np.ndarray
    domain_sizes: Sequence[int]
    classes: Sequence[str]
    content: str
    partial: bool = False
    downscaled: int = 0
    corruptions: dict[tuple[str, int], "Data"] = field(default_factory=dict)
    caveats: dict[str, str] = field(default_factory=dict)
    names: np.ndarray | None = None
    subjects: np.ndarray | None = None
    groups: np.ndarray | None = None

    @classmethod
    def from_arrays(
        cls, domains: Sequence[tuple[np.ndarray, np.ndarray]], classes: Sequence[str]
    ) -> "Data":
        """Make one from a pair per domain: uint8 (N, H, W, C) images, and (N,) labels from 0."""
        pixels, labels = (np.concatenate(parts) for parts in zip(*domains, strict=True))
        if pixels.dtype != np.uint8 or pixels.ndim != 4 or labels.shape != pixels.shape[:1]:
            raise DatasetError("Each domain needs uint8 (N, H, W, C) images and (N,) labels.")
        if not np.isin(labels, range(len(classes))).all():
            raise DatasetError(f"Labels must count from 0 to {len(classes) - 1}.")
        content = hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()
        sizes = [len(part) for part, _ in domains]
        return cls(ArrayImages(pixels), labels.astype(np.int64), sizes, classes, content)

    @property
    def domains(self) -> list[np.ndarray]:
        """For each domain, the indices of its images."""
        ends = itertools.accumulate(self.domain_sizes, initial=0)
        return [np.arange(start, end) for start, end in itertools.pairwise(ends)]

    @property
    def domain_numbers(self) -> np.ndarray:
        """For each image, the number of its domain."""
        return np.repeat(np.arange(len(self.domain_sizes)), self.domain_sizes)

    @property
    def fingerprint(self) -> str:
        """Equal for equal images, labels and domains, wherever they lie."""
        return digest(self.content, self.labels.tobytes(), list(self.domain_sizes))


class Dataset:
    """Describes a dataset. Only `load` reads files, so a sweep can be planned without them.

    Class attributes:
        DOMAINS: their order fixes what `test_envs` means in every record.
        FAMILY: "photos", "digits" or "cifar"; it chooses algorithms' defaults.
        RECIPE: the `paper` protocol's recipe, if it is not the family's.
        SINGLE_SOURCE: domain 0 is the test set and domain 1 the training set.
        PROBE: the test images carry the label on purpose, so results are never ranked.
        BAND_RADII: radii of the filtered test sets that are evaluated when a run ends.
        PUBLISHED: one of the field's benchmarks, which is treated as the field treats it. Only a
            protocol with official splits keeps its splits, and a few truncated files are read.
        N_STEPS, CHECKPOINT_FREQ: for the `domainbed` protocol.
        SWAD_FREQ: the steps between evaluations under SWAD.
        METRIC: what selects checkpoints and fills tables, unless a command names another.
    """

    NAME: ClassVar[str]
    DIRECTORY: ClassVar[str] = ""
    INPUT_SHAPE: ClassVar[tuple[int, int, int]] = (3, 224, 224)
    NUM_CLASSES: ClassVar[int | None] = None
    DOMAINS: ClassVar[tuple[Domain, ...]] = ()
    FAMILY: ClassVar[str] = "photos"
    RECIPE: ClassVar[str | None] = None
    PROTOCOL: ClassVar[str] = "domainbed"
    SINGLE_SOURCE: ClassVar[bool] = False
    PROBE: ClassVar[bool] = False
    BAND_RADII: ClassVar[tuple[int, ...]] = ()
    PUBLISHED: ClassVar[bool] = False
    N_STEPS: ClassVar[int] = 5001
    CHECKPOINT_FREQ: ClassVar[int] = 100
    SWAD_FREQ: ClassVar[int] = 100
    METRIC: ClassVar[str] = "accuracy"
    HPARAMS: ClassVar[Space] = {}
    SOURCES: ClassVar[tuple[Source, ...]] = ()
    TERMS: ClassVar[str] = ""

    def __init__(
        self,
        data_dir: str | Path | None = None,
        hparams: Mapping[str, Any] | None = None,
        allow_partial: bool = False,
    ) -> None:
        self._data_dir, self.allow_partial = data_dir, allow_partial
        space = self.space()
        self.hparams = resolve(space, {k: v for k, v in (hparams or {}).items() if k in space})
        self.notes: list[str] = []

    @classmethod
    def space(cls) -> Space:
        size = Fixed(default=cls.INPUT_SHAPE[1], limits=(8, 1024), doc="Side of the input.")
        space: Space = {"image_size": size}
        if cls.BAND_RADII:
            radii = [float(radius) for radius in cls.BAND_RADII]
            space["test_radii"] = Fixed(default=radii, doc="Radii of the filtered test sets.")
        return space | cls.HPARAMS

    @property
    def name(self) -> str:
        return vars(type(self)).get("NAME", type(self).__name__)

    @property
    def title(self) -> str:
        """What tables call this data."""
        return self.name

    @property
    def family(self) -> str:
        return self.FAMILY

    @property
    def metric(self) -> str:
        return self.METRIC

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return self.INPUT_SHAPE[0], self.hparams["image_size"], self.hparams["image_size"]

    @property
    def data_dir(self) -> Path:
        if self._data_dir is None:
            raise UserError(f"{self.name} needs --data_dir, the folder that holds its images.")
        if not Path(self._data_dir).is_dir():
            raise DatasetError(f"--data_dir {self._data_dir} is not a folder.{self.how_to_get()}")
        return Path(self._data_dir)

    def how_to_get(self) -> str:
        if not self.SOURCES:
            return ""
        return f" To fetch it: python -m dgfreq.download {self.name} --data_dir {self._data_dir}"

    def domain_names(self) -> list[str]:
        return [domain.name for domain in self.DOMAINS]

    def validation_domains(self) -> list[int]:
        """Those with only `val` images, as far as that is known before `load`."""
        return []

    def check_test_envs(self, test_envs: Sequence[int]) -> None:
        names = self.domain_names()
        known = ", ".join(f"{number} ({name})" for number, name in enumerate(names))
        if wrong := [env for env in test_envs if not 0 <= env < len(names)]:
            raise UserError(f"{self.name} has no domain {wrong[0]}. --test_envs takes {known}.")
        if self.SINGLE_SOURCE and list(test_envs) != [0]:
            raise UserError(f"{self.name} has one training domain, so --test_envs must be 0.")
        if len(set(test_envs)) == len(names):
            raise UserError(
                "--test_envs holds out every domain. Leave one, or use --protocol given."
            )

    def load(self) -> Data:
        """Find, verify and decode the data. What the user should know goes into `notes`."""
        raise NotImplementedError

    def root(self) -> Path:
        """The folder of this dataset alone."""
        return self.data_dir

    def arrange(self) -> None:
        """Turn what a download has unpacked into `data_dir` into a layout that `load` reads."""

    def side_files(self) -> list[Path]:
        """Files that belong to the dataset but lie outside `root`."""
        return []

    def official_validation(self) -> np.ndarray | None:
        """After `load`: a mask of the rows in the official validation split, if there is one."""
        return None

    def official_test(self) -> np.ndarray | None:
        """After `load`: a mask of the rows that are only for testing, if there are any."""
        return None

    def count_differences(self, sizes: Sequence[int], classes: int) -> list[str]:
        """How a copy with these numbers of images and classes differs from the published one."""
        differences = [
            f"{domain.folder or domain.name} holds {size} images, and should have {domain.size}"
            for domain, size in zip(self.DOMAINS, sizes, strict=False)
            if domain.size not in (None, size)
        ]
        if self.NUM_CLASSES not in (None, classes):
            differences.append(f"it has {classes} classes, and should have {self.NUM_CLASSES}")
        return differences

    def tolerate(self, differences: Sequence[str]) -> bool:
        """Whether this copy differs from the published one. Only `allow_partial` permits that."""
        if differences and not self.allow_partial:
            raise DatasetError(
                f"This is not the published {self.name}:{listing(differences)}\n"
                "Results would not be comparable. To use it anyway, and have the records marked, "
                f"pass --allow_partial_data. Or move it aside.{self.how_to_get()}"
            )
        return bool(differences)

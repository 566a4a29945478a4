"""CIFAR-10-C and CIFAR-100-C (Hendrycks and Dietterich, 2019), read by memory map."""

from pathlib import Path

import numpy as np

from dgfreq.datasets import layout
from dgfreq.datasets.base import Data, Dataset, Source
from dgfreq.datasets.cache import file_stamps
from dgfreq.datasets.stores import ArrayImages
from dgfreq.errors import DatasetError

CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
SEVERITIES = (1, 2, 3, 4, 5)


def _open(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise DatasetError(f"{path} is damaged ({error}). Download it again.") from None


class CIFAR10C(Dataset):
    """Test sets only. `load` gives one `Data` whose `corruptions` hold them."""

    NAME = "CIFAR10-C"
    DIRECTORY = "CIFAR-10-C"
    NUM_CLASSES = 10
    SOURCES = (
        Source(
            "https://zenodo.org/record/2535967/files/CIFAR-10-C.tar",
            "56bf5dcef84df0e2308c6dcbcbbd8499",
        ),
    )
    TERMS = "CC BY 4.0. Cite Hendrycks and Dietterich (2019)."

    def find(self) -> Path | None:
        def named_so(folder: Path) -> bool:
            return folder != self.data_dir and any(folder.glob("*.[nN][pP][yY]"))

        return layout.find_root(self.data_dir, [self.DIRECTORY], named_so)

    def root(self) -> Path:
        if root := self.find():
            return root
        raise DatasetError(f"No {self.DIRECTORY} folder in {self.data_dir}.{self.how_to_get()}")

    def load(self) -> Data:
        root = self.root()
        files = layout.files_by_name(root)
        if "labels.npy" not in files:
            raise DatasetError(f"{root} has no labels.npy. Move it aside.{self.how_to_get()}")
        labels = np.array(_open(files["labels.npy"]), np.int64)
        count, classes = len(labels) // 5, [str(n) for n in range(self.NUM_CLASSES or 0)]
        if len(labels) % 5 or not np.isin(labels, range(len(classes))).all():
            raise DatasetError(f"{files['labels.npy']} does not hold {self.name}'s labels.")
        sets = {}
        for name in (name for name in CORRUPTIONS if f"{name}.npy" in files):
            array = _open(path := files[f"{name}.npy"])
            if array.shape != (len(labels), 32, 32, 3) or array.dtype != np.uint8:
                raise DatasetError(
                    f"{path} holds {array.dtype} {array.shape}, and should hold uint8 "
                    f"{(len(labels), 32, 32, 3)}. Download it again."
                )
            for severity in SEVERITIES:
                rows = slice((severity - 1) * count, severity * count)
                sets[name, severity] = Data(
                    ArrayImages(array[rows]), labels[rows], [count], classes, file_stamps([path])
                )
        differences = [f"{root} lacks {n}.npy" for n in CORRUPTIONS if (n, 1) not in sets]
        if count != 10000:
            differences.append(f"{root} has {count} images per severity, and should have 10000")
        empty = ArrayImages(np.empty((0, 32, 32, 3), np.uint8))
        return Data(
            empty, labels[:0], [], classes, "", self.tolerate(differences), corruptions=sets
        )


class CIFAR100C(CIFAR10C):
    NAME = "CIFAR100-C"
    DIRECTORY = "CIFAR-100-C"
    NUM_CLASSES = 100
    SOURCES = (
        Source(
            "https://zenodo.org/record/3555552/files/CIFAR-100-C.tar",
            "11f0ed0f1191edbf9fa23466ae6021d3",
        ),
    )

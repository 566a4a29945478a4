"""Restricted ImageNet (Tsipras et al., 2019), over the user's own copy of ImageNet."""

from pathlib import Path

from dgfreq.datasets import layout
from dgfreq.datasets.base import Data, Dataset, Domain
from dgfreq.datasets.table import Table
from dgfreq.errors import DatasetError
from dgfreq.registry import DATASETS

# Inclusive ranges of ImageNet's class indices.
GROUPS = {
    "dog": (151, 268),
    "cat": (281, 285),
    "frog": (30, 32),
    "turtle": (33, 37),
    "bird": (80, 100),
    "primate": (365, 382),
    "fish": (389, 397),
    "crab": (118, 121),
    "insect": (300, 319),
}
_ALIASES = ("imagenet", "imagenet1k", "ILSVRC2012", "ILSVRC", "Data", "CLS-LOC")
_VALIDATION_SIZE = 50 * sum(last - first + 1 for first, last in GROUPS.values())


@DATASETS.register
class RestrictedImageNet(Dataset):
    """Nine groups of animal classes, from `{train,val}/<wnid>/`. `val` is the test set."""

    NUM_CLASSES = len(GROUPS)
    PUBLISHED = True
    RECIPE = "imagenet"
    PROTOCOL = "paper"
    SINGLE_SOURCE = True
    BAND_RADII = (32, 64, 96, 128)
    DOMAINS = (Domain("test", "val"), Domain("train", "train"))

    def root(self) -> Path:
        def holds(folder: Path) -> bool:
            return {path.name.lower() for path in folder.iterdir()} >= {"train", "val"}

        if root := layout.find_root(self.data_dir, _ALIASES, holds):
            return root
        raise DatasetError(
            f"No ImageNet in {self.data_dir}: expected imagenet/{{train,val}}/<wnid>/<image>. "
            "It cannot be downloaded automatically; get it from image-net.org."
        )

    def load(self) -> Data:
        from timm.data import ImageNetInfo

        # Indices come from the standard list, so a missing folder cannot shift them.
        wnids, splits = ImageNetInfo().label_names(), layout.subfolders(self.root())
        table = Table(self.root(), domains={d.name: splits[d.folder] for d in self.DOMAINS})
        differences = []
        for domain in self.DOMAINS:
            folders = layout.subfolders(splits[domain.folder])
            for group, (first, last) in GROUPS.items():
                for wnid in wnids[first : last + 1]:
                    count = len(table.rows)
                    if wnid in folders:
                        table.rows += layout.list_images(
                            folders[wnid], table.passed_over, "", domain.name, group
                        )
                    if len(table.rows) == count:
                        differences.append(f"{splits[domain.folder] / wnid} is missing or empty")
        self.notes += table.check(list(GROUPS))
        if (count := table.sizes()[0]) != _VALIDATION_SIZE:
            differences.append(f"val has {count} of its {_VALIDATION_SIZE} images")
        partial, data = self.tolerate(differences), table.load(self, list(GROUPS))
        data.partial |= partial
        return data

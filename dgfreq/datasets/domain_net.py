"""DomainNet (Peng et al., 2019), without the duplicates that its archives still hold."""

from collections.abc import Sequence
from pathlib import Path

from dgfreq.datasets import layout, split_lists
from dgfreq.datasets.base import Domain, Source
from dgfreq.datasets.folders import SortedDomains
from dgfreq.datasets.table import Table
from dgfreq.registry import DATASETS

_ZIPS = "http://csr.bu.edu/ftp/visda/2019/multi-source/"
_DUPLICATES = "domain_net_duplicates.txt"
_DUPLICATES_URL = (
    "https://raw.githubusercontent.com/facebookresearch/DomainBed/"
    f"b93c22a1cfc3b2428398272c1a116c8de1f4139e/domainbed/misc/{_DUPLICATES}"
)


@DATASETS.register
class DomainNet(SortedDomains):
    """345 classes in six styles."""

    DIRECTORY = "domain_net"
    NUM_CLASSES = 345
    CHECKPOINT_FREQ = 1000
    SWAD_FREQ = 500
    LISTED_SPLITS = (layout.TRAIN, layout.TEST)
    DOMAINS = (
        Domain("clip", folder="clipart", size=48129),
        Domain("info", folder="infograph", size=51605),
        Domain("paint", folder="painting", size=72266),
        Domain("quick", folder="quickdraw", size=172500),
        Domain("real", folder="real", size=172947),
        Domain("sketch", folder="sketch", size=69128),
    )
    SOURCES = (
        Source(
            f"{_ZIPS}groundtruth/clipart.zip",
            more_urls=(
                f"{_ZIPS}infograph.zip",
                f"{_ZIPS}groundtruth/painting.zip",
                f"{_ZIPS}quickdraw.zip",
                f"{_ZIPS}real.zip",
                f"{_ZIPS}sketch.zip",
                _DUPLICATES_URL,
            ),
        ),
        Source("hf://datasets/wltjr1007/DomainNet"),
    )
    TERMS = "For non-commercial research and education only. Cite Peng et al. (2019)."

    def _duplicates(self, table: Table) -> set[str]:
        """The images in DomainBed's list of duplicates, or else those in no official list."""
        if table.sizes() == [domain.size for domain in self.DOMAINS]:
            return set()
        for folder in split_lists.places(self.list_places()):
            if (folder / _DUPLICATES).is_file():
                named = split_lists.read_list(folder / _DUPLICATES)
                return {row.path for row in table.rows if split_lists.identity(row.path) in named}
        listed = set().union(*map(split_lists.read_list, self.side_files()))
        return {r.path for r in table.rows if listed and split_lists.identity(r.path) not in listed}

    def read_table(self) -> Table:
        table = super().read_table()
        if duplicates := self._duplicates(table):
            self.notes.append(f"Left out {len(duplicates)} duplicates, as DomainBed does.")
            table.rows = [row for row in table.rows if row.path not in duplicates]
        return table

    def count_differences(self, sizes: Sequence[int], classes: int) -> list[str]:
        differences = super().count_differences(sizes, classes)
        if any(size > (domain.size or 0) for size, domain in zip(sizes, self.DOMAINS, strict=True)):
            differences.append(
                f"its archives hold duplicates. To leave them out, save {_DUPLICATES_URL} in "
                f"{self.root()}"
            )
        return differences

    def arrange(self) -> None:
        """Delete the duplicates, so that DomainBed finds the same images in the folder."""
        for path in self._duplicates(super().read_table()):
            Path(path).unlink()

"""Datasets. Importing this package registers them, and needs neither torch nor their files."""

from dgfreq.datasets.base import Data, Dataset, Domain, Source
from dgfreq.datasets.benchmarks import PACS, DigitsDG, OfficeHome
from dgfreq.datasets.cifar import CIFAR10, CIFAR100
from dgfreq.datasets.derived import (
    CIFAR10HARS,
    CIFAR10SCR,
    CIFAR10WCR,
    FilteredCIFAR10,
    FilteredCIFAR100,
)
from dgfreq.datasets.folders import Folder, ImageFolderDomains
from dgfreq.datasets.imagenet import RestrictedImageNet
from dgfreq.datasets.minidigits import MiniDigits
from dgfreq.datasets.stores import ArrayImages

__all__ = [
    "CIFAR10",
    "CIFAR10HARS",
    "CIFAR10SCR",
    "CIFAR10WCR",
    "CIFAR100",
    "PACS",
    "ArrayImages",
    "Data",
    "Dataset",
    "DigitsDG",
    "Domain",
    "FilteredCIFAR10",
    "FilteredCIFAR100",
    "Folder",
    "ImageFolderDomains",
    "MiniDigits",
    "OfficeHome",
    "RestrictedImageNet",
    "Source",
]

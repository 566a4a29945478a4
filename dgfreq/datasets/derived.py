"""Declarations of the datasets made from CIFAR. `constructions` builds their images."""

import dataclasses
import itertools
from typing import Any, ClassVar

from dgfreq.datasets.base import Data
from dgfreq.datasets.cache import cached
from dgfreq.datasets.cifar import CIFAR10, CIFAR100
from dgfreq.errors import UserError
from dgfreq.files import digest
from dgfreq.hparams import Fixed, Space
from dgfreq.registry import DATASETS

_SEED = Fixed(default=0, limits=(0, 2**32 - 1), doc="Seed of the construction.")


class Derived(CIFAR10):
    """Built once for each copy of CIFAR and each setting, then cached."""

    CONSTRUCTION: ClassVar[str]

    def load(self) -> Data:
        clean = self.load_clean()
        settings: dict[str, Any] = {name: self.hparams[name] for name in self.HPARAMS}
        key = [self.name, clean.fingerprint, settings]

        def build() -> Data:
            from dgfreq.datasets import constructions

            made = getattr(constructions, self.CONSTRUCTION)(clean, **settings)
            # Named by its recipe, since the last bit of a float may differ between machines.
            return dataclasses.replace(made, content=digest(key))

        return self.with_corruptions(dataclasses.replace(cached(key, build), partial=clean.partial))


@DATASETS.register
class CIFAR10HARS(Derived):
    """Each training image has the low frequencies of another class's. The test set is clean."""

    NAME = "CIFAR10-HARS"
    CONSTRUCTION = "hars"
    RECIPE = "freqbias"
    HPARAMS: ClassVar[Space] = {
        "data_radius": Fixed(default=12.0, limits=(0, 23), doc="Radius of the low band."),
        "data_seed": _SEED,
    }


@DATASETS.register
class CIFAR10WCR(Derived):
    """One learnt filter adds a high-frequency peak to all training and test images."""

    NAME = "CIFAR10-WCR"
    CONSTRUCTION = "wcr"
    RECIPE = "cdes"
    BAND_RADII = (10, 12, 14, 16, 18)
    CORRUPTED = None
    HPARAMS: ClassVar[Space] = {
        "data_radius": Fixed(default=10.0, limits=(0, 23), doc="Radius of the band that is kept."),
        "data_peak": Fixed(default=1.0, doc="Height of the target's high-frequency peak."),
        "data_fit_steps": Fixed(default=600, positive=True, doc="Steps to fit each filter."),
        "data_seed": _SEED,
    }


@DATASETS.register
class CIFAR10SCR(CIFAR10WCR):
    """A filter per class, chosen by the true label on test images too: a probe, not a benchmark."""

    NAME = "CIFAR10-SCR"
    CONSTRUCTION = "scr"
    PROBE = True


@DATASETS.register
class FilteredCIFAR10(Derived):
    """Each domain is one frequency band of its own share of CIFAR-10's images."""

    CONSTRUCTION = "bands"
    PROTOCOL = "domainbed"
    SINGLE_SOURCE = False
    BAND_RADII = ()
    CORRUPTED: ClassVar[Any] = None
    HPARAMS: ClassVar[Space] = {
        "band_radii": Fixed(default=[4.0, 8.0, 12.0], limits=(1, 22), doc="The bands' borders."),
        "data_seed": _SEED,
    }

    def domain_names(self) -> list[str]:
        radii = self.hparams["band_radii"]
        if not radii or any(b - a < 1 for a, b in itertools.pairwise(radii)):
            raise UserError(f"band_radii must rise by at least 1, such as [4, 8, 12]; not {radii}.")
        return [f"r{a:g}-{b:g}" for a, b in itertools.pairwise([0, *radii])] + [f"r{radii[-1]:g}+"]


@DATASETS.register
class FilteredCIFAR100(FilteredCIFAR10, CIFAR100):
    """Each domain is one frequency band of its own share of CIFAR-100's images."""

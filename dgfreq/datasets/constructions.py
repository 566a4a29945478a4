"""The images of the datasets made from CIFAR, on the same functions as the algorithms."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from dgfreq.augment import cdes
from dgfreq.augment.partners import other_class_partners
from dgfreq.datasets.base import Data
from dgfreq.datasets.progress import progress
from dgfreq.datasets.stores import ArrayImages
from dgfreq.errors import DatasetError
from dgfreq.fourier import band_pass, recombine, to_range

_BATCH = 100


def _floats(data: Data, rows: np.ndarray) -> Tensor:
    pixels = torch.from_numpy(data.images.fetch(rows)[0])
    return pixels.permute(0, 3, 1, 2).contiguous().float().div_(255)


def _export(out: np.ndarray, rows: np.ndarray, make: Callable[[np.ndarray], Tensor]) -> None:
    """Store `make(rows)` in `out[rows]`, rounded to 8 bits, a batch at a time."""
    for start in range(0, len(rows), _BATCH):
        part = rows[start : start + _BATCH]
        pixels = make(part).mul_(255).round_().to(torch.uint8)
        out[part] = torch.stack(pixels.unbind(1), dim=3).numpy()


def _copy(data: Data) -> np.ndarray:
    return data.images.fetch(np.arange(len(data.labels)))[0]


def hars_donors(labels: np.ndarray, seed: int) -> np.ndarray:
    """The donor of each training image, drawn with replacement from the other classes."""
    if len(np.unique(labels)) < 2:
        raise DatasetError("HARS needs training images of at least two classes.")
    rng = torch.Generator().manual_seed(seed)
    return other_class_partners(torch.from_numpy(labels), rng).numpy()


def hars(clean: Data, data_radius: float, data_seed: int) -> Data:
    train, out = clean.domains[1], _copy(clean)
    donors = np.arange(len(out))
    donors[train] = train[hars_donors(clean.labels[train], data_seed)]
    _export(
        out,
        train,
        lambda rows: recombine(_floats(clean, donors[rows]), _floats(clean, rows), data_radius),
    )
    return dataclasses.replace(clean, images=ArrayImages(out))


def _shuffled_batches(rows: np.ndarray, rng: torch.Generator) -> Iterator[np.ndarray]:
    while True:
        order = rows[torch.randperm(len(rows), generator=rng).numpy()]
        for start in range(0, max(1, len(rows) - cdes.FIT_BATCH + 1), cdes.FIT_BATCH):
            yield order[start : start + cdes.FIT_BATCH]


def _cdes(
    clean: Data,
    owners: np.ndarray,
    data_radius: float,
    data_peak: float,
    data_fit_steps: int,
    data_seed: int,
) -> Data:
    """A filter for each value of `owners`, fitted on its training images alone."""
    out, rng = _copy(clean), torch.Generator().manual_seed(data_seed)
    train = clean.domains[1]
    for owner in np.unique(owners):
        if not len(fitted_on := train[owners[train] == owner]):
            raise DatasetError(f"The class {clean.classes[owner]} has no training images.")
        spectral_filter = cdes.SpectralFilter((3, 32, 32), rng, data_peak)
        batches = _shuffled_batches(fitted_on, rng)
        with progress(f"Fitting filter {owner}", data_fit_steps, "steps") as report:
            for step in range(data_fit_steps):
                spectral_filter.fit_step(_floats(clean, next(batches)), rng)
                report(step + 1)
        for domain in clean.domains:
            rows = domain[owners[domain] == owner]
            # Shuffled, since the noise scales with the batch's mean, and folders are by class.
            rows = rows[torch.randperm(len(rows), generator=rng).numpy()]
            _export(
                out,
                rows,
                lambda part, f=spectral_filter: f.transform(_floats(clean, part), data_radius, rng),  # type: ignore[misc]
            )
    return dataclasses.replace(clean, images=ArrayImages(out))


def wcr(clean: Data, **settings: float) -> Data:
    return _cdes(clean, np.zeros_like(clean.labels), **settings)  # type: ignore[arg-type]


def scr(clean: Data, **settings: float) -> Data:
    return _cdes(clean, clean.labels, **settings)  # type: ignore[arg-type]


def band_rows(clean: Data, count: int, seed: int) -> list[np.ndarray]:
    """Deal the images to `count` domains, class by class. Of exact duplicates, one is kept."""
    distinct = {image.tobytes(): row for row, image in enumerate(_copy(clean))}
    shuffled = np.random.RandomState(seed).permutation(sorted(distinct.values()))
    order = shuffled[clean.labels[shuffled].argsort(stable=True)]
    return [order[domain::count] for domain in range(count)]


def bands(clean: Data, band_radii: Sequence[float], data_seed: int) -> Data:
    borders, out = [None, *band_radii, None], _copy(clean)
    domains = band_rows(clean, len(band_radii) + 1, data_seed)
    for number, rows in enumerate(domains):
        inner, outer = borders[number : number + 2]
        _export(
            out,
            rows,
            lambda part, a=inner, b=outer: to_range(band_pass(_floats(clean, part), a, b)),  # type: ignore[misc]
        )
    return Data.from_arrays([(out[rows], clean.labels[rows]) for rows in domains], clean.classes)

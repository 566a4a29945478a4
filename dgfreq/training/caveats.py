"""What a reader of a run's results should know about the images on both sides of its splits."""

from collections.abc import Mapping

import numpy as np

from dgfreq.datasets import Data
from dgfreq.errors import DatasetError, counted

# From this share of copied images on, a target measures memory rather than generalization.
_GROSS_LEAK = 0.5


def _copies(data: Data, rows: np.ndarray, among: np.ndarray) -> int:
    """How many of `rows` have the same pixels as one of `among`."""
    checksums = data.images.checksums
    return int(np.isin(checksums[rows], checksums[among]).sum())


def caveats_of(
    data: Data, training: np.ndarray, validation: np.ndarray, targets: Mapping[str, np.ndarray]
) -> dict[str, str]:
    """The data's caveats, and those of using these rows. `targets` has each target's by name."""
    caveats, seen = dict(data.caveats), np.concatenate([training, validation])
    tested = np.concatenate([seen[:0], *targets.values()])
    copies = {name: _copies(data, rows, seen) for name, rows in targets.items()}
    if leaks := [f"{n} of {len(targets[name])} in {name}" for name, n in copies.items() if n]:
        caveats["leak"] = f"Target images identical to a source image: {', '.join(leaks)}."
    if lacking := [data.classes[y] for y in np.setdiff1d(data.labels[tested], data.labels[seen])]:
        caveats["missing_classes"] = (
            f"The sources lack {len(lacking)} of the classes of {' and '.join(targets)} "
            f"({', '.join(map(str, lacking[:3]))}{', ...' if lacking[3:] else ''})."
        )
    for kind, sides, rows, among in (
        ("subject_leak", f"the sources and {' and '.join(targets)}", tested, seen),
        ("validation_leak", "training and validation", validation, training),
    ):
        if data.subjects is not None and (
            shared := set(data.subjects[rows]) & set(data.subjects[among])
        ):
            images = sum(subject in shared for subject in data.subjects[rows])
            caveats[kind] = (
                f"In both {sides}: {counted(len(shared), 'subject')}, with {images} of the "
                f"{len(rows)} held-out images."
            )
    return caveats


def refuse_gross_leak(
    data: Data, seen: Mapping[str, np.ndarray], targets: Mapping[str, np.ndarray]
) -> None:
    """Both mappings have rows by the name of their domain."""
    for target, rows in targets.items():
        count = _copies(data, rows, np.concatenate(list(seen.values())))
        if count >= _GROSS_LEAK * len(rows):
            sources = [name for name, among in seen.items() if _copies(data, rows, among)]
            raise DatasetError(
                f"{count} of the {len(rows)} images of the target {target} are identical to "
                f"images of {', '.join(sources)}, so its accuracy would not measure "
                "generalization. Remove the copies from one side."
            )

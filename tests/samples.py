"""The small sets of real data that tests use.

Each is unpacked from its archive in ../shared/data. Without the archives, it is cut from the
datasets that `dgfreq download` has put into the folder DGFREQ_TEST_DATA.
"""

import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from dgfreq.datasets import CIFAR10, PACS
from dgfreq.errors import DatasetError

ARCHIVES = Path(__file__).parent.parent.parent / "shared" / "data"


class Lacking(Exception):
    """What a sample needs, as the reason for skipping a test."""


def _downloads(name):
    if not (folder := os.environ.get("DGFREQ_TEST_DATA")):
        raise Lacking(f"needs {name} in the folder DGFREQ_TEST_DATA; see CONTRIBUTING.md")
    return Path(folder).expanduser().resolve()


def _official_lists():
    return sorted(_downloads("PACS").glob("[Pp][Aa][Cc][Ss]*/**/*_kfold.txt"))


def _save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def _pacs_sample(folder):
    """20 images of each domain and class. If the official lists are there, 4 are for validation."""
    lists = [path for path in _official_lists() if "crossval" in path.name]
    validation = {word for path in lists for word in path.read_text().split()}
    for source in PACS(_downloads("PACS")).root().glob("*/*/"):
        place, images = f"{source.parent.name}/{source.name}", sorted(source.iterdir())
        held = [image for image in images if f"{place}/{image.name}" in validation]
        others = [image for image in images if image not in held]
        (folder / "PACS" / place).mkdir(parents=True)
        for image in [*held[:4], *others][:20]:
            shutil.copy(image, folder / "PACS" / place)


def _pacs_splits(folder):
    if not (lists := _official_lists()):
        raise Lacking("needs PACS's official lists, which only Dassl's copy has")
    (folder / "pacs_splits").mkdir()
    for path in lists:
        shutil.copy(path, folder / "pacs_splits")


def _cifar10_sample(folder):
    """100 test and 400 training images of each class."""
    data = CIFAR10(_downloads("CIFAR10")).load()
    for split, rows, count in zip(("test", "train"), data.domains, (100, 400), strict=True):
        for label, name in enumerate(data.classes):
            pixels = data.images.fetch(rows[data.labels[rows] == label][:count])[0]
            for number, image in enumerate(map(Image.fromarray, pixels)):
                _save(image, folder / "cifar10" / split / name / f"{number:03}.png")


def _digits(folder):
    """scikit-learn's handwritten digits stand in, with the sizes and colours of the three sets."""
    from sklearn.datasets import load_digits, load_sample_image

    digits, photo = load_digits(), load_sample_image("china.jpg").astype(int)
    rng = np.random.default_rng(0)
    for label in range(10):
        for number, ink in enumerate(digits.images[digits.target == label]):
            domain, side = (("mnist", 28), ("mnist_m", 32), ("usps", 16))[number % 3]
            image = Image.fromarray(np.uint8(ink * 255 / 16)).resize((side, side))
            if domain == "mnist_m":
                top, left = rng.integers(0, 300, 2)
                patch = photo[top : top + side, left : left + side]
                image = Image.fromarray(np.uint8(abs(patch - np.array(image)[..., None])))
            _save(image, folder / "digits" / domain / str(label) / f"{number:03}.png")


def stand_in_pacs(folder):
    """Tinted parts of scikit-learn's two photographs, laid out as the sample of PACS is."""
    from sklearn.datasets import load_sample_images

    photos, rng = load_sample_images().images, np.random.default_rng(0)
    tints = rng.uniform(0.3, 1, (len(PACS.CLASSES), 3))
    for domain in PACS.DOMAINS:
        for name, tint in zip(PACS.CLASSES, tints, strict=True):
            for number, (top, left) in enumerate(rng.integers(0, 200, (20, 2))):
                part = photos[number % 2][top : top + 227, left : left + 227] * tint
                path = folder / "PACS" / domain.folder / name / f"{number:02}.jpg"
                _save(Image.fromarray(np.uint8(part)), path)


def _domainbed_sweep(folder):
    if not (checkout := os.environ.get("DOMAINBED_PATH")):
        raise Lacking("needs a DomainBed checkout in DOMAINBED_PATH")
    shutil.copytree(Path(checkout, "domainbed/misc/test_sweep_data"), folder / "domainbed_sweep")


_BUILDERS = {
    "pacs_sample": _pacs_sample,
    "pacs_splits": _pacs_splits,
    "cifar10_sample": _cifar10_sample,
    "digits": _digits,
    "domainbed_sweep": _domainbed_sweep,
}


def make_sample(name, folder):
    """Fill the empty `folder`, or raise `Lacking`."""
    if (archive := ARCHIVES / f"{name}.tar.gz").exists():
        with tarfile.open(archive) as opened:
            opened.extractall(folder, filter="data")
        return
    try:
        _BUILDERS[name](folder)
    except DatasetError as error:
        raise Lacking(str(error)) from None

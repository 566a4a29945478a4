"""The demo dataset, made offline from the digits and photographs that scikit-learn ships."""

import numpy as np

from dgfreq.datasets.base import Data, Dataset, Domain
from dgfreq.datasets.cache import cached
from dgfreq.registry import DATASETS

_SIDE = 32


def source_rows(labels: np.ndarray) -> list[np.ndarray]:
    """Deal the source digits to four domains, class by class, so that none is in two."""
    shuffled = np.random.RandomState(0).permutation(len(labels))
    order = shuffled[labels[shuffled].argsort(stable=True)]
    return [order[domain::4] for domain in range(4)]


def _render(style: str, ink: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """(N, 32, 32, 1) coverage in [0, 1] to (N, 32, 32, 3) colours."""
    count = len(ink)
    if style == "chalk":
        return ink.repeat(3, axis=3)
    if style == "noisy":
        colour, ground = (
            rng.uniform(0.6, 1, (count, 1, 1, 3)),
            rng.uniform(0, 0.4, (count, 1, 1, 3)),
        )
        return ground + ink * (colour - ground) + rng.normal(0, 0.15, (count, _SIDE, _SIDE, 3))
    if style == "stripes":
        angle, phase = rng.uniform(0, 2 * np.pi, (2, count, 1, 1, 1))
        y, x = np.mgrid[:_SIDE, :_SIDE][..., None]
        wave = 0.5 + 0.5 * np.sin(0.9 * (x * np.cos(angle) + y * np.sin(angle)) + phase)
        ground = wave * rng.uniform(0.2, 0.8, (count, 1, 1, 3))
        return ground + ink * (np.array([1.0, 0.85, 0.3]) - ground)
    from sklearn.datasets import load_sample_images

    photos = np.stack(load_sample_images().images)[:, ::2, ::2] / 255
    corners = rng.randint(0, np.array(photos.shape[:3]) - [0, _SIDE, _SIDE], (count, 3))
    patches = np.stack([photos[i, y : y + _SIDE, x : x + _SIDE] for i, y, x in corners])
    return np.abs(patches - ink)  # As MNIST-M is made (Ganin et al., 2016).


@DATASETS.register
class MiniDigits(Dataset):
    """A demo: 1,797 handwritten digits (Alpaydin and Kaynak, 1998), drawn in four styles."""

    INPUT_SHAPE = (3, _SIDE, _SIDE)
    FAMILY = "digits"
    RECIPE = "demo"
    NUM_CLASSES = 10
    N_STEPS = 401
    DOMAINS = tuple(map(Domain, ("chalk", "photo", "noisy", "stripes")))

    def load(self) -> Data:
        return cached([self.name], self._build)

    def _build(self) -> Data:
        from PIL import Image
        from sklearn.datasets import load_digits

        digits, rng = load_digits(), np.random.RandomState(0)
        small = (Image.fromarray((image / 16).astype(np.float32)) for image in digits.images)
        ink = np.array([image.resize((26, 28), Image.Resampling.BICUBIC) for image in small])
        ink = np.pad(np.clip(1.6 * ink - 0.3, 0, 1), ((0, 0), (2, 2), (3, 3)))[..., None]
        domains = []
        for domain, rows in zip(self.DOMAINS, source_rows(digits.target), strict=True):
            colours = _render(domain.name, ink[rows], rng).clip(0, 1)
            domains.append((np.rint(colours * 255).astype(np.uint8), digits.target[rows]))
        return Data.from_arrays(domains, [str(digit) for digit in range(10)])

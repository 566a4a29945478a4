"""Your own dataset, in one file. Copy it, and name it with --plugin."""

import numpy as np
from sklearn.datasets import load_digits

from dgfreq.datasets import Data, Dataset, Domain
from dgfreq.registry import DATASETS


@DATASETS.register
class TintedDigits(Dataset):
    """scikit-learn's handwritten digits, a third of them in each of three inks."""

    INPUT_SHAPE = (3, 16, 16)
    FAMILY = "digits"
    RECIPE = "demo"
    N_STEPS = 201
    # The order fixes what --test_envs means.
    DOMAINS = (Domain("yellow"), Domain("cyan"), Domain("magenta"))

    def load(self) -> Data:
        digits, domains = load_digits(), []
        for number, ink in enumerate(([15, 15, 0], [0, 15, 15], [15, 0, 15])):
            pixels = digits.images[number::3, :, :, None] * ink
            domains.append((pixels.astype(np.uint8), digits.target[number::3]))
        return Data.from_arrays(domains, classes=list("0123456789"))

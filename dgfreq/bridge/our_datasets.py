"""Our datasets as DomainBed's: per-domain lists of normalised images."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from dgfreq.augment.pipeline import draw_uniform, prepare
from dgfreq.datasets import Data, Folder
from dgfreq.errors import UserError, suggest
from dgfreq.networks.network import Normalize
from dgfreq.protocols.inputs import AUGMENTATIONS, NORMALIZATIONS


class _Domain(torch.utils.data.Dataset[tuple[Tensor, int]]):
    def __init__(
        self, data: Data, rows: np.ndarray, augmentation: str, hparams: dict[str, Any]
    ) -> None:
        self.data, self.rows, self.augmentation = data, rows, AUGMENTATIONS[augmentation]
        self.size = hparams["image_size"]
        self.normalization = NORMALIZATIONS[hparams["input_normalization"]]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        # torch seeds each loader process differently, and NumPy would not be.
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        batch = self.data.images.fetch(self.rows[[index]])
        image = prepare(
            *batch, self.size, torch.device("cpu"), self.augmentation, draw_uniform(rng, 1)
        )[0]
        return Normalize(self.normalization, len(image))(image), int(
            self.data.labels[self.rows[index]]
        )


class DatasetInDomainBed:
    DGFREQ: ClassVar[Any]
    N_WORKERS = 2

    def __init__(self, root: str, test_envs: list[int], hparams: dict[str, Any]) -> None:
        dataset = self.DGFREQ(root, hparams, hparams["allow_partial_data"])
        dataset.check_test_envs(test_envs)
        data = dataset.load()
        augmentation = hparams["augmentation"] if hparams["data_augmentation"] else "none"
        if augmentation not in AUGMENTATIONS:
            hint = suggest(augmentation, AUGMENTATIONS)
            raise UserError(f"In DomainBed's loop, augmentation cannot be {augmentation!r}. {hint}")
        self.ENVIRONMENTS = dataset.domain_names()
        self.input_shape, self.num_classes = dataset.input_shape, len(data.classes)
        self.datasets = [
            _Domain(data, rows, "none" if env in test_envs else augmentation, hparams)
            for env, rows in enumerate(data.domains)
        ]

    def __getitem__(self, env: int) -> _Domain:
        return self.datasets[env]

    def __len__(self) -> int:
        return len(self.datasets)


def wrap(name: str, dataset: Any) -> type:
    # The command line fills in Folder's domains, which depend on its --data_dir.
    domains = [] if issubclass(dataset, Folder) else dataset().domain_names()
    shared = {key: getattr(dataset, key) for key in ("N_STEPS", "CHECKPOINT_FREQ", "INPUT_SHAPE")}
    return type(name, (DatasetInDomainBed,), shared | {"DGFREQ": dataset, "ENVIRONMENTS": domains})

"""Finding the data of a stored run again."""

from typing import Any

import msgspec

from dgfreq.datasets import Data, Dataset
from dgfreq.datasets.loose import LooseImages
from dgfreq.errors import DatasetError
from dgfreq.registry import DATASETS
from dgfreq.runs.collect import Run
from dgfreq.runs.folder import RunFolder
from dgfreq.spec import RunSpec, Site
from dgfreq.training.splits import Splits, stored_splits


class DataOrigin(msgspec.Struct, frozen=True):
    """Enough to find data again and, given a run's `spec`, to split it as that run did.

    Attributes:
        name: the dataset's. Empty for any folder or table of images.
    """

    name: str
    hparams: dict[str, Any]
    data_dir: str | None
    spec: RunSpec | None = None
    fingerprint: str = ""

    @classmethod
    def of(cls, run: Run, data_dir: str | None = None) -> "DataOrigin":
        record, info = run.record, RunFolder(run.path).read_info()
        args, hparams = record.args, record.hparams
        if not info and args.dataset.endswith("MNIST"):  # DomainBed builds them from the seed.
            hparams = hparams | {"data_seed": args.seed}
        spec = RunSpec(
            *(args.dataset, args.algorithm, args.test_envs, record.protocol, hparams),
            trial_seed=args.trial_seed,
            val_envs=record.val_envs,
            holdout_fraction=info.spec.holdout_fraction if info else args.holdout_fraction,
        )
        return cls(
            args.dataset, hparams, data_dir or args.data_dir, spec, record.dataset_fingerprint
        )

    def dataset(self, site: Site) -> Dataset:
        # A run has already accepted its data, and `splits` checks its fingerprint.
        partial = site.allow_partial_data or bool(self.spec)
        kind = DATASETS.get(self.name) if self.name else LooseImages
        return kind(self.data_dir, self.hparams, partial)

    def splits(self, dataset: Dataset, data: Data) -> Splits:
        assert self.spec
        splits = stored_splits(self.spec, dataset, data, self.fingerprint)
        if self.fingerprint not in ("", splits.fingerprint):
            raise DatasetError(
                f"{self.data_dir} holds other {dataset.name} images or split lists than the runs "
                "used. Give their data as --data_dir."
            )
        return splits

"""Finding the data of a stored run again."""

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
    """Enough to find data again and split it as a run did. With no dataset's name, any folder."""

    spec: RunSpec
    data_dir: str | None
    fingerprint: str = ""

    @classmethod
    def of(cls, run: Run, data_dir: str | None = None) -> "DataOrigin":
        record, info = run.record, RunFolder(run.path).read_info()
        args, hparams = record.args, record.hparams
        if not info and args.dataset.endswith("MNIST"):  # DomainBed builds them from the seed.
            hparams = hparams | {"data_seed": args.seed}
        spec = RunSpec(
            *(args.dataset, "ERM", args.test_envs, record.protocol, hparams),
            trial_seed=args.trial_seed,
            holdout_fraction=info.spec.holdout_fraction if info else args.holdout_fraction,
        )
        return cls(spec, data_dir or args.data_dir, record.dataset_fingerprint)

    def dataset(self, site: Site) -> Dataset:
        # A run has already accepted its data, and `splits` checks its fingerprint.
        partial = site.allow_partial_data or bool(self.spec.test_envs)
        kind = DATASETS.get(self.spec.dataset) if self.spec.dataset else LooseImages
        return kind(self.data_dir, self.spec.hparams, partial)

    def splits(self, dataset: Dataset, data: Data) -> Splits:
        splits = stored_splits(self.spec, dataset, data, self.fingerprint)
        if self.fingerprint not in ("", splits.fingerprint):
            raise DatasetError(
                f"{self.data_dir} holds other {dataset.name} images or split lists than the runs "
                "used. Give their data as --data_dir."
            )
        return splits

"""Which images a run trains, validates and tests on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from tabulate import tabulate

from dgfreq.datasets import Data, Dataset
from dgfreq.datasets.caveats import caveats_of, refuse_gross_leak
from dgfreq.errors import UserError
from dgfreq.files import digest
from dgfreq.hparams import seed_hash
from dgfreq.protocols import protocol_named
from dgfreq.spec import RunSpec

Mask = np.ndarray | None


@dataclass(frozen=True)
class Splits:
    """Each domain's rows, as DomainBed names them.

    A source trains on `inside` and validates on `outside`. A target is tested on `inside`.

    Attributes:
        kind: "official", "none", or "seeded" with the shares; and whether test images are given.
        fingerprint: the data's, combined with that of an official split.
        caveats: what a reader of the results should know, as one sentence per kind of caveat.
    """

    inside: list[np.ndarray]
    outside: list[np.ndarray]
    sources: list[int]
    targets: list[int]
    kind: str
    fraction: float
    fingerprint: str
    caveats: dict[str, str] = field(default_factory=dict)

    @property
    def selecting(self) -> list[int]:
        """The domains whose `outside` rows make up the validation score."""
        return [env for env in self.sources if len(self.outside[env])]

    def held_out(self, env: int) -> np.ndarray:
        """The rows of a domain that the run never trained on and reports on."""
        return self.inside[env] if env in self.targets else self.outside[env]


def seeded_split(count: int, fraction: float, trial_seed: int, env: int) -> list[np.ndarray]:
    """DomainBed's (out, in) split of a domain's images in sorted file order."""
    order = np.random.RandomState(seed_hash(trial_seed, env)).permutation(count)
    return np.split(order, [int(count * fraction)])


def has_validation(spec: RunSpec, dataset: Dataset) -> bool:
    """Under `paper`, single-source data is all trained on, unless a share is asked for."""
    trains_on_all = (
        dataset.SINGLE_SOURCE and not protocol_named(spec.protocol).validates_single_source
    )
    return not trains_on_all or spec.holdout_fraction is not None


def make_splits(spec: RunSpec, dataset: Dataset, data: Data) -> Splits:
    """The splits of a run that is to be trained."""
    splits = _deal(spec, dataset, data, *_given_splits(spec, dataset))
    refuse_gross_leak(data, dataset.domain_names(), _used(splits), splits.targets)
    return splits


def stored_splits(spec: RunSpec, dataset: Dataset, data: Data, fingerprint: str) -> Splits:
    """The splits that a stored run had. Their fingerprint differs if its data was another."""
    validation, test = _given_splits(spec, dataset)
    # A run of format version 1 may have ignored the test images, or the given splits altogether.
    for kept in (validation, None):
        if fingerprint == _fingerprint(data, kept, None):
            splits = _deal(spec, dataset, data, kept, None)
            if test is not None and any(test[splits.inside[env]].any() for env in splits.sources):
                splits.caveats["trained_on_test"] = "The sources' test images were trained on."
            return splits
    return _deal(spec, dataset, data, validation, test)


def _given_splits(spec: RunSpec, dataset: Dataset) -> tuple[Mask, Mask]:
    """The dataset's own validation and test images, as far as the run keeps them."""
    if dataset.PUBLISHED and not protocol_named(spec.protocol).official_splits:
        return None, None
    if spec.holdout_fraction is not None or not has_validation(spec, dataset):
        return None, dataset.official_test()
    return dataset.official_validation(), dataset.official_test()


def _fingerprint(data: Data, validation: Mask, test: Mask) -> str:
    fingerprint = data.fingerprint
    if validation is not None:
        fingerprint = digest(fingerprint, validation.tobytes())
    if test is not None:
        fingerprint = digest(fingerprint, "test", test.tobytes())
    return fingerprint


def _kind(data: Data, validation: Mask, test: Mask, fraction: float) -> str:
    """The same for every target, so that a table keeps them together."""
    kind = f"seeded {100 - 100 * fraction:g}/{100 * fraction:g}" if fraction else "none"
    if validation is not None:
        trainable = [rows for rows in data.domains if test is None or not test[rows].all()]
        everywhere = all(validation[rows].any() for rows in trainable)
        kind = "official" if everywhere else f"official or {kind}"
    return kind if test is None else f"{kind} + given test"


def _deal(spec: RunSpec, dataset: Dataset, data: Data, validation: Mask, test: Mask) -> Splits:
    protocol, validates = protocol_named(spec.protocol), has_validation(spec, dataset)
    fraction = (spec.holdout_fraction or protocol.holdout_fraction) if validates else 0.0
    kind, names = _kind(data, validation, test, fraction), dataset.domain_names()

    def divide(rows: np.ndarray, env: int) -> tuple[np.ndarray, np.ndarray]:
        if validation is not None and validation[rows].any():
            return rows[~validation[rows]], rows[validation[rows]]
        held, own = seeded_split(len(rows), fraction, spec.trial_seed, env)
        return rows[own], rows[held]

    inside, outside = [], []
    for env, (name, rows) in enumerate(zip(names, data.domains, strict=True)):
        tested, others = (rows[:0], rows) if test is None else (rows[test[rows]], rows[~test[rows]])
        is_target = env in spec.test_envs
        if is_target and (protocol.tests_whole_target or dataset.SINGLE_SOURCE):
            inside.append(tested if len(tested) else rows)
            outside.append(rows[:0])
            continue
        if not is_target and not len(others):
            raise UserError(
                f"{name} has only test images, which are never trained on. Hold it out with "
                f"--test_envs {env}."
            )
        own, held = divide(others if len(others) else tested, env)
        if is_target and len(tested) and len(others):
            own = tested
        if not len(own) or (validates and not len(held)):
            raise UserError(
                f"The {kind} split of the {len(rows)} images of {name} leaves one side empty. "
                "Add images or change --holdout_fraction."
            )
        inside.append(own)
        outside.append(held)
    targets = list(spec.test_envs)
    sources = [env for env in range(len(names)) if env not in targets]
    fingerprint = _fingerprint(data, validation, test)
    splits = Splits(inside, outside, sources, targets, kind, fraction, fingerprint)
    splits.caveats.update(caveats_of(data, names, _used(splits), targets))
    return splits


def _used(splits: Splits) -> list[np.ndarray]:
    """Each domain's rows that the run sees."""
    return [np.concatenate(pair) for pair in zip(splits.inside, splits.outside, strict=True)]


def describe_splits(dataset: Dataset, data: Data, splits: Sequence[Splits]) -> str:
    """A table of what each domain's images are used for, and the caveats.

    Args:
        splits: of one run, or of a sweep's runs on this data with their different targets.
    """
    columns = ("train", "validate", "test", "oracle", "unused")
    lines = []
    for env, (name, size) in enumerate(zip(dataset.domain_names(), data.domain_sizes, strict=True)):
        uses = set()
        for split in splits:
            own, held = len(split.inside[env]), len(split.outside[env])
            used = (0, 0, own, held) if env in split.targets else (own, held, 0, 0)
            uses.add(("target" if env in split.targets else "source", *used, size - own - held))
        for role, *counts in sorted(uses):
            lines.append({"domain": name, "as": role} | dict(zip(columns, counts, strict=True)))
    shown = ["domain", "as", *(name for name in columns if any(line[name] for line in lines))]
    table = tabulate(
        [[line[name] or "-" for name in shown] for line in lines],
        shown,
        "plain",
        disable_numparse=True,
        colalign=["left" if name in ("domain", "as") else "right" for name in shown],
    )
    kinds = ", ".join(dict.fromkeys(split.kind for split in splits))
    heading = f"{dataset.title}: {len(data.labels)} images, {len(data.classes)} classes"
    # A run with two targets would only repeat what the runs with one have said.
    fewest = min(len(split.targets) for split in splits)
    caveats = [text for s in splits if len(s.targets) == fewest for text in s.caveats.values()]
    return "\n".join(
        [
            f"{heading}, split {kinds}.",
            *(f"  {line}" for line in table.splitlines()),
            *(f"caveat: {text}" for text in dict.fromkeys(caveats)),
        ]
    )

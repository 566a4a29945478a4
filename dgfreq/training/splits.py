"""Which images a run trains, validates and tests on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

from dgfreq.datasets import Data, Dataset
from dgfreq.errors import UserError, counted, listing
from dgfreq.files import digest
from dgfreq.hparams import seed_hash
from dgfreq.protocols import protocol_named
from dgfreq.spec import RunSpec
from dgfreq.training.caveats import caveats_of, refuse_gross_leak

_LONGEST_PLAN = 40


@dataclass(frozen=True)
class Splits:
    """Each env's rows, as DomainBed names them.

    An env is a domain. Under `given` there are two: all test images, and all others. A source
    trains on `inside` and validates on `outside`. A target is tested on `inside`. Any other env is
    a validation domain, whose rows are `outside`.

    Attributes:
        training: the rows of each domain that trains, which is a position in `minibatches`.
        kind: "official", "none", or "seeded" with the shares; and what else the data has fixed.
        fingerprint: the data's, combined with all that it says about its splits.
        caveats: what a reader of the results should know, as one sentence per kind of caveat.
    """

    names: Sequence[str]
    inside: list[np.ndarray]
    outside: list[np.ndarray]
    sources: list[int]
    targets: list[int]
    training: list[np.ndarray]
    kind: str
    fraction: float
    fingerprint: str
    caveats: dict[str, str] = field(default_factory=dict)

    @property
    def val_envs(self) -> list[int]:
        return [env for env, rows in enumerate(self.inside) if not len(rows)]

    @property
    def selecting(self) -> list[int]:
        """The envs whose `outside` rows make up the validation score."""
        return self.val_envs or [env for env in self.sources if len(self.outside[env])]

    def held_out(self, env: int) -> np.ndarray:
        """The rows of an env that the run never trained on and reports on."""
        return self.inside[env] if env in self.targets else self.outside[env]

    def used(self, envs: Iterable[int]) -> dict[str, np.ndarray]:
        """The rows that the run sees of these envs, by name."""
        return {self.names[e]: np.concatenate([self.inside[e], self.outside[e]]) for e in envs}


class _Given(NamedTuple):
    """What the data and the command fix of a run's splits.

    Attributes:
        validation, test: masks of rows.
        val_envs, test_only: the domains that only validate, and those that are tested whole.
        subjects, groups: a number for each row.
    """

    validation: np.ndarray | None = None
    test: np.ndarray | None = None
    val_envs: Sequence[int] = ()
    test_only: Sequence[int] = ()
    subjects: Sequence[int] = ()
    groups: Sequence[int] = ()

    def fingerprint(self, data: Data) -> str:
        fingerprint = data.fingerprint
        if self.validation is not None:
            fingerprint = digest(fingerprint, self.validation.tobytes())
        if self.test is not None:
            fingerprint = digest(fingerprint, "test", self.test.tobytes())
        others = self.val_envs, self.test_only, self.subjects, self.groups
        return digest(fingerprint, *others) if any(others) else fingerprint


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
    if not protocol_named(spec.protocol).data_gives_roles:
        dataset.check_test_envs(spec.test_envs)
    splits = _deal(spec, dataset, data, _given(spec, dataset, data))
    others = [env for env in range(len(splits.names)) if env not in splits.targets]
    refuse_gross_leak(data, splits.used(others), splits.used(splits.targets))
    return splits


def stored_splits(spec: RunSpec, dataset: Dataset, data: Data, fingerprint: str) -> Splits:
    """The splits that a stored run had. Their fingerprint differs if its data was another."""
    given = _given(spec, dataset, data)
    # Runs of format version 2 knew only the two masks, and those of version 1 may have used fewer.
    earlier = _Given(given.validation, given.test), _Given(given.validation), _Given()
    then = next((old for old in earlier if old.fingerprint(data) == fingerprint), given)
    splits = _deal(spec, dataset, data, then)
    if given.test is not None and any(given.test[rows].any() for rows in splits.training):
        splits.caveats["trained_on_test"] = "The sources' test images were trained on."
    return splits


def _numbered(names: np.ndarray | None) -> list[int]:
    """A number for each name, which does not depend on how they are spelt."""
    numbers: dict[Any, int] = {}
    return [] if names is None else [numbers.setdefault(name, len(numbers)) for name in names]


def _given(spec: RunSpec, dataset: Dataset, data: Data) -> _Given:
    def filled_by(mask: np.ndarray | None) -> list[int]:
        if mask is None or protocol.data_gives_roles:
            return []
        return [env for env, rows in enumerate(data.domains) if mask[rows].all()]

    protocol, validation, test = protocol_named(spec.protocol), None, None
    if protocol.official_splits or not dataset.PUBLISHED:
        validation, test = dataset.official_validation(), dataset.official_test()
    if wrong := set(spec.val_envs).difference(range(count := len(data.domain_sizes))):
        raise UserError(f"--val_envs takes the domains 0 to {count - 1}, not {min(wrong)}.")
    val_envs = sorted({*spec.val_envs, *set(filled_by(validation)).difference(spec.test_envs)})
    test_only = [] if protocol.tests_whole_target else filled_by(test)
    if spec.holdout_fraction is not None or not has_validation(spec, dataset):
        validation = None
    subjects, groups = _numbered(data.subjects), _numbered(data.groups)
    return _Given(validation, test, val_envs, test_only, subjects, groups)


def _hold_out_subjects(
    subjects: np.ndarray, pools: Sequence[np.ndarray], held: np.ndarray, fraction: float, seed: int
) -> None:
    """In each pool of rows of which none is `held` yet, set about `fraction` by whole subjects.

    A subject stays on the side that it has in another pool, whether that was given or drawn.
    """
    has_side, is_held = np.zeros((2, len(subjects)), bool)
    # After those that are given come the smallest pools, which have the least choice.
    for env in sorted(range(len(pools)), key=lambda e: (not held[pools[e]].any(), len(pools[e]))):
        rows, present = pools[env], subjects[pools[env]]
        if held[rows].any():
            is_held[present[held[rows]]] = True
        else:
            free, counts = np.unique(present[~has_side[present]], return_counts=True)
            order = np.random.RandomState(seed_hash(seed, env)).permutation(len(free))
            totals = np.cumsum([is_held[present].sum(), *counts[order]])
            distances = abs(totals - fraction * len(rows))
            distances[(totals == 0) | (totals == len(rows))] = np.inf
            is_held[free[order[: distances.argmin()]]] = True
            held[rows] = is_held[present]
        has_side[present] = True


def _kind(given: _Given, names: Sequence[str], official: Sequence[bool], fraction: float) -> str:
    """The same for every target, so that a table keeps them together."""
    kind = f"seeded {100 - 100 * fraction:g}/{100 * fraction:g}" if fraction else "none"
    if given.subjects:
        kind += " by subject"
    if any(official):
        kind = "official" if all(official) else f"official or {kind}"
    if given.val_envs:
        kind += f" + validation on {', '.join(names[env] for env in given.val_envs)}"
    if given.test is not None:
        kind += " + whole given test" if given.test_only else " + given test"
    return f"{kind} + given groups" if given.groups else kind


def _deal(spec: RunSpec, dataset: Dataset, data: Data, given: _Given) -> Splits:
    protocol, validates = protocol_named(spec.protocol), has_validation(spec, dataset)
    fraction = (spec.holdout_fraction or protocol.holdout_fraction) if validates else 0.0
    names, envs, targets = protocol.env_names(dataset), data.domains, list(spec.test_envs)
    test, held = (
        np.zeros(len(data.labels), bool) if mask is None else mask.copy()
        for mask in (given.test, given.validation)
    )
    if protocol.data_gives_roles:
        if test.all() or not test.any():
            raise UserError(
                f"Under the {protocol.name} protocol the data says what trains and what is tested, "
                f"and {dataset.title} does not. Give it splits, or use --protocol domainbed."
            )
        envs = [np.flatnonzero(test), np.flatnonzero(~test)]
    # What each env has to divide. Only runs of format version 2 divided test images.
    pools = [rows if test[rows].all() else rows[~test[rows]] for rows in envs]
    for env in given.val_envs:
        held[pools[env]] = True
    trainable = [e for e, rows in enumerate(envs) if not (test[rows].all() or e in given.val_envs)]
    official = [held[pools[env]].any() for env in trainable]
    if all(official) or not validates:  # No split is drawn, so subjects change nothing.
        given = given._replace(subjects=())
    kind = _kind(given, names, official, fraction)
    if given.subjects:
        _hold_out_subjects(np.array(given.subjects), pools, held, fraction, spec.trial_seed)

    def divide(env: int) -> tuple[np.ndarray, np.ndarray]:
        rows, tested = pools[env], envs[env][test[envs[env]]]
        is_whole = protocol.tests_whole_target or dataset.SINGLE_SOURCE or env in given.test_only
        if env in targets and env in given.val_envs:
            raise UserError(f"{names[env]} is in both --val_envs and --test_envs. Choose one.")
        if env in targets and (is_whole or held[envs[env]].all()):
            return tested if len(tested) else rows, rows[:0]
        if env not in targets and test[rows].all():
            raise UserError(
                f"{names[env]} has only test images, which are never trained on. Hold it out with "
                f"--test_envs {env}, or use --protocol given."
            )
        inside, outside = rows[~held[rows]], rows[held[rows]]
        if not (len(outside) or given.subjects):
            order = seeded_split(len(rows), fraction, spec.trial_seed, env)
            outside, inside = rows[order[0]], rows[order[1]]
        if env in targets and env in trainable and len(tested):
            inside = tested
        if not (len(inside) or env in given.val_envs) or (validates and not len(outside)):
            raise UserError(
                f"The {kind} split of the {len(envs[env])} images of {names[env]} leaves one side "
                f"empty. Add {'subjects' if given.subjects else 'images'}, or change "
                "--holdout_fraction."
            )
        return inside, outside

    inside, outside = map(list, zip(*map(divide, range(len(envs))), strict=True))
    if not (sources := [env for env in trainable if env not in targets]):
        raise UserError("Every domain is held out. Leave at least one to train on.")
    training = [inside[env] for env in sources]
    if protocol.data_gives_roles:
        rows = np.sort(training[0])
        parts = np.split(rows, np.searchsorted(rows, np.cumsum(data.domain_sizes)))
        training = [part for part in parts if len(part)]
    fingerprint = given.fingerprint(data)
    splits = Splits(names, inside, outside, sources, targets, training, kind, fraction, fingerprint)
    validation = np.concatenate([outside[env] for env in (*sources, *given.val_envs)])
    trained_on = np.concatenate(training)
    splits.caveats.update(caveats_of(data, trained_on, validation, splits.used(targets)))
    return splits


def describe_splits(dataset: Dataset, data: Data, splits: Sequence[Splits]) -> str:
    """A table of what each env's images are used for, and the caveats.

    Args:
        splits: of one run, or of a sweep's runs on this data with their different targets.
    """
    columns = ("train", "validate", "test", "oracle", "unused")
    names, uses = dataset.domain_names(), set()
    for split in splits:
        for env, name in enumerate(split.names):
            counts = len(split.inside[env]), len(split.outside[env])
            role = "target" if env in split.targets else "source" if counts[0] else "validation"
            used = (0, 0, *counts) if role == "target" else (*counts, 0, 0)
            unused = data.domain_sizes[env] - sum(counts) if split.names == names else 0
            uses.add((env, name, role, *used, unused))
    lines = [dict(zip(("domain", "as", *columns), use[1:], strict=True)) for use in sorted(uses)]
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
    if splits[0].names != names:
        heading += f", {counted(len(names), 'domain')} of which {len(splits[0].training)} train"
    # A run with two targets would only repeat what the runs with one have said.
    fewest = min(len(split.targets) for split in splits)
    caveats = [text for s in splits if len(s.targets) == fewest for text in s.caveats.values()]
    text = f"{heading}, split {kinds}.{listing(table.splitlines(), _LONGEST_PLAN)}"
    return "\n".join([text, *(f"caveat: {caveat}" for caveat in dict.fromkeys(caveats))])

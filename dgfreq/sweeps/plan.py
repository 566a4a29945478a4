"""From a sweep's description to its runs."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from dgfreq.errors import UserError, counted, suggest
from dgfreq.files import digest
from dgfreq.hparams import seed_hash
from dgfreq.protocols import DOMAINBED, Protocol, protocol_named
from dgfreq.registry import ALGORITHMS, DATASETS
from dgfreq.reporting.selection import needs_pairs
from dgfreq.spec import RunSpec, Site, canonical, target_name
from dgfreq.sweeps.config import Sweep, is_range, is_subtable
from dgfreq.sweeps.search import candidates

MAX_RUNS = 1_000_000
_SHARED = [name for name in Sweep.__struct_fields__ if name in RunSpec.__struct_fields__]


def _without_foreign(
    table: dict[str, Any], kept: Sequence[str], everyone: Sequence[str]
) -> dict[str, Any]:
    if not table or set(everyone) <= set(kept):
        return table
    ours, all_keys = (
        {key for name in names for key in ALGORITHMS.get(name).HPARAMS}
        for names in (kept, everyone)
    )
    return {key: value for key, value in table.items() if key in ours or key not in all_keys}


def _on_dataset(table: Mapping[str, Any], dataset: str) -> dict[str, Any]:
    plain = {key: value for key, value in table.items() if not is_subtable(value)}
    return plain | table.get(dataset, {})


def _entries_for(
    table: Mapping[str, Any], algorithm: str, dataset: str, sweep: Sweep
) -> dict[str, Any]:
    """A table's entries for one algorithm on one dataset. Subtables named after them win.

    An entry that only other algorithms of the sweep declare is left to them.
    """
    shared = _without_foreign(_on_dataset(table, dataset), [algorithm], sweep.algorithms)
    return shared | _on_dataset(table.get(algorithm, {}), dataset)


def _check_subtables(table: Mapping[str, Any], sweep: Sweep, of_algorithm: bool = False) -> None:
    """Flags may leave out a file's algorithm or dataset, but the file may not misspell one."""
    for name, value in table.items():
        if not is_subtable(value) or name in sweep.datasets:
            continue
        if name.islower() and not (ALGORITHMS.has(name) or DATASETS.has(name)):
            raise UserError(
                f"{name} is no algorithm or dataset. If it is a hyperparameter, a range is written "
                "{ uniform = [low, high] } or { log_uniform = [low, high] }, under [search]."
            )
        if of_algorithm or (name not in sweep.algorithms and name in DATASETS.names()):
            DATASETS.get(name)
        else:
            if name not in sweep.algorithms:
                ALGORITHMS.get(name)
            _check_subtables(value, sweep, of_algorithm=True)


def narrowed(sweep: Sweep, algorithms: Sequence[str]) -> Sweep:
    """Replace the sweep's algorithms, and drop the settings of those removed."""
    removed = [name for name in sweep.algorithms if name not in algorithms]
    absent = [name for name in removed if not ALGORITHMS.has(name)]

    def narrow(table: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in table.items() if key not in removed}
        kept = _without_foreign(kept, algorithms, [n for n in sweep.algorithms if n not in absent])
        if not absent:
            return kept
        # Their plugin is not loaded, so treat unknown keys as theirs.
        known = {key for name in algorithms for key in ALGORITHMS.get(name).HPARAMS}
        known |= {key for name in sweep.datasets for key in DATASETS.get(name).space()}
        known |= {"recipe", "resnet18", "resnet50_augmix"}
        if unknown := [k for k, v in kept.items() if k not in known and not is_subtable(v)]:
            print(f"note: {', '.join(unknown)} left out, with {', '.join(absent)}.")
        return {key: value for key, value in kept.items() if key not in unknown}

    return msgspec.structs.replace(
        sweep,
        algorithms=list(algorithms),
        hparams=narrow(sweep.hparams),
        grid=narrow(sweep.grid),
        search=narrow(sweep.search),
        variants={name: rows for name, rows in sweep.variants.items() if name not in removed},
    )


class PlannedRow(NamedTuple):
    """A row's name, its fixed hyperparameters, those that differ by target, and its search."""

    name: str
    hparams: dict[str, Any]
    by_target: dict[str, dict[str, Any]]
    search: dict[str, Any]

    def on_target(self, target: str) -> dict[str, Any]:
        """The fields of a `RunSpec` that it decides."""
        fields = {"row_name": self.name, "hparams": self.hparams}
        if self.search:
            fields |= {"searched": tuple(sorted(self.search)), "choice": "search"}
        if self.by_target:
            fields["hparams"] = canonical(self.hparams | self.by_target[target])
            fields["by_target"] = tuple(sorted(set().union(*self.by_target.values())))
            fields["choice"] = digest(self.by_target)[:8]
        return fields


def _variants_on(dataset: str, algorithm: str, sweep: Sweep) -> list[tuple[str, dict[str, Any]]]:
    """Each variant's name and settings."""
    variants = []
    for variant in sweep.variants.get(algorithm) or [{}]:
        settings = dict(variant)
        name, datasets = settings.pop("name", ""), settings.pop("datasets", [dataset])
        if not (isinstance(name, str) and isinstance(datasets, list)):
            raise UserError(f"In a variant of {algorithm}, name must be text, and datasets a list.")
        for other in datasets:
            DATASETS.get(str(other))
        if dataset in datasets:
            variants.append((name.strip(), settings))
    return variants


def _check_row_names(sweep: Sweep) -> None:
    for dataset in sweep.datasets:
        variants = (one for name in sweep.algorithms for one in _variants_on(dataset, name, sweep))
        for name, count in Counter(name for name, _ in variants if name).items():
            if count > 1:
                raise UserError(f"{count} variants are named {name!r}. Give each its own name.")


def rows_of(algorithm: str, dataset: str, sweep: Sweep) -> Iterator[PlannedRow]:
    """Every variant of the algorithm on every point of its grid."""
    tables = sweep.hparams, sweep.grid, sweep.search
    fixed, grid, search = (_entries_for(table, algorithm, dataset, sweep) for table in tables)
    if misplaced := [name for name, value in (fixed | grid).items() if is_range(value)]:
        raise UserError(f"The range of {misplaced[0]} belongs under [search].")
    if both := sorted(grid.keys() & search.keys()):
        raise UserError(f"{algorithm} has {both[0]} under [grid] and under [search]. Keep one.")
    for name, values in (grid | search).items():
        if not (is_range(values) or (isinstance(values, list) and values)):
            what = "grid" if name in grid else "search"
            raise UserError(f"The {what}'s {name} must be a list of values, not {values!r}.")
    _limit(math.prod(map(len, (grid | search).values())))
    for name, variant in _variants_on(dataset, algorithm, sweep):
        for point in itertools.product(*grid.values()):
            settings = canonical(fixed | dict(zip(grid, point, strict=True)) | variant)
            by_target = {key: value for key, value in settings.items() if isinstance(value, dict)}
            shared = {key: value for key, value in settings.items() if key not in by_target}
            # What a variant sets is no longer searched.
            chosen = set(variant).union(*by_target.values())
            left = {key: values for key, values in search.items() if key not in chosen}
            yield PlannedRow(name, shared, by_target, left)


def _limit(count: int) -> None:
    if count > MAX_RUNS:
        raise UserError(f"This sweep has more than {MAX_RUNS:,} runs. Split it or make it smaller.")


def _held_out(dataset: Any, sweep: Sweep, protocol: Protocol) -> list[tuple[int, ...]]:
    if protocol.data_gives_roles:
        if sweep.test_envs or sweep.single_source:
            raise UserError(f"The {protocol.name} protocol holds out no domain: the data decides.")
        return [(0,)]
    val_envs = {*sweep.val_envs, *dataset.validation_domains()}
    envs = [env for env in range(len(dataset.domain_names())) if env not in val_envs]
    targets = sweep.test_envs or ([0] if dataset.SINGLE_SOURCE else envs)
    for env in targets:
        dataset.check_test_envs([env])
    if sweep.single_source and not dataset.SINGLE_SOURCE:
        if not (sources := [env for env in envs if env not in sweep.test_envs]):
            raise UserError("With --single_source, --test_envs must leave a domain to train on.")
        return [tuple(env for env in envs if env != source) for source in sources]
    held: list[tuple[int, ...]] = [(env,) for env in targets]
    if needs_pairs(protocol) and not (sweep.single_test_envs or val_envs) and len(envs) > 2:
        held += [pair for pair in itertools.combinations(envs, 2) if set(pair) & set(targets)]
    return held


def _targets(
    row: PlannedRow, dataset: Any, sweep: Sweep, protocol: Protocol
) -> dict[tuple[int, ...], str]:
    """The row's held-out sets and their names. With values by target, only those that have some."""
    names = protocol.env_names(dataset)
    held = {envs: target_name(names, envs) for envs in _held_out(dataset, sweep, protocol)}
    if not row.by_target:
        return held
    for target in row.by_target.keys() - {*held.values(), *names}:
        if not set(target.split("+")) <= set(names):
            raise UserError(f"{dataset.name} has no target {target!r}. {suggest(target, names)}")
    return {envs: name for envs, name in held.items() if name in row.by_target}


def _draws(
    row: PlannedRow, algorithm: str, dataset: Any, sweep: Sweep, protocol: Protocol
) -> dict[int, dict[str, Any]]:
    """By `hparams_seed`, the values from the row's search. Without one, each run draws its own."""
    count = sweep.n_hparams or (DOMAINBED if row.search else protocol).n_hparams
    if sweep.n_hparams_from >= count:
        raise UserError(f"--n_hparams_from must be below --n_hparams, which is {count}.")
    numbers = range(sweep.n_hparams_from, count)
    _limit(len(numbers))
    if not row.search:
        return {number: {} for number in numbers}
    return candidates(
        row.search, protocol.space(dataset) | ALGORITHMS.get(algorithm).HPARAMS, numbers
    )


def plan(sweep: Sweep, site: Site) -> list[RunSpec]:
    """The runs that a sweep asks for."""
    varied: dict[str, Any] = {name: {} for name in sweep.variants}
    for table in (sweep.hparams, sweep.grid, sweep.search, varied):
        _check_subtables(table, sweep)
    _check_row_names(sweep)
    shared = {name: getattr(sweep, name) for name in _SHARED}
    shared["val_envs"] = tuple(sorted(set(sweep.val_envs)))
    cells: list[tuple[dict[str, Any], Mapping[int, Any]]] = []
    for name, algorithm in itertools.product(sweep.datasets, sweep.algorithms):
        for row in rows_of(algorithm, name, sweep):
            dataset = DATASETS.get(name)(site.data_dir, row.hparams)
            protocol = protocol_named(sweep.protocol or dataset.PROTOCOL)
            draws = _draws(row, algorithm, dataset, sweep, protocol)
            validates = protocol.validates_single_source or sweep.holdout_fraction
            if len(draws) > 1 and dataset.SINGLE_SOURCE and not validates:
                raise UserError(
                    f"Under {protocol.name}, {name} has no validation split, so nothing could "
                    f"choose among {len(draws)} draws. Give --holdout_fraction, or --n_hparams 1."
                )
            fields = shared | {"dataset": name, "algorithm": algorithm, "protocol": protocol.name}
            for test_envs, target in _targets(row, dataset, sweep, protocol).items():
                cells.append((fields | row.on_target(target) | {"test_envs": test_envs}, draws))
    if not cells:
        raise UserError("The sweep's variants have no values for these datasets and targets.")
    _limit(sweep.n_trials * sum(len(draws) for _, draws in cells))
    RunSpec(**cells[0][0]).check()

    specs = [
        RunSpec(**cell | {"hparams": cell["hparams"] | values}, hparams_seed=draw)
        for cell, draws in cells
        for draw, values in draws.items()
    ]
    return in_trials(specs, sweep.n_trials)


def in_trials(specs: Sequence[RunSpec], n_trials: int) -> list[RunSpec]:
    """These runs in each trial. The first trial comes first, so that a table fills early."""
    _limit(n_trials * len(specs))
    runs = []
    for trial, spec in itertools.product(range(n_trials), specs):
        seed = seed_hash(
            spec.dataset, spec.algorithm, list(spec.test_envs), spec.hparams_seed, trial
        )
        runs.append(msgspec.structs.replace(spec, trial_seed=trial, seed=seed))
    return runs


def describe(runs: Sequence[RunSpec]) -> str:
    if not runs:
        return "Plan: no runs. All were withdrawn or superseded."
    datasets = ", ".join(dict.fromkeys(run.dataset for run in runs))
    algorithms = ", ".join(dict.fromkeys(run.algorithm for run in runs))
    text = f"Plan: {counted(len(runs), 'run')} of {algorithms} on {datasets}."
    with_one_target = {run.dataset for run in runs if len(run.test_envs) == 1}
    if pairs := sum(len(run.test_envs) == 2 and run.dataset in with_one_target for run in runs):
        text += (
            f"\n{len(runs) - pairs} hold out one domain. The other {pairs} serve only "
            "leave-one-domain-out selection; --single_test_envs leaves them out."
        )
    return text

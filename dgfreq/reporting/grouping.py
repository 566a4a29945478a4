"""Sorting runs into tables and rows, so that nothing unlike is pooled."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dgfreq.reporting import planned
from dgfreq.reporting.entries import Entry, dgfreq_entries, encode, overrides_in, place_of
from dgfreq.reporting.forks import domainbed_entries
from dgfreq.reporting.labels import label_rows
from dgfreq.reporting.repeats import indexed
from dgfreq.reporting.runs import Collection, Run, Unrecorded
from dgfreq.runs import domainbed
from dgfreq.spec import RunSpec


class Benchmark(NamedTuple):
    """Runs share a table if they share this."""

    dataset: str
    protocol: str
    split: str
    envs: int
    fingerprint: str


@dataclass
class Group:
    """A benchmark's rows, the names of its domains, and the settings that all rows share."""

    benchmark: Benchmark
    entries: list[Entry]
    domains: tuple[str, ...]
    shared: dict[str, Any]

    @property
    def example(self) -> Run:
        return next(entry.runs[0] for entry in self.entries if entry.runs)

    @property
    def dataset_title(self) -> str:
        """Copies of the same data may have had several names, and older runs record none."""
        titles = {run.head.dataset_title for entry in self.entries for run in entry.members}
        return min(filter(None, titles), default=self.benchmark.dataset)


def _benchmark(run: Run) -> Benchmark:
    head, share = run.head, 100 * run.head.args.holdout_fraction
    split = head.split or f"seeded {100 - share:g}/{share:g}"
    if head.args.uda_holdout_fraction:
        split += f" with {head.args.uda_holdout_fraction:g} of the target unlabelled"
    envs = run.results.inside.shape[1]
    return Benchmark(head.args.dataset, head.protocol, split, envs, head.dataset_fingerprint)


def _by_benchmark(runs: list[Run]) -> dict[Benchmark, list[Run]]:
    tables = defaultdict(list)
    for run in runs:
        tables[_benchmark(run)].append(run)
    # DomainBed records no fingerprint. Its runs join ours if those are on the published dataset.
    for benchmark in [b for b in tables if not b.fingerprint]:
        ours = [b for b in tables if b.fingerprint and b[:4] == benchmark[:4]]
        if len(ours) == 1 and not any(run.head.partial_data for run in tables[ours[0]]):
            tables[ours[0]] += tables.pop(benchmark)
    return tables


def _lacks_its_frequency(run: Run) -> bool:
    """In format version 1, only a second record shows how often a run is evaluated."""
    return run.head.format_version == 1 and len(run.results.steps) == 1


def _as_planned(run: Run) -> Unrecorded:
    args = run.head.args
    spec = RunSpec(
        *(args.dataset, args.algorithm, args.test_envs, run.head.protocol),
        hparams=overrides_in(args.hparams),
        hparams_seed=args.hparams_seed,
        trial_seed=args.trial_seed,
        seed=args.seed,
        steps=args.steps,
        checkpoint_freq=args.checkpoint_freq,
        precision=run.head.precision,
    )
    return Unrecorded(run.path, spec, run.state, run.superseded, run.withdrawn)


def _entries(runs: list[Run]) -> list[Entry]:
    # Whichever run is taken as an example below, it is not for its folder's name.
    runs = sorted(runs, key=lambda run: (place_of(run), run.head.args.seed))
    ours = dgfreq_entries(run for run in runs if run.head.format_version)
    theirs = domainbed_entries([run for run in runs if not run.head.format_version])
    return [entry for whole in (*ours, *theirs) for entry in indexed(whole)]


def _forget_what_finished_elsewhere(entry: Entry) -> None:
    """An earlier copy of a sweep lacks runs that a later copy has. No run is missing twice."""
    finished = {(*place_of(run), run.head.args.seed) for run in entry.runs}
    lacking = {}
    for missing in sorted(entry.missing, reverse=True):
        place = missing.trial_seed, missing.held, missing.draw, missing.seed
        if place not in finished or missing.state == "diverged":
            lacking[place] = missing
    entry.missing = list(lacking.values())


def _position(entry: Entry) -> tuple[Any, ...]:
    named = sorted(
        (name, (0, value, b"") if isinstance(value, int | float) else (1, 0, encode(value)))
        for name, value in entry.settings.items()
        if name in entry.overrides
    )
    return (
        *(entry.algorithm != "ERM", entry.algorithm, entry.by_domainbed, entry.superseded),
        *(not entry.members, entry.settings.get("average") or "", named),
        *(encode(entry.settings), encode(entry.code), entry.repeat),
    )


def _group(benchmark: Benchmark, entries: list[Entry]) -> Group:
    for entry in entries:
        if entry.missing:
            _forget_what_finished_elsewhere(entry)
    entries = [entry for entry in entries if entry.runs or entry.missing]
    entries.sort(key=_position)
    named = (entry.members[0].head.domains for entry in entries if entry.members)
    unnamed = domainbed.domain_names(benchmark.dataset, benchmark.envs)
    return Group(benchmark, entries, next(filter(None, named), unnamed), label_rows(entries))


def dataset_names(groups: Sequence[Group]) -> list[str]:
    """A name for each benchmark, which no other has."""
    titles = [group.dataset_title for group in groups]
    return [
        f"{title} ({number}: {group.benchmark.protocol})" if titles.count(title) > 1 else title
        for number, (title, group) in enumerate(zip(titles, groups, strict=True), start=1)
    ]


def group_runs(
    collection: Collection, with_unfinished: bool = False
) -> tuple[list[Group], Counter[tuple[str, str]]]:
    """The tables, and by dataset and state the number of runs whose table has no result yet.

    Args:
        with_unfinished: also group the runs of a benchmark on which none has finished.
    """
    recorded, unrecorded = list(collection.runs), list(collection.unrecorded)
    for run in collection.incomplete:
        if _lacks_its_frequency(run):
            unrecorded.append(_as_planned(run))
        else:
            recorded.append(run)

    tables: dict[Benchmark, list[Entry]] = {}
    by_protocol = defaultdict(list)
    waiting: Counter[tuple[str, str]] = Counter()
    for benchmark, runs in sorted(_by_benchmark(recorded).items()):
        if with_unfinished or any(run.state == "done" for run in runs):
            tables[benchmark] = _entries(runs)
            by_protocol[benchmark.dataset, benchmark.protocol].append(tables[benchmark])
        else:
            waiting.update((benchmark.dataset, run.state) for run in runs)
    planned.attach(unrecorded, by_protocol)
    waiting.update(
        (run.spec.dataset, run.state)
        for run in unrecorded
        if (run.spec.dataset, run.spec.protocol) not in by_protocol
    )
    return [_group(benchmark, entries) for benchmark, entries in tables.items()], waiting

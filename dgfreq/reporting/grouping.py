"""Sorting runs into tables and rows, so that nothing unlike is pooled."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dgfreq.reporting.domainbed_rows import domainbed_entries
from dgfreq.reporting.entries import Entry, dgfreq_entries, place_of
from dgfreq.reporting.labels import DERIVING, label_rows
from dgfreq.reporting.repeats import indexed
from dgfreq.runs.collect import Run
from dgfreq.runs.folder import State
from dgfreq.runs.resolved import encode


class Benchmark(NamedTuple):
    """Runs share a table if they share this."""

    dataset: str
    protocol: str
    split: str
    envs: int
    select_by: str
    fingerprint: str


@dataclass
class BenchmarkRuns:
    """A benchmark's rows, the names of its domains, and the settings that all rows share."""

    benchmark: Benchmark
    entries: list[Entry]
    domains: tuple[str, ...]
    shared: dict[str, Any]

    @property
    def example(self) -> Run:
        """One of its runs, finished if any is."""
        finished = (entry.runs[0] for entry in self.entries if entry.runs)
        return next(finished, self.entries[0].members[0])

    @property
    def dataset_title(self) -> str:
        """Copies of the same data may have had several names, and older runs record none."""
        titles = {run.record.dataset_title for entry in self.entries for run in entry.members}
        return min(filter(None, titles), default=self.benchmark.dataset)


def _by_benchmark(runs: Iterable[Run]) -> dict[Benchmark, list[Run]]:
    tables = defaultdict(list)
    for run in runs:
        spec, about = run.spec, run.resolved
        data = about.split, len(about.domains), run.select_by, about.dataset_fingerprint
        tables[Benchmark(spec.dataset, spec.protocol, *data)].append(run)
    # DomainBed records no fingerprint. Its runs join ours if those are on the published dataset.
    for benchmark in [b for b in tables if not b.fingerprint]:
        ours = [b for b in tables if b.fingerprint and b[:-1] == benchmark[:-1]]
        if len(ours) == 1 and not any(run.record.partial_data for run in tables[ours[0]]):
            tables[ours[0]] += tables.pop(benchmark)
    return tables


def _entries(runs: list[Run]) -> list[Entry]:
    # Whichever run is taken as an example below, it is not for its folder's name.
    runs = sorted(runs, key=lambda run: (place_of(run), run.spec.seed))
    ours = dgfreq_entries(run for run in runs if not run.by_domainbed)
    theirs = domainbed_entries([run for run in runs if run.by_domainbed])
    return [entry for whole in (*ours, *theirs) for entry in indexed(whole)]


def _usual_order(entry: Entry) -> tuple[Any, ...]:
    named = sorted(
        (name, (0, value, b"") if isinstance(value, int | float) else (1, 0, encode(value)))
        for name, value in entry.settings.items()
        if name in entry.overrides
    )
    return (
        *(entry.algorithm != "ERM", entry.algorithm, entry.by_domainbed, entry.superseded),
        *(entry.is_provisional, [entry.settings.get(name) or "" for name in DERIVING], named),
        *(encode(entry.settings), encode(entry.code), entry.repeat),
    )


def _in_order(entries: list[Entry]) -> list[Entry]:
    """As in the sweep's file, with each algorithm's rows together and its superseded ones last."""

    def position(entry: Entry) -> float:
        return min(run.position for run in entry.members)

    entries = sorted(sorted(entries, key=_usual_order), key=position)
    algorithms = list(dict.fromkeys(entry.algorithm for entry in entries))
    return sorted(entries, key=lambda entry: (algorithms.index(entry.algorithm), entry.superseded))


def _group(benchmark: Benchmark, runs: list[Run]) -> BenchmarkRuns:
    entries = _in_order([entry for entry in _entries(runs) if entry.runs or entry.missing])
    # Our records name the domains. For DomainBed's, the names may be made up.
    domains = min(runs, key=lambda run: run.by_domainbed).resolved.domains
    return BenchmarkRuns(benchmark, entries, domains, label_rows(entries))


def dataset_names(groups: Sequence[BenchmarkRuns]) -> list[str]:
    """A name for each benchmark, which no other has."""
    titles = [group.dataset_title for group in groups]
    return [
        f"{title} ({number}: {group.benchmark.protocol})" if titles.count(title) > 1 else title
        for number, (title, group) in enumerate(zip(titles, groups, strict=True), start=1)
    ]


def group_runs(
    runs: Iterable[Run], with_unfinished: bool = False
) -> tuple[list[BenchmarkRuns], Counter[tuple[str, State]]]:
    """The tables, and by dataset and state the number of runs whose table has no result yet.

    Args:
        with_unfinished: also group the runs of a benchmark on which none has finished.
    """
    groups, waiting = [], Counter[tuple[str, State]]()
    for benchmark, alike in sorted(_by_benchmark(runs).items()):
        if any(run.has_records if with_unfinished else run.state is State.DONE for run in alike):
            groups.append(_group(benchmark, alike))
        else:
            waiting.update((benchmark.dataset, run.state) for run in alike)
    return groups, waiting

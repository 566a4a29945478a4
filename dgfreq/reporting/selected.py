"""The choices under one rule. Every table makes its cells here, so all carry the same marks."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from dgfreq.metrics import Metric, metric_named, record_key
from dgfreq.registry import METRICS
from dgfreq.reporting.entries import Entry, Held, Trial
from dgfreq.reporting.grouping import BenchmarkRuns
from dgfreq.reporting.labels import definition, describe
from dgfreq.reporting.layouts import DRAWS, SEEDS, Layout, Target, layouts_of
from dgfreq.reporting.marks import CHANCE, UNEQUAL, Mark
from dgfreq.reporting.selection import Pick, SelectionRule, allowed_rules
from dgfreq.reporting.tables import Cell, Row, Table, average, span
from dgfreq.runs import domainbed
from dgfreq.runs.collect import Run

# At chance means having made less than this share of the way from guessing to no error.
_CHANCE_MARGIN = 0.05
# The kinds of table that show the metric which was asked for.
_IN_THE_METRIC = ("accuracy", "ablation", "sources", "differences", "choices")


def _at_chance(pick: Pick) -> bool:
    record = pick.run.record
    if record.above_chance is not None:
        return pick.line().get("above_chance", record.above_chance) <= _CHANCE_MARGIN
    # Older records tell only accuracy, and the share of the commonest class.
    if (chance := record.chance_acc or domainbed.chance(record.args.dataset)) is None:
        return False
    source = pick.run.results.validation[pick.at]
    if source != source and record.single_source:  # Its training images are the second domain.
        source = pick.run.results.inside[-1, 1]
    return source <= chance + _CHANCE_MARGIN * (1 - chance)


class SelectedRuns:
    """`picks` and `marks` are by row and then by held-out domains."""

    def __init__(
        self,
        group: BenchmarkRuns,
        layout: Layout,
        rule: SelectionRule,
        marks_of_runs: Mapping[Entry, Mapping[Held, set[Mark]]],
        metric: Metric,
    ) -> None:
        self.group, self.layout, self.rule, self.metric = group, layout, rule, metric
        self.entries, self.marks_of_runs = list(layout.planned), marks_of_runs
        # The chosen runs for which `score` has found no value.
        self.lacking: set[Run] = set()
        sets = dict.fromkeys(target.held for target in layout.targets)
        self.picks: dict[Entry, dict[Held, dict[Trial, Pick]]] = {
            entry: {held: rule.choose(entry, held) for held in sets} for entry in self.entries
        }
        self.marks: dict[Entry, dict[Held, set[Mark]]] = {entry: {} for entry in self.entries}
        for held in sets:
            current = (self.picks[entry][held] for entry in self.entries if not entry.superseded)
            most = max((pick.draws for picks in current for pick in picks.values()), default=0)
            for entry in self.entries:
                self.marks[entry][held] = self._marks(entry, held, most)

    def _marks(self, entry: Entry, held: Held, most_draws: int) -> set[Mark]:
        of_runs = self.marks_of_runs[entry]
        marks, picks = set(of_runs.get(held, ())), self.picks[entry][held].values()
        if self.rule.needs_pairs and held in entry.held_sets:
            for pair in of_runs:
                if len(pair) == 2 and held[0] in pair:
                    marks |= of_runs[pair]
        if any(map(_at_chance, picks)):
            marks.add(CHANCE)
        if most_draws and any(pick.draws != most_draws for pick in picks):
            marks.add(UNEQUAL)
        return marks

    def cell(self, entry: Entry, held: Held, read: Callable[[Pick], float | None]) -> Cell:
        """A number that is read from each trial's chosen run, where it has one."""
        picks = self.picks[entry][held]
        values = {trial: read(pick) for trial, pick in picks.items()}
        known = {trial: v for trial, v in values.items() if v is not None and v == v}
        draws = {(trial, held): picks[trial].draws for trial in known}
        chosen = [picks[trial] for trial in known]
        return Cell.over(known, marks=self.marks[entry][held], draws=draws, picks=chosen)

    def score(self, entry: Entry, targets: Sequence[Target], metric: Metric | None = None) -> Cell:
        """The mean over these targets of the table's metric, or of another."""
        shown = metric or self.metric

        def of(target: Target) -> Cell:
            def read(pick: Pick) -> float:
                value = statistics.fmean(pick.value(shown, env) for env in target.envs)
                if value != value:
                    self.lacking.add(pick.run)
                return shown.scale * value

            return self.cell(entry, target.held, read)

        return replace(average([of(target) for target in targets]), digits=shown.digits)

    def validation(self, entry: Entry) -> Cell:
        """The score that selects, as a mean over the row's chosen models."""
        name = self.group.benchmark.select_by
        # A plugin's metric may not be loaded.
        metric = metric_named(name) if name in METRICS.names() else None

        def read(pick: Pick) -> float:
            value = pick.run.results.validation[pick.at]
            if name != "accuracy" and pick.run.record.format_version >= 3:
                value = pick.line().get(record_key("val", name), math.nan)
            return float(value) * (metric.scale if metric else 1)

        sets = dict.fromkeys(target.held for target in self.layout.planned[entry])
        mean = average([self.cell(entry, held, read) for held in sets])
        return Cell(mean.mean, mean.values, digits=metric.digits if metric else 3)

    @property
    def selection(self) -> str:
        """How titles name it. Accuracy goes without saying where the table shows it too."""
        name = self.group.benchmark.select_by
        if name == self.metric.NAME == "accuracy":
            return self.rule.title
        title = metric_named(name).TITLE if name in METRICS.names() else name
        return f"{self.rule.title}, selecting on {title}"

    def row(self, entry: Entry, cells: dict[str, Cell]) -> Row:
        precision = None if entry.by_domainbed else entry.settings.get("precision")
        code = describe(dict(sorted(entry.code.items()))) or None
        row = Row(entry.label, entry.algorithm, cells, precision=precision, code=code)
        if entry.superseded or self.group.example.record.probe:
            row.contest = None
        if entry.name:
            row.definition = definition(entry)
        return row

    def table(self, kind: str, what: str, columns: Iterable[str], rows: list[Row]) -> Table:
        benchmark, record = self.group.benchmark, self.group.example.record
        name = self.group.dataset_title
        dataset = name if benchmark.dataset == "Folder" else benchmark.dataset
        if record.partial_data:
            name += " (partial data)"
        if record.probe:
            name += " (probe)"
        setting = {"protocol": benchmark.protocol, "split": benchmark.split}
        setting |= {k: v for k, v in self.group.shared.items() if k not in setting}
        if benchmark.fingerprint:
            setting["data"] = benchmark.fingerprint[:8]
        title = f"{name}: {what}{self.layout.what}, by {self.selection}"
        about = dataset, benchmark.protocol, self.rule.name, title, describe(setting)
        table = Table(kind, *about, list(columns), rows, select_by=benchmark.select_by)
        if kind in _IN_THE_METRIC:
            table.metric, table.lower_is_better = self.metric.NAME, not self.metric.HIGHER_IS_BETTER
        return table


def seeds_and_draws(cells: Sequence[Cell]) -> dict[str, Cell]:
    """The two columns that say what a row's cells rest on."""
    seeds = [str(len(cell.values)) for cell in cells]
    draws = span(count for cell in cells for count in cell.draws.values())
    return {
        SEEDS: Cell(text=seeds[0] if len(set(seeds)) == 1 else "/".join(seeds)),
        DRAWS: Cell(text=draws),
    }


def reported_picks(
    group: BenchmarkRuns, rule: SelectionRule | None = None
) -> Iterator[tuple[Entry, Pick]]:
    """Each current row's choice for each target and trial, under `rule` or the usual one."""
    rule = rule or allowed_rules(group.example)[0]
    for layout in layouts_of(group):
        for entry, targets in layout.planned.items():
            if not entry.superseded and (layout.holds_out_one or not rule.needs_pairs):
                for held in dict.fromkeys(target.held for target in targets):
                    yield from ((entry, pick) for pick in rule.choose(entry, held).values())

"""The choices under one rule. Every table makes its cells here, so all carry the same marks."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from dgfreq.reporting.entries import Entry, Held, Trial
from dgfreq.reporting.grouping import Group
from dgfreq.reporting.labels import definition, describe
from dgfreq.reporting.layouts import DRAWS, SEEDS, Layout, Target
from dgfreq.reporting.marks import CHANCE, UNEQUAL, Mark
from dgfreq.reporting.selection import RULES, Pick, choose, source_validation
from dgfreq.reporting.tables import Cell, Row, Table, average, span
from dgfreq.runs import domainbed

# At chance means having made less than this share of the way from guessing to no error.
_CHANCE_MARGIN = 0.05


def _at_chance(pick: Pick) -> bool:
    head = pick.run.head
    if (chance := head.chance_acc or domainbed.chance(head.args.dataset)) is None:
        return False
    source = source_validation(pick.run)[pick.at]
    if source != source and head.single_source:  # Its training images are the second domain.
        source = pick.run.results.inside[-1, 1]
    return source <= chance + _CHANCE_MARGIN * (1 - chance)


class Evidence:
    """`picks` and `marks` are by row and then by held-out domains."""

    def __init__(
        self,
        group: Group,
        layout: Layout,
        rule: str,
        marks_of_runs: Mapping[Entry, Mapping[Held, set[Mark]]],
    ) -> None:
        self.group, self.layout, self.rule = group, layout, rule
        self.entries, self.marks_of_runs = list(layout.planned), marks_of_runs
        sets = dict.fromkeys(target.held for target in layout.targets)
        self.picks: dict[Entry, dict[Held, dict[Trial, Pick]]] = {
            entry: {held: choose(entry, held, rule) for held in sets} for entry in self.entries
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
        if self.rule == "leave_one_out" and held in entry.held_sets:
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

    def accuracy(self, entry: Entry, targets: Sequence[Target]) -> Cell:
        """The mean over these targets, in percent."""

        def of(target: Target) -> Cell:
            return self.cell(entry, target.held, lambda pick: 100 * pick.accuracy(target.envs))

        return average([of(target) for target in targets])

    def row(self, entry: Entry, cells: dict[str, Cell]) -> Row:
        precision = None if entry.by_domainbed else entry.settings.get("precision")
        code = describe(dict(sorted(entry.code.items()))) or None
        row = Row(entry.label, entry.algorithm, cells, precision=precision, code=code)
        if entry.superseded or self.group.example.head.probe:
            row.contest = None
        if entry.name:
            row.definition = definition(entry)
        return row

    def table(self, kind: str, what: str, columns: Iterable[str], rows: list[Row]) -> Table:
        benchmark, head = self.group.benchmark, self.group.example.head
        name = self.group.dataset_title
        dataset = name if benchmark.dataset == "Folder" else benchmark.dataset
        if head.partial_data:
            name += " (partial data)"
        if head.probe:
            name += " (probe)"
        setting = {"protocol": benchmark.protocol, "split": benchmark.split}
        setting |= {k: v for k, v in self.group.shared.items() if k not in setting}
        if benchmark.fingerprint:
            setting["data"] = benchmark.fingerprint[:8]
        title = f"{name}: {what}{self.layout.what}, by {RULES[self.rule]}"
        about = dataset, benchmark.protocol, self.rule, title, describe(setting)
        return Table(kind, *about, list(columns), rows)


def seeds_and_draws(cells: Sequence[Cell]) -> dict[str, Cell]:
    """The two columns that say what a row's cells rest on."""
    seeds = [str(len(cell.values)) for cell in cells]
    draws = span(count for cell in cells for count in cell.draws.values())
    return {
        SEEDS: Cell(text=seeds[0] if len(set(seeds)) == 1 else "/".join(seeds)),
        DRAWS: Cell(text=draws),
    }

"""The runs and checkpoints that stand behind a benchmark's tables."""

from collections.abc import Iterator

from dgfreq.reporting.entries import Entry
from dgfreq.reporting.grouping import Group
from dgfreq.reporting.layouts import layouts_of
from dgfreq.reporting.selection import Pick, allowed_rules, choose


def reported_picks(group: Group, rule: str | None = None) -> Iterator[tuple[Entry, Pick]]:
    """Each current row's choice for each target and trial, under `rule` or the usual one."""
    for layout in layouts_of(group):
        if rule == "leave_one_out" and not layout.holds_out_one:
            continue
        for entry, targets in layout.planned.items():
            if not entry.superseded:
                for held in dict.fromkeys(target.held for target in targets):
                    picks = choose(entry, held, rule or allowed_rules(group)[0])
                    yield from ((entry, pick) for pick in picks.values())

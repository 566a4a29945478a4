"""Model selection, statistics and leaderboards, over sweeps made by dgfreq or DomainBed."""

from typing import Any

from dgfreq.reporting.board import KINDS, leaderboard
from dgfreq.reporting.formats import FORMATS, dataframe, print_board, render
from dgfreq.reporting.selection import RULES

__all__ = [
    "FORMATS",
    "KINDS",
    "RULES",
    "dataframe",
    "history",
    "leaderboard",
    "print_board",
    "render",
]


def __getattr__(name: str) -> Any:
    # On demand, since a leaderboard takes less time than importing pandas.
    if name == "history":
        from dgfreq.reporting.records_by_step import history

        return history
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

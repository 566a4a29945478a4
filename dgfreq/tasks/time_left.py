"""How long tasks will still take, by the time that others of their group have taken."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from datetime import timedelta
from typing import NamedTuple

# Until a task has reached one of these, much of its time is that of starting and compiling.
_TELLING_SHARE, _TELLING_SECONDS = 0.25, 300


class Effort(NamedTuple):
    """The seconds that a task has taken so far, and the share of it that is known to be done."""

    group: Hashable
    seconds: float = 0
    share: float = 0

    def shows_pace(self) -> bool:
        return self.share >= _TELLING_SHARE or (self.share > 0 and self.seconds >= _TELLING_SECONDS)


def seconds_left(efforts: Mapping[str, Effort]) -> dict[str, float]:
    """For each task that can be timed: by its own pace, or else by that of its group."""
    timed = {k: e.seconds / e.share for k, e in efforts.items() if e.shows_pace()}
    durations = defaultdict(list)
    for task, duration in timed.items():
        durations[efforts[task].group].append(duration)
    usual = {group: sum(times) / len(times) for group, times in durations.items()}
    return {
        task: max(0, timed.get(task, usual[effort.group]) - effort.seconds)
        for task, effort in efforts.items()
        if effort.group in usual
    }


def time_left(efforts: Mapping[str, Effort], slots: int) -> tuple[float, int]:
    """The seconds until all timed tasks have ended, and how many others there are."""
    left = seconds_left(efforts).values()
    return max([sum(left) / slots, *left]), len(efforts) - len(left)


def time_left_text(seconds: float, untimed: int) -> str:
    return f"{'at least' if untimed else 'about'} {timedelta(seconds=round(seconds))} left"

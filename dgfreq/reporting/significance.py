"""The one test of a difference, for leaderboards and reports: Student's, paired, by Bonferroni."""

import math
import statistics
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any

MIN_PAIRS = 3
# The chance that a table or a report claims any difference where there is none.
RISK = 0.05


@dataclass
class Difference:
    """The mean of paired differences. With fewer than three pairs, nothing is claimed.

    The interval excludes 0 exactly if `adjusted_p` is below 5%.

    Attributes:
        stderr: of the mean, or None with too few pairs.
        comparisons: how many are made together. The interval and `adjusted_p` allow for them.
    """

    mean: float
    pairs: int
    stderr: float | None = None
    comparisons: int = 1
    marks: Set[Any] = frozenset()

    @property
    def margin(self) -> float | None:
        """Half of the interval."""
        if self.stderr is None:
            return None
        from scipy.special import stdtrit

        return self.stderr * float(stdtrit(self.pairs - 1, 1 - RISK / 2 / self.comparisons))

    @property
    def low(self) -> float | None:
        return None if (margin := self.margin) is None else self.mean - margin

    @property
    def high(self) -> float | None:
        return None if (margin := self.margin) is None else self.mean + margin

    @property
    def p(self) -> float | None:
        """The two-sided p-value of this comparison alone."""
        if not self.stderr:
            return None if self.stderr is None else float(self.mean == 0)
        from scipy.special import stdtr

        return 2 * float(stdtr(self.pairs - 1, -abs(self.mean) / self.stderr))

    @property
    def adjusted_p(self) -> float | None:
        return None if (p := self.p) is None else min(1.0, p * self.comparisons)

    @property
    def is_significant(self) -> bool:
        return (p := self.adjusted_p) is not None and p < RISK

    def text(self, digits: int = 1) -> str:
        mean = f"{self.mean:+.{digits}f}"
        if self.stderr is None:
            return f"{mean} (too few seeds)"
        return f"{mean} [{self.low:+.{digits}f}, {self.high:+.{digits}f}]"

    __str__ = text


def paired_test(gaps: Sequence[float]) -> Difference:
    """Test independent differences, such as one for each seed.

    Average over a seed's targets first: they share a split and often a start, so they are not
    independent. The two sides need not vary equally.
    """
    result = Difference(statistics.fmean(gaps), len(gaps))
    if len(gaps) >= MIN_PAIRS:
        squares = math.fsum((gap - result.mean) ** 2 for gap in gaps)
        result.stderr = math.sqrt(squares / (len(gaps) - 1) / len(gaps))
    return result


def allow_for_each_other(differences: Iterable[Difference]) -> int:
    """Make them one family, whose intervals all hold in 95% of cases. Returns their number."""
    tested = [difference for difference in differences if difference.stderr is not None]
    for difference in tested:
        difference.comparisons = len(tested)
    return len(tested)

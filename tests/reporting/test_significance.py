"""The paired test against SciPy's, and its rate of false claims by simulation."""

import numpy as np
import pytest
from scipy import stats

from dgfreq.reporting.significance import allow_for_each_other, paired_test


def test_it_is_scipys_paired_test():
    for seeds in (3, 5, 20):
        ours, theirs = np.random.default_rng(seeds).normal(size=(2, seeds))
        expected, result = stats.ttest_rel(ours, theirs), paired_test(ours - theirs)
        assert result.p == pytest.approx(expected.pvalue)
        assert (result.low, result.high) == pytest.approx(expected.confidence_interval())
        assert allow_for_each_other([result, paired_test([1, 2, 4]), paired_test([1, 2])]) == 2
        assert result.adjusted_p == pytest.approx(min(1, 2 * expected.pvalue))
        assert (result.low, result.high) == pytest.approx(expected.confidence_interval(0.975))
    assert str(paired_test([5.0, 6.0])) == "+5.5 (too few seeds)"
    assert not paired_test([5.0, 6.0]).is_significant
    assert not paired_test([0.0, 0.0, 0.0]).is_significant


def share_with_a_claim(rows, deviation, correlation, gain=0, tables=2000):
    """Of tables with three seeds and four targets, whose baseline deviates by 2 points."""
    rng = np.random.default_rng(0)
    shared, apart = (rng.normal(size=(tables, 1 + rows, 3, targets)) for targets in (1, 4))
    noise = (correlation**0.5 * shared + (1 - correlation) ** 0.5 * apart).mean(3)
    claims = 0
    for table in (gain + deviation * noise[:, 1:] - 2 * noise[:, :1]).tolist():
        differences = list(map(paired_test, table))
        allow_for_each_other(differences)
        is_claimed = any(difference.is_significant for difference in differences)
        assert is_claimed == any(abs(gap.mean) > gap.margin for gap in differences)
        claims += is_claimed
    return claims / tables


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize(("deviation", "correlation"), [(2, 0), (10, 0), (2, 0.8), (10, 0.8)])
def test_false_claims_occur_in_one_table_of_twenty(rows, deviation, correlation):
    assert 0.035 < share_with_a_claim(rows, deviation, correlation) < 0.062


def test_a_large_gain_is_found():
    assert share_with_a_claim(1, 2, 0, gain=10, tables=200) > 0.95

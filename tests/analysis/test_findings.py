"""What a report claims, on measurements whose truth is known."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dgfreq.analysis import Measure
from dgfreq.analysis.findings import findings_from


def measured(rng, shares, seeds=3, targets=2, images=200, spread=0.03):
    """Each model's share lies around its algorithm's, and is counted on a sample of images."""
    rows = [
        {
            "dataset": "D",
            "algorithm": name,
            "_baseline": "ERM",
            "target": f"t{target}",
            "trial": seed,
        }
        | {"images": images, "value": rng.binomial(images, rng.normal(share, spread)) / images}
        for name, share in shares.items()
        for target in range(targets)
        for seed in range(seeds)
    ]
    return Measure("{model} scores {value}", pd.DataFrame(rows))


def claims(*measures):
    found = findings_from({"name": measures})
    return [own.text for own in found if "The difference is" in own.text]


def test_a_planted_difference_is_named_with_its_interval():
    measure = measured(np.random.default_rng(0), {"ERM": 0.28, "Twin": 0.28, "Mine": 0.64})
    (claim,) = claims(measure)
    assert claim.startswith("Mine scores 6") and "for ERM" in claim
    low, high = map(int, re.search(r"of \+(\d+) to \+(\d+)", claim).groups())
    assert low < 36 < high < low + 35


def test_the_interval_is_welchs_if_the_images_add_no_doubt():
    measure = measured(np.random.default_rng(1), {"ERM": 0.2, "Mine": 0.7}, 4, 1, 10**9)
    values = [own["value"] for _, own in measure.table.groupby("algorithm")]
    low, high = stats.ttest_ind(*values[::-1], equal_var=False).confidence_interval()
    assert f"{100 * low:+.0f} to {100 * high:+.0f}" in claims(measure)[0]


@pytest.mark.parametrize(("images", "spread"), [(20, 0.0), (10**5, 0.05)])
def test_sets_of_seeds_of_one_algorithm_seldom_differ(images, spread):
    rng, same = np.random.default_rng(0), dict.fromkeys(["ERM", "A", "B"], 0.5)
    reports = [[measured(rng, same, 3, 1, images, spread) for _ in range(2)] for _ in range(40)]
    assert sum(bool(claims(*measures)) for measures in reports) <= 3


def test_two_seeds_or_a_few_images_support_no_claim():
    rng, shares = np.random.default_rng(0), {"ERM": 0.2, "Mine": 0.8}
    assert not claims(few_seeds := measured(rng, shares, seeds=2))
    assert "needs 3 seeds" in findings_from({"name": [few_seeds]})[-1].text
    assert not claims(measured(rng, shares, seeds=10, targets=1, images=3, spread=0))

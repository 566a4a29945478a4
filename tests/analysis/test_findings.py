"""What a report claims, on simulated measurements whose truth is known."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dgfreq.analysis import Measure, rank_correlation
from dgfreq.analysis.catalogue import diagnostic_named
from dgfreq.analysis.comparisons import compare
from dgfreq.analysis.findings import best_methods, differences
from dgfreq.reporting.diagnostics import INDICATORS
from dgfreq.reporting.tables import Cell, Leaderboard, Row, Table


def measured(rng, shares, spreads=None, seeds=3, images=200):
    """A seed moves both of its targets alike, and each share is counted on a sample of images."""
    rows = []
    for name, share in shares.items():
        for seed, luck in enumerate(rng.normal(0, (spreads or {}).get(name, 0.02), seeds)):
            values = rng.binomial(images, np.clip(share + luck, 0, 1), 2) / images
            rows += [(name, f"t{target}", seed, value) for target, value in enumerate(values)]
    table = pd.DataFrame(rows, columns=["algorithm", "target", "trial", "value"])
    return Measure("{model} scores {value}", table.assign(_baseline="ERM", images=images), "Score")


def claims(*measures):
    return [text for text, _ in differences(compare(measures)) if "is clear:" in text]


def test_a_planted_difference_is_named_with_the_paired_interval_for_all_comparisons():
    measure = measured(np.random.default_rng(0), {"ERM": 0.28, "Twin": 0.28, "Mine": 0.64})
    (claim,) = claims(measure)
    seeds = 100 * measure.table.groupby(["algorithm", "trial"])["value"].mean()
    low, high = stats.ttest_rel(seeds["Mine"], seeds["ERM"]).confidence_interval(1 - 0.05 / 2)
    assert f"Mine scores {seeds['Mine'].mean():.1f}%, against {seeds['ERM'].mean():.1f}%" in claim
    assert f"{low:+.1f} to {high:+.1f}" in claim


@pytest.mark.slow
def test_false_claims_come_at_the_stated_rate_when_seeds_vary_unequally():
    """Reports of two measures and two methods. At 5%, 18 or more of 200 have a chance of 1%."""
    rng, same = np.random.default_rng(0), dict.fromkeys(["ERM", "A", "B"], 0.5)
    reports = (
        [measured(rng, same, {"A": 0.1, "B": 0.1}, images=5000) for _ in range(2)]
        for _ in range(200)
    )
    assert 3 < sum(bool(claims(*measures)) for measures in reports) < 18


def test_two_seeds_or_a_few_images_support_no_claim():
    rng, shares = np.random.default_rng(0), {"ERM": 0.2, "Mine": 0.8}
    assert claims(measured(rng, shares, seeds=10, images=20))
    for measure in (measured(rng, shares, seeds=2), measured(rng, shares, seeds=10, images=3)):
        assert not claims(measure)
        assert "No difference is claimed" in list(differences(compare([measure])))[-1].text


def test_a_method_is_compared_only_on_the_targets_that_both_have():
    measure = measured(np.random.default_rng(0), {"ERM": 0.3, "Twin": 0.3}, seeds=10)
    table = measure.table.assign(value=lambda rows: rows["value"] + 0.5 * (rows["target"] == "t1"))
    assert not claims(measure._replace(table=table.query("algorithm == 'ERM' or target == 't1'")))


def best(metric="accuracy", **seeds):
    rows = [Row(k, k, {"Avg": Cell.over(dict(enumerate(values)))}) for k, values in seeds.items()]
    table = Table("accuracy", "D", "", "", "", "", ["Avg"], rows, plotted=["Avg"], metric=metric)
    table.lower_is_better = metric == "nll"
    return next(best_methods(Leaderboard([table], []))).text


def test_the_best_method_is_clear_only_if_it_beats_every_other():
    erm, mine = [70, 71, 72], [80, 81.5, 82]
    assert "Mine scores best: 81.2%" in best(ERM=erm, Mine=mine)
    assert "over ERM is clear: +10.2" in best(ERM=erm, Mine=mine)
    assert "over Wild is not clear" in best(ERM=erm, Wild=[50, 85, 60], Mine=mine)
    assert "ERM scores best: 71.0 " in best("nll", ERM=erm, Mine=mine)
    assert "takes 3 seeds" in best(ERM=erm[:1], Mine=mine[:1])
    assert "nothing to be compared with" in best(ERM=erm)


@pytest.mark.slow
def test_a_best_method_among_equals_is_seldom_clear():
    draws = np.random.default_rng(0).normal(70, [[2], [10]], (2000, 2, 3))
    assert 70 < sum("is clear" in best(ERM=erm, Mine=mine) for erm, mine in draws) < 130


def test_a_correlation_is_named_only_if_it_is_not_just_the_targets_that_differ():
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product([list("ABC"), range(4), range(3)])
    table = index.to_frame(index=False, name=["algorithm", "target", "trial"])
    table = table.assign(clean_accuracy=0.9, chance=0.1, images=500)[1:]
    for name in (*INDICATORS, "target_accuracy"):
        table[name] = 0.2 * table["target"] + rng.normal(0, 0.01, len(table))

    def sentences(table):
        return [item for item in diagnostic_named("indicators").summary(table) if type(item) is str]

    assert sentences(table)[0].startswith("No measure")
    (found,) = sentences(table.assign(phase_reliance=1 - table["target_accuracy"]))
    assert found.startswith("Phase reliance goes with accuracy") and "ρ = -1.00" in found


@pytest.mark.slow
@pytest.mark.parametrize("models", [6, 12])
def test_four_correlations_together_are_seldom_clear_by_chance(models):
    pairs = np.random.default_rng(0).normal(size=(1000, 2, models))
    intervals = np.array([rank_correlation(x, y, 4)[1:] for x, y in pairs])
    assert np.mean(intervals.prod(1) > 0) <= 0.05 / 4

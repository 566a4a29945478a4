"""The sentences that open a report. None claims a difference that the evidence cannot support."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import pandas as pd
from scipy.special import ndtri, stdtrit

from dgfreq.analysis.base import Measure
from dgfreq.errors import counted
from dgfreq.reporting.page import Finding
from dgfreq.reporting.tables import MIN_PAIRS

_MOST_DIFFERENCES, _MOST_SENTENCES = 5, 3
_RISK = 0.05


class Estimate(NamedTuple):
    """A mean, and the parts of its variance, each with its degrees of freedom."""

    mean: float
    parts: list[tuple[float, float]]

    def margin(self, risk: float = _RISK) -> float:
        """Half of its interval, by Welch and Satterthwaite."""
        variance = sum(part for part, _ in self.parts)
        spread = sum(part**2 / freedom for part, freedom in self.parts)
        level = 1 - risk / 2
        return math.sqrt(variance) * (
            stdtrit(variance**2 / spread, level) if spread else ndtri(level)
        )


def _by_seed(table: pd.DataFrame) -> pd.DataFrame:
    """Each algorithm's value for each target and seed, and its variance from the images."""
    # As Agresti and Coull do, so that a share of 0 or 1 is not taken to be certain.
    tempered = (table["value"] * table["images"] + 2) / (table["images"] + 4)
    variance = table.get("variance", tempered * (1 - tempered)) / table["images"]
    table = table.assign(variance=variance, domain=table.get("domain", ""))
    keys = ["algorithm", "target", "trial"]
    domains = table.groupby([*keys, "domain"], sort=False)[["value", "variance"]].mean()
    seeds = domains.groupby(keys, sort=False)
    return seeds.mean().assign(variance=seeds["variance"].mean() / seeds.size()).reset_index()


def _estimate(seeds: pd.DataFrame) -> Estimate:
    """The mean over targets. Seeds may share their images, so they do not lessen that variance."""
    targets = [own for _, own in seeds.groupby("target")]
    parts = [(own["variance"].mean(), math.inf) for own in targets]
    parts += [(own["value"].var() / len(own), len(own) - 1) for own in targets if len(own) > 1]
    mean = sum(own["value"].mean() for own in targets) / len(targets)
    return Estimate(mean, [(variance / len(targets) ** 2, freedom) for variance, freedom in parts])


class _Comparison(NamedTuple):
    section: str
    sentence: str
    gap: Estimate


def _sentence(measure: Measure, model: str, value: float, several_datasets: bool) -> str:
    text = measure.phrase.format(model=model, value=f"{value:.0%}")
    if "own predictions" in set(measure.table.get("labels", ())):
        text += " (judged by its own clean predictions)"
    return f"{measure.table['dataset'].iloc[0]}: {text}" if several_datasets else text


def _fewest_seeds(measure: Measure) -> int:
    """A model that was given is the very thing in question, and not one draw of an algorithm."""
    return 1 if "labels" in measure.table else MIN_PAIRS


def _comparisons(section: str, measure: Measure, several: bool) -> Iterator[_Comparison]:
    rows = dict(list(_by_seed(measure.table).groupby("algorithm", sort=False)))
    baselines = dict(zip(measure.table["algorithm"], measure.table["_baseline"], strict=True))
    for model, own in rows.items():
        baseline = baselines[model] if baselines[model] in rows else next(iter(rows))
        seeds = (part["target"].value_counts() for part in (own, rows[baseline]))
        first, second = (set(count[count >= _fewest_seeds(measure)].index) for count in seeds)
        if model == baseline or not (targets := sorted(first & second)):
            continue
        ours, theirs = (_estimate(p[p["target"].isin(targets)]) for p in (own, rows[baseline]))
        text = f"{_sentence(measure, str(model), ours.mean, several)}, against {theirs.mean:.0%}"
        text += f" for {baseline}"
        if len(targets) < measure.table["target"].nunique():
            text += f" (on {', '.join(targets)})"
        yield _Comparison(
            section, text, Estimate(ours.mean - theirs.mean, ours.parts + theirs.parts)
        )


def _levels(section: str, measure: Measure, several: bool) -> Iterator[Finding]:
    """Each algorithm's own value, which claims nothing about the others."""
    for model, seeds in _by_seed(measure.table).groupby("algorithm", sort=False):
        value, fewest = _estimate(seeds), seeds["target"].value_counts().min()
        low, high = max(0, value.mean - value.margin()), min(1, value.mean + value.margin())
        basis = f"{counted(fewest, 'seed')} and the" if fewest > 1 else "only the"
        yield Finding(
            f"{_sentence(measure, str(model), value.mean, several)} (95% interval "
            f"{100 * low:.0f} to {high:.0%}, from {basis} sample of images).",
            section,
        )


def _verdict(clear: int, compared: int, example: Measure) -> str:
    causes = ["the seeds"] if _fewest_seeds(example) > 1 else []
    causes.append("the sample of images")
    if compared == 1:
        text = f"The difference from the baseline is {'clear' if clear else 'not clear'}"
    else:
        causes.append("the number of comparisons")
        text = f"{clear or 'None'} of {compared} comparisons of frequency bias"
        text += f" {'show' if clear > 1 else 'shows'} a difference from the baseline"
    allowed = " and ".join(filter(None, [", ".join(causes[:-1]), causes[-1]]))
    text += f" at 95% confidence, allowing for {allowed}."
    return text + (" The clearest are above." if clear > _MOST_DIFFERENCES else "")


def findings_from(summaries: Mapping[str, Sequence[Measure | str]]) -> list[Finding]:
    """Write the report's opening sentences, from the summaries by diagnostic."""
    items = [(name, item) for name, own in summaries.items() for item in own]
    measures = [
        (name, item) for name, item in items if isinstance(item, Measure) and len(item.table)
    ]
    several = len({measure.table["dataset"].iloc[0] for _, measure in measures}) > 1
    compared = [own for name, measure in measures for own in _comparisons(name, measure, several)]
    # The more is compared, the likelier some difference is by chance. Bonferroni allows for that.
    margins = [(own, own.gap.margin(_RISK / len(compared))) for own in compared]
    clear = [(own, margin) for own, margin in margins if abs(own.gap.mean) > margin]
    clear.sort(key=lambda pair: pair[1] - abs(pair[0].gap.mean))
    findings = [
        Finding(
            f"{own.sentence}. The difference is {100 * own.gap.mean:+.0f} points, with an interval "
            f"of {100 * (own.gap.mean - margin):+.0f} to {100 * (own.gap.mean + margin):+.0f}.",
            own.section,
        )
        for own, margin in clear[:_MOST_DIFFERENCES]
    ]
    if measures and not clear:
        findings += list(_levels(*measures[0], several))[:_MOST_DIFFERENCES]
    findings += [Finding(item, name) for name, item in items if isinstance(item, str)][
        :_MOST_SENTENCES
    ]
    if compared:
        findings.append(Finding(_verdict(len(clear), len(compared), measures[0][1])))
    elif any(measure.table["algorithm"].nunique() > 1 for _, measure in measures):
        findings.append(
            Finding(f"No difference is claimed, since that needs {MIN_PAIRS} seeds of each.")
        )
    return findings

"""Choosing the hyperparameters and the checkpoint that a cell reports."""

import functools
import json
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dgfreq.metrics import Metric, record_key
from dgfreq.protocols import Protocol, protocol_named
from dgfreq.reporting.entries import Entry, Held, Trial
from dgfreq.runs.collect import Run
from dgfreq.runs.folder import RunFolder, State
from dgfreq.runs.predictions import StoredPredictions, read_predictions

# From a source domain to the run that holds it out as well.
Partners = Callable[[int], Run | None]
# Below any score.
_UNSCORED = -1e30


class Pick(NamedTuple):
    """A run, the index of one of its evaluations, its score, and how many draws competed."""

    run: Run
    at: int
    score: float
    draws: int = 1

    @property
    def step(self) -> int:
        return int(self.run.results.steps[self.at])

    def accuracy(self, envs: Sequence[int]) -> float:
        """The mean over these domains."""
        return statistics.fmean(self.run.results.inside[self.at, env] for env in envs)

    def line(self) -> dict[str, Any]:
        """This evaluation's whole record. It is read again, since few of a sweep's are needed."""
        lines = RunFolder(self.run.path).results.read_bytes().splitlines()
        return json.loads(list(filter(bytes.strip, lines))[self.at % len(self.run.results.steps)])

    def value(self, metric: Metric, env: int) -> float:
        """A metric on a target, from the record or else the stored predictions. NaN if unknown."""
        record = self.run.record
        if record.acc_metric == metric.NAME:
            return float(self.run.results.inside[self.at, env])
        if record.format_version < 3:
            return math.nan
        value = self.line().get(record_key(f"env{env}_in", metric.NAME))
        if value is None and (stored := self.predictions()):
            return float(metric(stored.predictions[stored.envs == env]))
        return math.nan if value is None else value

    def predictions(self) -> StoredPredictions | None:
        """Those of this evaluation, if the run has kept them."""
        stored = read_predictions(self.run.path, self.checkpoint())
        return stored if stored and stored.step == self.step else None

    def checkpoint(self) -> str:
        """The name of the checkpoint that holds this model, if the run has kept it."""
        if self.step == saved_pick(self.run).step:
            return "selected"
        return "last" if self.step == self.run.results.steps[-1] else f"step{self.step}"


def _best(run: Run, scores: np.ndarray) -> Pick | None:
    ranked = np.fmax(scores, _UNSCORED).tolist()  # In place of NaN.
    at = protocol_named(run.spec.protocol).best_evaluation(ranked)
    return Pick(run, at, ranked[at]) if ranked[at] > _UNSCORED else None


def saved_pick(run: Run, last: bool = False) -> Pick:
    """The evaluation behind a run's selected checkpoint, or behind its `last`."""
    best = (
        None if last or run.record.single_source else _best(run, run.results.selecting.validation)
    )
    return best or Pick(run, -1, 0.0)


def _training_domain(run: Run, partners: Partners) -> Pick | None:
    return _best(run, run.results.selecting.validation)


def _leave_one_out(run: Run, partners: Partners) -> Pick | None:
    steps = run.results.steps
    others = [env for env in range(len(run.resolved.domains)) if env not in run.spec.test_envs]
    scores = np.full((len(steps), len(others)), np.nan)
    for column, other in enumerate(others):
        if not (partner := partners(other)):
            return None
        theirs = partner.results.selecting
        if theirs.steps.tobytes() == steps.tobytes():
            scores[:, column] = theirs.inside[:, other]
        else:
            _, here, there = np.intersect1d(steps, theirs.steps, return_indices=True)
            scores[here, column] = theirs.inside[there, other]
    return _best(run, scores.sum(1) / len(others))


def _oracle(run: Run, partners: Partners) -> Pick | None:
    last = run.results.selecting.outside[-1]
    score = statistics.fmean(last[env] for env in run.spec.test_envs)
    return Pick(run, -1, score) if score == score else None


def _last(run: Run, partners: Partners) -> Pick | None:
    score = run.results.selecting.validation[-1]
    # With no validation data there is nothing to search on, so the first draw is reported.
    return Pick(run, -1, score if score == score else _UNSCORED * (1 + run.spec.hparams_seed))


def _partner(entry: Entry, trial: Trial, env: int, draw: int, other: int) -> Run | None:
    return entry.index.get((trial, (min(env, other), max(env, other))), {}).get(draw)


@dataclass(frozen=True)
class SelectionRule:
    """A way to choose a draw and a checkpoint.

    Attributes:
        within_run: a run's best evaluation, with the score by which the draws are compared.
        needs_pairs: it also needs the runs that hold out the target together with each source.
    """

    name: str
    title: str
    within_run: Callable[[Run, Partners], Pick | None]
    needs_pairs: bool = False

    def __str__(self) -> str:
        return self.title

    def choose(self, entry: Entry, held: Held) -> dict[Trial, Pick]:
        """The choice among the runs that hold out `held`, in each trial that has one."""
        diverged = [run.spec for run in entry.missing if run.state is State.DIVERGED]
        chosen = {}
        for trial in sorted(trial for trial, other in entry.index if other == held):
            draws, picks = entry.index[trial, held], {}
            # Among equal scores DomainBed takes the last draw.
            for draw in sorted(draws, reverse=True):
                partners = functools.partial(_partner, entry, trial, held[0], draw)
                if pick := self.within_run(draws[draw], partners):
                    picks[draw] = pick
            if picks:
                best = max(picks.values(), key=lambda pick: pick.score)
                # A draw that diverged was tried, and lost. Without a score, none was compared.
                lost = (s for s in diverged if (s.trial_seed, s.test_envs) == (trial[0], held))
                tried = picks.keys() | {spec.hparams_seed for spec in lost}
                # An average is one run, which says how many draws went into it.
                count = max(len(tried), best.run.record.draws)
                chosen[trial] = best._replace(draws=count if best.score > _UNSCORED else 1)
        return chosen


RULES = {
    rule.name: rule
    for rule in (
        SelectionRule("training_domain", "training-domain validation", _training_domain),
        SelectionRule("leave_one_out", "leave-one-domain-out validation", _leave_one_out, True),
        SelectionRule(
            "oracle", "test-domain validation (oracle: not a generalization result)", _oracle
        ),
        SelectionRule("last", "last checkpoint", _last),
    )
}


def needs_pairs(protocol: Protocol) -> bool:
    return any(RULES[name].needs_pairs for name in protocol.rules)


def allowed_rules(run: Run) -> list[SelectionRule]:
    """The rules that make sense for this run's table, the usual one first."""
    protocol = protocol_named(run.spec.protocol)
    rules = [RULES[name] for name in (["last"] if run.record.single_source else protocol.rules)]
    if run.record.val_envs or protocol.data_gives_roles:
        title = "the validation domains" if run.record.val_envs else "the validation images"
        first = replace(rules[0], title=title)
        return [first, *(rule for rule in rules[1:] if not rule.needs_pairs)]
    return rules

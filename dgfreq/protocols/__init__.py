"""Protocols: what is the same for all algorithms in a comparison. See docs/protocols.md."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dgfreq.errors import UserError, suggest
from dgfreq.hparams import Fixed, Space
from dgfreq.protocols.common import COMMON
from dgfreq.protocols.recipes import (
    RECIPES,
    Defaults,
    domainbed_defaults,
    given_defaults,
    paper_defaults,
    swad_defaults,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Protocol:
    """Other code asks these attributes, and never compares a protocol's name.

    Attributes:
        holdout_fraction: the share of a domain that a seeded split keeps for validation.
        official_splits: a dataset's own validation split is used, where it has one.
        tests_whole_target: the target domain is not split.
        validates_single_source: single-source data has a validation split without being asked.
        by_epochs: batches come from the pooled sources without replacement, and an evaluation
            follows each epoch. Otherwise each source gives a batch, drawn with replacement.
        trial_seeds_training: `--trial_seed` also seeds the weights and the batches.
        pooled_validation: every validation image counts equally, instead of every domain.
        last_wins_tie: of equally good checkpoints the last is selected, instead of the first.
        rules: the selection rules that its runs allow, the usual one first.
        n_hparams: the draws of a sweep's random search, unless it says otherwise.
        skips_small_dropout: DomainBed's two small networks get no dropout, as they get none there.
        defaults: from a `Dataset` and a recipe's name to the search and the default values.
        evaluates_often: every run is evaluated as often as one with SWAD.
        data_gives_roles: no domain is held out. The data's splits say what trains, validates and
            tests, and a run reports on all test images together.
        steps: the length of a run, for datasets on which it is not their own.
    """

    name: str
    holdout_fraction: float
    official_splits: bool
    tests_whole_target: bool
    validates_single_source: bool
    by_epochs: bool
    trial_seeds_training: bool
    pooled_validation: bool
    last_wins_tie: bool
    rules: tuple[str, ...]
    n_hparams: int
    skips_small_dropout: bool
    defaults: Callable[[Any, str], Defaults]
    evaluates_often: bool = False
    data_gives_roles: bool = False
    steps: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def env_names(self, dataset: Any) -> list[str]:
        """What `test_envs` and a record's keys count."""
        return ["test", "train"] if self.data_gives_roles else dataset.domain_names()

    def best_evaluation(self, scores: Sequence[float]) -> int:
        """The index of the highest score."""
        if self.last_wins_tie:
            return len(scores) - 1 - scores[::-1].index(max(scores))
        return scores.index(max(scores))

    def space(self, dataset: Any, recipe: Any = None) -> Space:
        """The common hyperparameters and a `Dataset`'s own, with this protocol's defaults."""
        usual = dataset.RECIPE or dataset.family
        choice = Fixed(default=usual, allowed=tuple(RECIPES), doc="The source of these defaults.")
        search, defaults = self.defaults(dataset, choice.check("recipe", recipe or usual))
        space = COMMON | search
        for name, value in defaults.items():
            space[name] = dataclasses.replace(space[name], default=value)
        select_by = Fixed(default=dataset.metric, doc="The metric by which validation selects.")
        return space | {"recipe": choice, "select_by": select_by} | dataset.space()


DOMAINBED = Protocol(
    name="domainbed",
    holdout_fraction=0.2,
    official_splits=False,
    tests_whole_target=False,
    validates_single_source=True,
    by_epochs=False,
    trial_seeds_training=False,
    pooled_validation=False,
    last_wins_tie=False,
    rules=("training_domain", "leave_one_out", "oracle", "last"),
    n_hparams=20,
    skips_small_dropout=True,
    defaults=domainbed_defaults,
)
PAPER = Protocol(
    name="paper",
    holdout_fraction=0.1,
    official_splits=True,
    tests_whole_target=True,
    validates_single_source=False,
    by_epochs=True,
    # With an official split, nothing else would tell two trials apart.
    trial_seeds_training=True,
    pooled_validation=True,
    last_wins_tie=True,
    rules=("training_domain", "last"),
    n_hparams=1,
    skips_small_dropout=False,
    defaults=paper_defaults,
)
SWAD = dataclasses.replace(
    DOMAINBED,
    name="swad",
    rules=("training_domain", "oracle", "last"),
    n_hparams=19,  # The defaults, and the 18 points of the grid.
    defaults=swad_defaults,
    evaluates_often=True,
    steps={"DomainNet": 15001},
)
GIVEN = dataclasses.replace(
    PAPER,
    name="given",
    validates_single_source=True,
    by_epochs=False,
    last_wins_tie=False,
    defaults=given_defaults,
    data_gives_roles=True,
)
PROTOCOLS = {protocol.name: protocol for protocol in (DOMAINBED, PAPER, SWAD, GIVEN)}


def protocol_named(name: str) -> Protocol:
    if name not in PROTOCOLS:
        raise UserError(f"Unknown protocol {name!r}. {suggest(name, PROTOCOLS)}")
    return PROTOCOLS[name]

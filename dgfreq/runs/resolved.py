"""The one description of a run, and the ids by which everything else compares runs."""

import functools
from collections.abc import Collection
from typing import Any, Self

import msgspec

from dgfreq.files import digest
from dgfreq.runs.record import FORMAT_VERSION, NEUTRAL
from dgfreq.spec import RunSpec, canonical

encode = msgspec.json.Encoder(order="sorted").encode
# What follows from a hyperparameter unless it is set too, and so varies where that is searched.
_FOLLOWING = {
    "backbone": ("pretrained", "normalization", "freeze_bn", "resnet_dropout"),
    "pretrained": ("weights", "normalization", "freeze_bn"),
    "lr_schedule": ("lr_drops",),
    "shared_start": ("probe_start",),
    "swad": ("checkpoint_freq",),
}


@functools.lru_cache(4096)
def _id_of(text: bytes) -> str:
    """A hash of some JSON, in which 1.0 is 1. All runs of a row ask for the same one."""
    return digest(canonical(msgspec.json.decode(text)))


class ResolvedRun(msgspec.Struct, frozen=True, dict=True, kw_only=True, omit_defaults=True):
    """All that decides a run's result. It holds no path.

    Attributes:
        spec: the run as it was asked for.
        hparams: every value, whether set, drawn or left at its default.
        searched: the hyperparameters that are left to the random search. In draw 0, which takes
            the defaults, it is all that can be searched and have their default.
        evaluate_every: the steps between evaluations. None means after each epoch.
        weights: the pretrained weights that it starts from.
        precision: "auto" only until a sweep's first job has seen its GPU.
        code: a version for each piece of code that takes part, such as the method.
        derived_from: for a run that is made from others, such as an average, their folders' names.
        trainer: "dgfreq" or "DomainBed".
        provisional: an older format stored only the command, so most values are still unknown.
    """

    spec: RunSpec
    hparams: dict[str, Any] = {}
    searched: tuple[str, ...] = ()
    steps: int | None = None
    evaluate_every: int | None = None
    weights: str | None = None
    precision: str = "auto"
    dataset_fingerprint: str = ""
    split: str = ""
    domains: tuple[str, ...] = ()
    code: dict[str, str] = {}
    derived_from: tuple[str, ...] = ()
    trainer: str = "dgfreq"
    provisional: bool = False

    def replace(self, **fields: Any) -> Self:
        return msgspec.structs.replace(self, **fields)

    def settings(self, without: Collection[str] = ()) -> dict[str, Any]:
        """How it trains, in a form that does not depend on how that was spelt."""
        settings = {k: v for k, v in self.hparams.items() if k not in NEUTRAL or v != NEUTRAL[k]}
        settings.pop("recipe", None)  # It only supplies defaults, which are all there.
        if "backbone" in settings and "backbone" not in without:
            # A user's weights are called "<architecture>@<hash>", and their place does not count.
            architecture, is_users, _ = (self.weights or "").partition("@")
            name = architecture if is_users else settings["backbone"]
            settings["backbone"] = name.partition(".")[0]
            settings["weights"] = self.weights
        # A run by epochs has a number of steps that depends on its target domain.
        steps = None if settings.get("epochs") and not self.spec.steps else self.steps
        every = self.evaluate_every
        if every and steps:  # The last step is always evaluated.
            every = min(every, max(1, steps - 1))
        settings.update(
            steps=steps, checkpoint_freq=every, precision=self.precision, trainer=self.trainer
        )
        if self.spec.choice:
            settings["choice"] = self.spec.choice
        asked = {*self.spec.hparams, "checkpoint_freq" if self.spec.checkpoint_freq else ""}
        following = {other for name in without for other in _FOLLOWING.get(name, ())} - asked
        for name in (*without, *following):
            settings.pop(name, None)
        return settings

    def identity(self) -> dict[str, Any]:
        """What `run_id` is a hash of."""
        spec = self.spec
        return self.settings() | {
            "dataset": spec.dataset,
            "the data": self.dataset_fingerprint,
            "the split": self.split,
            "protocol": spec.protocol,
            "algorithm": spec.algorithm,
            "the code": self.code,
            "test_envs": list(spec.test_envs),
            "hparams_seed": spec.hparams_seed,
            "the search": self.searched if spec.hparams_seed else (),
            "trial_seed": spec.trial_seed,
            "seed": spec.seed,
            "the members": sorted(self.derived_from),
        }

    @functools.cached_property
    def run_id(self) -> str:
        """Equal for two runs if they are the same experiment."""
        return digest(canonical(self.identity()))

    @functools.cached_property
    def row_id(self) -> str:
        """Equal for two runs if they differ in nothing but seeds, draws and held-out domains."""
        return self.row_id_in_search(self.searched if self.spec.hparams_seed else ())

    def row_id_in_search(self, searched: tuple[str, ...]) -> str:
        """The id of the row that searches these values, and has this run's others.

        Draw 0 draws nothing, so one run serves every search that starts from its values.
        """
        spec = self.spec
        data = spec.dataset, spec.protocol, self.split, self.dataset_fingerprint
        fixed = self.settings(without=(*searched, *spec.by_target))
        code = {piece: version for piece, version in self.code.items() if piece not in searched}
        return _id_of(encode((data, spec.algorithm, code, searched, fixed)))


class RunInfo(ResolvedRun, frozen=False, kw_only=True):  # type: ignore[misc]
    """`run.json`: a run that has started, and how it was started.

    Attributes:
        source: the versions of `code`'s pieces as they were on disk at the latest start.
        libraries: likewise the versions of dgfreq and of the libraries that compute.
        compiled: whether its steps are, which it keeps unless `--compile` is on or off.

    The others are as in `Record`.
    """

    format_version: int
    data_dir: str | None = None
    threads: int = 1
    source: dict[str, str] = {}
    reads: dict[str, str] = {}
    vouched: bool = False
    resumed_from: tuple[str, ...] = ()
    libraries: dict[str, str] = {}
    compiled: bool = False
    fallback: str = ""

    @classmethod
    def of(cls, run: ResolvedRun, **fields: Any) -> "RunInfo":
        return cls(**msgspec.structs.asdict(run), **fields, format_version=FORMAT_VERSION)

    def resolved(self) -> ResolvedRun:
        return ResolvedRun(**{name: getattr(self, name) for name in ResolvedRun.__struct_fields__})

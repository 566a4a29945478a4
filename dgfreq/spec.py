"""What is asked of a run (`RunSpec`), and where it happens (`Site`)."""

import functools
import json
import os
from collections.abc import Sequence
from typing import Any

import msgspec

from dgfreq.errors import UserError
from dgfreq.protocols import protocol_named

PRECISIONS = ("auto", "fp32", "bf16")


class RunSpec(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A run as it was asked for, without any path. None means the protocol's choice.

    Attributes:
        val_envs: the domains that select, and never train.
        row_name: what its sweep file calls its row. It is no part of the experiment.
        by_target: those of `hparams` for which each target has its own value.
        searched: those of `hparams` that a `[search]` has given it. Nothing else is then drawn.
        choice: a digest of all targets' values, or "search". Runs share a row only if they agree.
    """

    dataset: str
    algorithm: str
    test_envs: tuple[int, ...]
    protocol: str
    hparams: dict[str, Any] = {}
    hparams_seed: int = 0
    trial_seed: int = 0
    seed: int = 0
    steps: int | None = None
    checkpoint_freq: int | None = None
    holdout_fraction: float | None = None
    precision: str = "auto"
    save_model_every_checkpoint: bool = False
    skip_model_save: bool = False
    gradient_probe: int = 0
    row_name: str = ""
    by_target: tuple[str, ...] = ()
    searched: tuple[str, ...] = ()
    choice: str = ""
    val_envs: tuple[int, ...] = ()

    def __str__(self) -> str:
        return (
            f"{self.algorithm} on {self.dataset}, test_envs {list(self.test_envs)}, "
            f"hparams_seed {self.hparams_seed}, trial_seed {self.trial_seed}"
        )

    def row_hparams(self) -> dict[str, Any]:
        """The hyperparameters that it shares with the other runs of its row."""
        return {k: v for k, v in self.hparams.items() if k not in self.by_target + self.searched}

    def check(self) -> None:
        """Refuse values that are wrong whatever the dataset and the algorithm."""
        least = {"steps": 1, "checkpoint_freq": 1, "hparams_seed": 0, "trial_seed": 0, "seed": 0}
        for name, low in (least | {"gradient_probe": 0}).items():
            value = getattr(self, name)
            if value is not None and not low <= value < 2**32:
                raise UserError(f"--{name} must be from {low} to {2**32 - 1}, not {value}.")
        if self.holdout_fraction is not None and not 0 < self.holdout_fraction < 1:
            raise UserError(
                f"--holdout_fraction must lie between 0 and 1, not {self.holdout_fraction}."
            )
        names_domains = self.val_envs or self.test_envs != (0,)
        if protocol_named(self.protocol).data_gives_roles and names_domains:
            raise UserError(
                f"Under the {self.protocol} protocol the data says what validates and what is "
                "tested. Leave out --test_envs and --val_envs."
            )
        if self.precision not in PRECISIONS:
            raise UserError(f"--precision must be one of {PRECISIONS}, not {self.precision!r}.")
        if self.skip_model_save and self.save_model_every_checkpoint:
            raise UserError("Give --skip_model_save or --save_model_every_checkpoint, not both.")


class Site(msgspec.Struct, frozen=True):
    """Settings that may change between two starts of one run."""

    data_dir: str | None = None
    device: str = "auto"
    plugins: tuple[str, ...] = ()
    allow_partial_data: bool = False
    save_interval: float = 300.0
    compile: str = "auto"
    tensorboard: bool = False

    @property
    def has_table(self) -> bool:
        """Whether `data_dir` is a user's table or its description, which only `Folder` reads."""
        return os.path.isfile(self.data_dir or "")


def target_name(domains: Sequence[str], held: Sequence[int]) -> str:
    """What tables and sweep files call some held-out domains, such as "A" or "C+P+S"."""
    return "+".join(domains[env] for env in sorted(held))


@functools.cache
def overrides_in(text: str | None) -> dict[str, Any]:
    """The meaning of a record's `args.hparams`. The result is shared, and must not be changed."""
    try:
        value = json.loads(text or "{}")
    except json.JSONDecodeError:
        value = None
    return canonical(value) if isinstance(value, dict) else {"hparams": text}


def canonical(value: Any) -> Any:
    """Overrides with 1.0 written as 1, so that both spellings name the same run."""
    if isinstance(value, dict):
        return {key: canonical(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value

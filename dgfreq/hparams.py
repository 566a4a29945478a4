"""Declared hyperparameters: their defaults, valid values and random search."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from dgfreq.errors import UserError, suggest


def seed_hash(*values: Any) -> int:
    """DomainBed's seed derivation. It hashes `str(values)`, so pass plain Python values."""
    return int(hashlib.md5(str(values).encode(), usedforsecurity=False).hexdigest(), 16) % 2**31


@dataclass(frozen=True, kw_only=True)
class HParam:
    """A hyperparameter. Its type is that of its default.

    Attributes:
        defaults: other defaults, by dataset name or family ("photos", "digits", "cifar").
        limits: the valid range of a number or of a list's items, ends included.
        positive: whether 0 is refused.
        allowed: the valid values, if there are only a few.
    """

    default: Any
    doc: str = ""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    limits: tuple[float, float] = (0, math.inf)
    positive: bool = False
    allowed: Sequence[Any] = ()

    def default_for(self, tags: Sequence[str]) -> Any:
        return next((self.defaults[tag] for tag in tags if tag in self.defaults), self.default)

    def draw(self, rng: Any, default: Any) -> Any:
        """A value for random search, from a NumPy `RandomState`."""
        return default

    def search(self) -> str:
        """The search distribution, for the catalogue."""
        return ""

    def check(self, name: str, value: Any) -> Any:
        """`value` as the declared type, or a UserError."""
        kind = type(self.default)
        if kind is list and isinstance(value, list | tuple):
            example = next(filter(None, (self.default, *self.defaults.values())), [0.0])
            item = HParam(default=example[0], limits=self.limits)
            value = [item.check(name, entry) for entry in value]
        if type(value) in (int, float):
            if not math.isfinite(value):
                raise UserError(f"The hyperparameter {name} must be finite, not {value}.")
            if kind is float or (kind is int and value == int(value)):
                value = kind(value)
        if type(value) is not kind:
            wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
            raise UserError(
                f"The hyperparameter {name} must be {wanted.get(kind, 'a list')}, not {value!r}."
            )
        if self.allowed and value not in self.allowed:
            hint = suggest(str(value), map(str, self.allowed))
            raise UserError(f"The hyperparameter {name} cannot be {value!r}. {hint}")
        low, high = self.limits
        if kind in (int, float) and (not low <= value <= high or (self.positive and value == 0)):
            span = "above 0" if self.positive else f"at least {low:g}"
            span += f" and at most {high:g}" if high < math.inf else ""
            raise UserError(f"The hyperparameter {name} must be {span}, not {value}.")
        return value


class Fixed(HParam):
    """Keeps its default in random search."""


@dataclass(frozen=True)
class Uniform(HParam):
    """Searched uniformly between `low` and `high`."""

    low: float
    high: float

    def draw(self, rng: Any, default: Any) -> Any:
        return float(rng.uniform(self.low, self.high))

    def search(self) -> str:
        return f"U({self.low:g}, {self.high:g})"


@dataclass(frozen=True)
class LogUniform(HParam):
    """Searched as `base ** U(low, high)`, rounded down if the default is an integer."""

    low: float
    high: float
    _: KW_ONLY
    base: int = 10

    def draw(self, rng: Any, default: Any) -> Any:
        return type(self.default)(self.base ** rng.uniform(self.low, self.high))

    def search(self) -> str:
        return f"{self.base}^U({self.low:g}, {self.high:g})"


@dataclass(frozen=True)
class Choice(HParam):
    """Searched among `options`."""

    options: Sequence[Any]

    def draw(self, rng: Any, default: Any) -> Any:
        return self.options[rng.choice(len(self.options))]

    def search(self) -> str:
        return ", ".join(map(str, self.options))


@dataclass(frozen=True)
class GridAxis(Choice):
    """One axis of a grid that the draws go through in turn. It moves on every `stride` draws."""

    stride: int

    def at(self, draw: int) -> Any:
        return self.options[(draw - 1) // self.stride % len(self.options)]


Space = dict[str, HParam]


def resolve(
    space: Space,
    overrides: Mapping[str, Any],
    tags: Sequence[str] = (),
    hparams_seed: int = 0,
    trial_seed: int = 0,
) -> dict[str, Any]:
    """Every value of `space`: defaults for seed 0, else draws as in DomainBed; then overrides."""
    for name in overrides:
        if name not in space:
            raise UserError(f"Unknown hyperparameter {name!r}. {suggest(name, space)}")
    values = {}
    for name, declared in space.items():
        value = declared.default_for(tags)
        if name in overrides:
            value = declared.check(name, overrides[name])
        elif hparams_seed and isinstance(declared, GridAxis):
            value = declared.at(hparams_seed)
        elif hparams_seed and not isinstance(declared, Fixed):
            from numpy.random import RandomState

            # A seed per name: adding a hyperparameter leaves the other draws as they were.
            rng = RandomState(seed_hash(seed_hash(hparams_seed, trial_seed), name))
            value = declared.draw(rng, value)
        values[name] = value
    return values


def left_to_search(
    space: Space,
    overrides: Mapping[str, Any],
    values: Mapping[str, Any],
    tags: Sequence[str],
    hparams_seed: int,
) -> set[str]:
    """The names among the resolved `values` that a random search would draw."""
    searchable = {name for name, declared in space.items() if not isinstance(declared, Fixed)}
    # Draw 0 takes the defaults, so spelling one out changes nothing there.
    at_default = {name for name in searchable if values[name] == space[name].default_for(tags)}
    return searchable - overrides.keys() | (set() if hparams_seed else at_default)

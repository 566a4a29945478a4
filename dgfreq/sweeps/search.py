"""A sweep file's `[search]`: the values among which one row chooses. See docs/sweeps.md."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping
from typing import Any

from dgfreq.errors import UserError
from dgfreq.hparams import Space, seed_hash
from dgfreq.spec import canonical
from dgfreq.sweeps.config import is_range


def _draw(name: str, values: Any, is_whole: bool, number: int) -> Any:
    """Each name has its own seed, so that searching one more leaves the others' draws."""
    rng = random.Random(seed_hash(number, name))
    if not is_range(values):
        return rng.choice(values)
    ((kind, ends),) = values.items()
    least = 0 if kind == "log_uniform" else -math.inf
    are_numbers = isinstance(ends, list) and all(type(end) in (int, float) for end in ends)
    if not (are_numbers and len(ends) == 2 and least < ends[0] < ends[1] < math.inf):
        above = ", both above 0" if least == 0 else ""
        raise UserError(f"The search's {name} needs {kind} = [low, high]{above}, not {ends}.")
    share, (low, high) = rng.random(), ends
    value = low * (high / low) ** share if least == 0 else low + (high - low) * share
    return round(value) if is_whole else value


def _points(search: Mapping[str, Any], space: Space, draws: range) -> Iterator[Any]:
    if not any(map(is_range, search.values())):
        yield from itertools.product(*search.values())
        return
    whole = {name for name, declared in space.items() if type(declared.default) is int}
    for number in draws:
        yield [_draw(name, values, name in whole, number) for name, values in search.items()]


def candidates(search: Mapping[str, Any], space: Space, draws: range) -> dict[int, dict[str, Any]]:
    """The values to try, by `hparams_seed`.

    That is a hash of the values, so a search that is widened keeps the runs that it has.
    """
    if "select_by" in search:
        raise UserError("select_by cannot be searched, since it is what compares the values.")
    points = _points(search, space, draws)
    values = (canonical(dict(zip(search, point, strict=True))) for point in points)
    return {1 + seed_hash(one): one for one in values}

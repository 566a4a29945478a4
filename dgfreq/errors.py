"""The errors that commands report as one message, without a traceback."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from typing import Any


class UserError(Exception):
    """A mistake in the command or its inputs. The message names the cause and the remedy."""


class DatasetError(UserError):
    """The data is missing, damaged or not what its name promises."""


class DamagedFile(UserError):
    """One of our own files cannot be read."""


class Diverged(UserError):
    """The loss or the weights stopped being finite."""


class Busy(UserError):
    """Another process is working in the folder."""


class Restart(UserError):
    """The run can go on from its last save, but not in this process."""


class Interrupted(Exception):
    """A run was asked to stop, and has saved its state."""


def library(name: str, extra: str, needed_by: str) -> Any:
    """An optional library, or an error with the command that installs it."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UserError(
            f'{needed_by} needs {name}. In dgfreq\'s folder, run: pip install ".[{extra}]"'
        ) from None


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    by_case = {option.lower(): option for option in known}
    if nearest := difflib.get_close_matches(name.lower(), by_case, n=1):
        return f"Did you mean {by_case[nearest[0]]!r}?"
    return f"Choose from: {', '.join(sorted(by_case.values()))}."


def counted(number: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{number} {noun if number == 1 else plural}"


def in_units(size: float) -> str:
    """A number of bytes, such as "1.5 GB"."""
    power = sum(size >= 1024**n for n in (1, 2, 3, 4))
    return f"{size / 1024**power:.1f} {'BKMGT'[power]}B" if power else f"{size:.0f} B"


def listing(items: Sequence[object], limit: int = 20) -> str:
    """Indented lines for the first `limit` items, and a count of the rest."""
    lines = [f"\n  {item}" for item in items[:limit]]
    if len(items) > limit:
        lines.append(f"\n  ... and {len(items) - limit} more")
    return "".join(lines)

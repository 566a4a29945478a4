"""Naming each row by what sets it apart, and the table by what all rows share."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dgfreq.protocols.common import COMMON
from dgfreq.reporting.entries import ALWAYS_NAMED, Entry
from dgfreq.runs.resolved import encode

SEARCHED = "searched"
# The commands that make a row from another, and leave a setting of their name.
DERIVING = ("average", "adapt")
# The settings that papers write after a method's name.
_ADDITIONS = {
    ("swad", True): "SWAD",
    ("sma", True): "SMA",
    ("average", "weights"): "weight average",
    ("average", "greedy"): "greedy average",
    ("average", "ensemble"): "ensemble",
    ("adapt", "adabn"): "AdaBN",
    ("adapt", "tent"): "Tent",
    ("adapt", "t3a"): "T3A",
}


def show(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def rounded(value: Any) -> Any:
    """A drawn number has 17 digits, of which three tell."""
    return float(f"{value:.3g}") if isinstance(value, float) and len(repr(value)) > 10 else value


def describe(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={show(value)}" for name, value in settings.items())


def code_settings(entry: Entry) -> dict[str, str]:
    """The versions of a row's code under the names that a label gives them, with short hashes."""
    names = {piece: f"{piece} code" for piece in entry.code} | {entry.algorithm: "code"}
    return {
        names[piece]: re.sub(r"\b([0-9a-f]{8})[0-9a-f]+\b", r"\1", version)
        for piece, version in sorted(entry.code.items())
    }


def value_of(entry: Entry, name: str) -> Any:
    """A setting or a piece of code, as a label would name it. None if the row has no such thing."""
    known = code_settings(entry) | entry.settings
    return known.get(name, SEARCHED if name in entry.searched else None)


def additions(entry: Entry) -> dict[str, str]:
    settings = entry.settings
    names = (name for name in ("swad", "sma", *DERIVING) if settings.get(name))
    return {name: _ADDITIONS.get((name, settings[name]), show(settings[name])) for name in names}


def title_of(entry: Entry, by_name: bool = True) -> str:
    """A row's title, such as "ERM + SWAD". A sweep file's name replaces all but a derived part."""
    words = additions(entry)
    if entry.name and by_name:
        return " + ".join([entry.name, *(v for k, v in words.items() if k in DERIVING)])
    return " + ".join([entry.algorithm, *words.values()])


def _in_order(names: Iterable[str]) -> list[str]:
    """The user's own choices first."""
    names = set(names)
    return sorted(names.difference(ALWAYS_NAMED)) + [n for n in ALWAYS_NAMED if n in names]


def _shared(entries: Sequence[Entry]) -> dict[str, Any]:
    """The settings in which the current rows agree, as far as their methods have them."""
    known = [entry for entry in entries if not entry.is_provisional] or entries
    known = [entry for entry in known if not entry.superseded] or known
    shared = {}
    for name in _in_order(name for entry in known for name in entry.named):
        methods = {entry.algorithm for entry in known if value_of(entry, name) is not None}
        # In DomainBed's records, a missing value may only be unrecorded.
        is_common = name in (*COMMON, *ALWAYS_NAMED) or any(e.by_domainbed for e in known)
        values = [e.settings.get(name) for e in known if is_common or e.algorithm in methods]
        if values and values[0] is not None and values.count(values[0]) == len(values):
            shared[name] = values[0]
    return shared


def _unshared(entry: Entry, shared: Mapping[str, Any]) -> dict[str, Any]:
    values = {name: entry.settings.get(name) for name in _in_order({*entry.named, *shared})}
    named = {k: v for k, v in values.items() if v is not None and shared.get(k) != v}
    for name in additions(entry):
        named.pop(name, None)
    if named.get("trainer") == "dgfreq":
        del named["trainer"]
    if "backbone" in named and str(named.get("weights")).startswith(str(named["backbone"])):
        del named["backbone"]
    return named


def _name_code(named: dict[Entry, dict[str, Any]]) -> None:
    """Name the code in which two rows of one algorithm differ, unless "superseded" says it."""
    versions = defaultdict(set)
    for entry in named:
        for name, version in code_settings(entry).items():
            versions[entry.algorithm, entry.superseded, name].add(version)
    for entry, settings in named.items():
        for name, version in code_settings(entry).items():
            if len(versions[entry.algorithm, entry.superseded, name]) > 1:
                settings[name] = version


def _tell_apart(alike: Sequence[Entry], named: dict[Entry, dict[str, Any]]) -> None:
    """Add as few settings as will do to the labels of rows that would have the same."""
    names = {
        name
        for entry in alike
        for name in (*entry.settings, *entry.searched, *code_settings(entry))
    }
    # A value says more than the word "searched", and that says more than a `choice`.
    order = sorted(names, key=lambda k: (k == "choice", any(k in e.searched for e in alike), k))
    seen = dict.fromkeys(alike, b"")
    for name in order:
        with_it = {entry: seen[entry] + encode([value_of(entry, name)]) for entry in alike}
        if len(set(with_it.values())) > len(set(seen.values())):
            seen = with_it
            for entry in alike:
                if (value := value_of(entry, name)) is not None:
                    named[entry][name] = value


def _label(entry: Entry, named: Mapping[str, Any], number: int = 0) -> str:
    words = [describe(named)] if named else []
    if entry.repeat:
        words.append(f"repeat {entry.repeat}")
    if number:
        words.append(f"row {number}")
    if entry.superseded:
        words.append("superseded")
    return f"{title_of(entry)} ({', '.join(words)})" if words else title_of(entry)


def definition(entry: Entry) -> str:
    """What a row that its sweep file has named would be called otherwise."""
    settings = f" ({describe(entry.shown)})" if entry.shown else ""
    return f"{entry.label} is {title_of(entry, by_name=False)}{settings}."


def label_rows(entries: Sequence[Entry]) -> dict[str, Any]:
    """Give each row a label of its own. Returns the settings that they all share."""
    shared = _shared(entries)
    named = {entry: _unshared(entry, shared) for entry in entries}
    _name_code(named)
    for entry in entries:
        entry.shown = named[entry]
        if entry.name:
            named[entry] = {}
            # Its definition also has the settings that only its method has.
            of_method = {k for k in entry.overrides if any(k not in e.settings for e in entries)}
            entry.shown |= {k: entry.settings[k] for k in sorted(of_method & shared.keys())}
    by_label = defaultdict(list)
    for entry in entries:
        if not entry.is_provisional:
            by_label[_label(entry, named[entry])].append(entry)
    for alike in by_label.values():
        if len(alike) > 1:
            _tell_apart(alike, named)
    used: Counter[str] = Counter()
    for entry in entries:
        plain = _label(entry, named[entry])
        used[plain] += 1
        entry.label = plain if used[plain] == 1 else _label(entry, named[entry], used[plain])
    return shared

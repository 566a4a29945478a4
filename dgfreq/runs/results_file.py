"""Reading one `results.jsonl`."""

import functools
import json
import operator
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from dgfreq.runs.folder import check_version
from dgfreq.runs.migrate import upgrade_record
from dgfreq.runs.record import Args, Record

_NOT_FINITE = re.compile(rb"(?:(?<=[:,] )|(?<=[\[:,]))(?:NaN|-?Infinity)(?=[,}\]])")
_ENV_KEY = re.compile(rb'"env(\d+)_(?:in|out)_acc"')
_VERSION = re.compile(rb'"format_version": ?(\d+)')
_NAN = float("nan")
# Forks may give dgfreq's own flags other meanings.
_DOMAINBEDS_FLAGS = set(Args.__struct_fields__) - {"protocol", "precision", "gradient_probe"}


class SwadFormat(Exception):
    """The file comes from SWAD's or MIRO's code, which does not record the averaged model."""


class Results(NamedTuple):
    """A run's last record, and arrays with a row per evaluation. What a record lacks is NaN.

    Attributes:
        inside, outside: the accuracies on each domain's "in" and "out" split.
        diverged: whether a loss was not finite.
        fork_settings: of DomainBed's runs, the hyperparameters and the flags that a fork added.
        lines: the records as they are in the file.
    """

    head: Record
    steps: np.ndarray
    validation: np.ndarray
    inside: np.ndarray
    outside: np.ndarray
    diverged: bool
    fork_settings: dict[str, Any]
    lines: bytes


class _DomainBedLine(msgspec.Struct, gc=False):
    """What we read of a record of DomainBed's. A fork may log anything under our other names."""

    args: dict[str, Any]
    hparams: dict[str, Any] = {}
    step_time: Any = None
    mem_gb: Any = None


class _Attempt(msgspec.Struct):
    """The lines that one start of a command wrote."""

    hparams: bytes
    lines: list[bytes]
    last_step: float = 0
    last_position: int = 0


_decode_ours = msgspec.json.Decoder(Record).decode
_decode_theirs = msgspec.json.Decoder(_DomainBedLine).decode


@functools.cache
def _reader(envs: int, ours: bool) -> tuple[Any, Callable[[Any], tuple[float, ...]]]:
    """Decodes only the numbers that selection needs, which is what makes large sweeps fast."""
    names = ["val_acc", *(f"env{i}_{split}_acc" for split in ("in", "out") for i in range(envs))]
    fields: Any = [("step", float), ("loss", Any, _NAN)]
    fields += [(name, float | None, _NAN) for name in names]
    unread = {} if ours else {"val_acc": "not read"}
    row = msgspec.defstruct("Evaluation", fields, rename=unread, gc=False)
    return msgspec.json.Decoder(row), operator.attrgetter("step", *names)


def _their_head(line: bytes) -> tuple[Record, dict[str, Any]]:
    theirs = _decode_theirs(line)
    if "real_test_envs" in theirs.args:
        raise SwadFormat
    flags, added = {}, {}
    for name, value in theirs.args.items():
        if name not in _DOMAINBEDS_FLAGS:
            added[name] = value
        elif value is not None:
            flags[name] = value
    if isinstance(flags.get("hparams"), dict):
        flags["hparams"] = json.dumps(flags["hparams"])
    if isinstance(flags.get("test_envs"), int):
        flags["test_envs"] = [flags["test_envs"]]
    head = Record(msgspec.convert(flags, Args, strict=False), theirs.hparams)
    head.step_time = theirs.step_time if isinstance(theirs.step_time, int | float) else None
    head.mem_gb = theirs.mem_gb if isinstance(theirs.mem_gb, int | float) else None
    return head, added | theirs.hparams


def _last_line(content: bytes) -> int:
    """The position at which it starts."""
    start = content.rfind(b"\n") + 1
    return max(start, content.rfind(b"\r", start) + 1)


def _results(content: bytes, path: str) -> Results:
    line = content[_last_line(content) :]
    version = int(match[1]) if (match := _VERSION.search(line)) else 0
    check_version(version, path)
    head, fork_settings = (_decode_ours(line), {}) if version else _their_head(line)
    envs = 1 + max(map(int, _ENV_KEY.findall(line)), default=-1)
    if not 0 <= min(head.args.test_envs, default=-1) <= max(head.args.test_envs) < envs:
        raise msgspec.ValidationError("it has no accuracy for its test domain")
    decoder, numbers = _reader(envs, bool(version))
    rows = decoder.decode_lines(content)
    table = np.array(list(map(numbers, rows)), float)
    if version == 1:
        upgrade_record(head, table[:, 0].tolist())
    inside, outside = table[:, 2 : 2 + envs], table[:, 2 + envs :]
    diverged = None in [row.loss for row in rows]
    return Results(
        head, table[:, 0], table[:, 1], inside, outside, diverged, fork_settings, content
    )


def _one_attempt_per_experiment(content: bytes) -> list[bytes]:
    """DomainBed appends to the file whenever any command is run in its folder.

    Of the attempts with the same flags and hyperparameters, the latest that got furthest counts.
    """
    by_command: dict[bytes, list[_Attempt]] = defaultdict(list)
    for position, line in enumerate(filter(bytes.strip, content.splitlines())):
        record = msgspec.json.decode(line)
        attempts = by_command[msgspec.json.encode(record.get("args"))]
        if not attempts or record["step"] <= attempts[-1].last_step:
            attempts.append(_Attempt(msgspec.json.encode(record.get("hparams")), []))
        attempts[-1].lines.append(line)
        attempts[-1].last_step, attempts[-1].last_position = record["step"], position
    furthest = {
        (command, attempt.hparams): attempt
        for command, attempts in by_command.items()
        for attempt in sorted(attempts, key=lambda attempt: attempt.last_step)
    }
    kept = sorted(furthest.values(), key=lambda attempt: attempt.last_position)
    return [b"\n".join(attempt.lines) for attempt in kept]


def _parse_json(content: bytes, path: str) -> list[Results]:
    if not content:
        return []
    results = _results(content, path)
    steps = results.steps.tolist()
    if all(map(operator.lt, steps, steps[1:])):
        return [results]
    return [_results(attempt, path) for attempt in _one_attempt_per_experiment(content)]


def parse(content: bytes, path: str) -> tuple[list[Results], bool]:
    """The runs in a file, the latest last, and whether a half-written last line was skipped.

    Raises `msgspec.DecodeError` if the file is damaged.
    """
    content = content.removeprefix(b"\xef\xbb\xbf").strip()
    try:
        return _parse_json(content, path), False
    except msgspec.DecodeError:
        content = _NOT_FINITE.sub(b"null", content)  # Python writes them; JSON has no such thing.
    start = _last_line(content)
    try:
        msgspec.json.decode(content[start:], type=msgspec.Raw)
    except msgspec.DecodeError:
        return _parse_json(content[:start].strip(), path), True
    return _parse_json(content, path), False

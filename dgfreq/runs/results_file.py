"""Reading one `results.jsonl`."""

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import msgspec
import numpy as np

from dgfreq.metrics import record_key
from dgfreq.runs import domainbed, migrate
from dgfreq.runs.record import FORMAT_VERSION, Args, Record, version_of
from dgfreq.runs.resolved import ResolvedRun
from dgfreq.spec import RunSpec, overrides_in

_NOT_FINITE = re.compile(rb"(?:(?<=[:,] )|(?<=[\[:,]))(?:NaN|-?Infinity)(?=[,}\]])")
_ENV_KEY = re.compile(rb'"env(\d+)_(?:in|out)_acc"')
_NAN = float("nan")


class Results(NamedTuple):
    """A run's last record, and arrays with a row per evaluation. What a record lacks is NaN.

    Attributes:
        validation, inside, outside: accuracy in validation, and on each domain's two splits.
        diverged: whether a loss was not finite.
        lines: the records as they are in the file.
        by_metric: for `selecting`, if another metric than accuracy selects.
    """

    record: Record
    steps: np.ndarray
    validation: np.ndarray
    inside: np.ndarray
    outside: np.ndarray
    diverged: bool = False
    lines: bytes = b""
    by_metric: Any = None

    @property
    def selecting(self) -> "Results":
        """The same arrays in the metric that selects, with a sign that makes higher better."""
        return self.by_metric or self


# Of a run that has not been evaluated yet.
NO_RESULTS = Results(Record(Args("", "", ())), *np.empty((2, 0)), *np.empty((2, 0, 0)))
Parsed = tuple[ResolvedRun, Results]


class _Attempt(msgspec.Struct):
    """The lines that one start of a command wrote."""

    hparams: bytes
    lines: list[bytes]
    last_step: float = 0
    last_position: int = 0


_decode_ours = msgspec.json.Decoder(Record).decode


@functools.cache
def _reader(envs: int, ours: bool, metric: str) -> tuple[Any, Callable[[Any], tuple[float, ...]]]:
    """Decodes only the numbers that selection needs, which is what makes large sweeps fast."""
    names = ["val", *(f"env{i}_{split}" for split in ("in", "out") for i in range(envs))]
    fields: Any = [("step", float), ("loss", Any, _NAN)]
    fields += [(name, float | None, _NAN) for name in names]
    keys = {name: record_key(name, metric) for name in names} | ({} if ours else {"val": "unread"})
    row = msgspec.defstruct("Evaluation", fields, rename=keys, gc=False)
    return msgspec.json.Decoder(row), operator.attrgetter("step", *names)


def _read(record: Record, content: bytes, envs: int, metric: str, sign: int = 1) -> Results:
    decoder, numbers = _reader(envs, bool(record.format_version), metric)
    rows = decoder.decode_lines(content)
    table = np.array(list(map(numbers, rows)), float)
    if sign < 0:
        table[:, 1:] *= -1
    steps, inside, outside = table[:, 0], table[:, 2 : 2 + envs], table[:, 2 + envs :]
    validation = table[:, 1]
    if record.val_acc is None:
        validation = _mean_of_sources(outside, record.args.test_envs)
    diverged = None in [row.loss for row in rows]
    return Results(record, steps, validation, inside, outside, diverged, content)


def _last_line(content: bytes) -> int:
    """The position at which it starts."""
    start = content.rfind(b"\n") + 1
    return max(start, content.rfind(b"\r", start) + 1)


def resolved_by(record: Record) -> ResolvedRun:
    """The run that a record describes."""
    args, share = record.args, 100 * record.args.holdout_fraction
    split = record.split or f"seeded {100 - share:g}/{share:g}"
    if args.uda_holdout_fraction:
        split += f" with {args.uda_holdout_fraction:g} of the target unlabelled"
    spec = RunSpec(
        dataset=args.dataset,
        algorithm=args.algorithm,
        test_envs=tuple(sorted(args.test_envs)),
        protocol=record.protocol,
        hparams=overrides_in(args.hparams),
        hparams_seed=args.hparams_seed,
        trial_seed=args.trial_seed,
        seed=args.seed,
        steps=args.steps,
        checkpoint_freq=args.checkpoint_freq,
        holdout_fraction=args.holdout_fraction,
        by_target=record.by_target,
        choice=record.choice,
        val_envs=record.val_envs,
    )
    return ResolvedRun(
        spec=spec,
        hparams=record.hparams | {"backbone": record.backbone}
        if record.backbone
        else record.hparams,
        searched=record.searched,
        steps=record.steps,
        evaluate_every=record.evaluate_every,
        weights=record.weights,
        precision=record.precision,
        dataset_fingerprint=record.dataset_fingerprint,
        split=split,
        domains=record.domains,
        code=record.code,
        derived_from=record.derived_from,
        trainer="dgfreq" if record.format_version else "DomainBed",
    )


def _mean_of_sources(outside: np.ndarray, targets: Collection[int]) -> np.ndarray:
    """A fork may train on some of the other domains alone, and log only those."""
    last = outside[-1].tolist()
    sources = [env for env, score in enumerate(last) if env not in targets and score == score]
    if not sources:
        return np.full(len(outside), np.nan)
    return outside.take(sources, axis=1).sum(1) / len(sources)


def _parse_one(content: bytes, path: str) -> Parsed:
    line = content[_last_line(content) :]
    version = version_of(line, path)
    record = _decode_ours(line) if version else domainbed.read_record(line)
    targets, envs = record.args.test_envs, 1 + max(map(int, _ENV_KEY.findall(line)), default=-1)
    if not 0 <= min(targets, default=-1) <= max(targets) < envs:
        raise msgspec.ValidationError("it has no accuracy for its test domain")
    results = _read(record, content, envs, "accuracy")
    if 0 < version < FORMAT_VERSION:
        migrate.upgrade_record(record, results.steps.tolist())
    if record.select_by != record.acc_metric:
        sign = -1 if record.selects_lowest else 1
        results = results._replace(by_metric=_read(record, content, envs, record.select_by, sign))
    resolved = resolved_by(record)
    if version and not migrate.is_resolved_by(record, len(results.steps)):
        resolved = resolved.replace(provisional=True)
    return resolved, results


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


def _parse_json(content: bytes, path: str) -> list[Parsed]:
    if not content:
        return []
    resolved, results = _parse_one(content, path)
    steps = results.steps.tolist()
    if all(map(operator.lt, steps, steps[1:])):
        return [(resolved, results)]
    return [_parse_one(attempt, path) for attempt in _one_attempt_per_experiment(content)]


def parse(content: bytes, path: str) -> tuple[list[Parsed], bool]:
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

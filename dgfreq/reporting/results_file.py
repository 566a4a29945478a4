"""Reading one `results.jsonl`."""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np

_NOT_FINITE = re.compile(rb'(?<=": )(?:NaN|-?Infinity)(?=[,}])|(?<=":)(?:NaN|-?Infinity)(?=[,}])')
_ENV_KEY = re.compile(rb'"env(\d+)_(?:in|out)_acc"')
_NAN = float("nan")


class Args(msgspec.Struct, gc=False):
    dataset: str
    algorithm: str
    test_envs: tuple[int, ...]
    hparams_seed: int = 0
    trial_seed: int = 0
    seed: int = 0
    steps: int | None = None
    checkpoint_freq: int | None = None
    holdout_fraction: float = 0.2
    uda_holdout_fraction: float = 0
    hparams: str | None = None
    data_dir: str | None = None


class Head(msgspec.Struct, gc=False):
    """What a run's last record says about it. The defaults describe a run of DomainBed's."""

    args: Args
    hparams: dict[str, Any] = {}
    step_time: float | None = None
    mem_gb: float | None = None
    format_version: int = 0
    protocol: str = "domainbed"
    backbone: str = ""
    weights: str | None = None
    precision: str = "fp32"
    device: str = ""
    code_version: str = ""
    dataset_fingerprint: str = ""
    domains: tuple[str, ...] = ()
    split: str = ""
    steps: int | None = None
    seconds: float | None = None
    chance_acc: float | None = None
    single_source: bool = False
    partial_data: bool = False
    probe: bool = False
    band_acc: dict[str, float] = {}
    corruption_acc: dict[str, float] = {}
    mce: float | None = None
    mce_partial: bool = False


class Results(NamedTuple):
    """Arrays with a row per evaluation. What a record lacks is NaN.

    Attributes:
        torn: whether a half-written last line was skipped.
        diverged: whether a loss was not finite.
    """

    head: Head
    steps: np.ndarray
    validation: np.ndarray
    inside: np.ndarray
    outside: np.ndarray
    torn: bool
    diverged: bool


@functools.cache
def _reader(envs: int) -> tuple[Any, Callable[[Any], tuple[float, ...]]]:
    """Decodes only the numbers that selection needs, which is what makes large sweeps fast."""
    names = ["val_acc", *(f"env{i}_{split}_acc" for split in ("in", "out") for i in range(envs))]
    fields: Any = [("step", int), *((name, float | None, _NAN) for name in ("loss", *names))]
    row = msgspec.defstruct("Row", fields, gc=False)
    return msgspec.json.Decoder(row), operator.attrgetter("step", *names)


def parse(content: bytes) -> Results | None:
    """None if there is no whole record. Raises `msgspec.DecodeError` if the file is damaged."""
    content, torn = content.removeprefix(b"\xef\xbb\xbf").strip(), False
    if b"NaN" in content or b"Infinity" in content:  # Python writes them; JSON has no such thing.
        content = _NOT_FINITE.sub(b"null", content)
    if not content:
        return None
    start = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
    try:
        head = msgspec.json.decode(content[start:], type=Head)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        if not (content := content[:start].strip()):
            return None
        start, torn = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1, True
        head = msgspec.json.decode(content[start:], type=Head)
    envs = 1 + max(map(int, _ENV_KEY.findall(content, start)), default=-1)
    if not 0 <= min(head.args.test_envs, default=-1) <= max(head.args.test_envs) < envs:
        raise msgspec.DecodeError("it has no accuracy for its test domain")
    decoder, numbers = _reader(envs)
    rows = decoder.decode_lines(content)
    # DomainBed appends when a run is started again. Only the last attempt counts.
    first = max((i for i in range(1, len(rows)) if rows[i].step <= rows[i - 1].step), default=0)
    table = np.array(list(map(numbers, rows[first:])), float)
    diverged = any(row.loss is None for row in rows[first:])
    inside, outside = table[:, 2 : 2 + envs], table[:, 2 + envs :]
    return Results(head, table[:, 0], table[:, 1], inside, outside, torn, diverged)

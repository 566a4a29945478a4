"""The files of a run folder, apart from the contents of checkpoints. See docs/formats.md."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from dgfreq.errors import DamagedFile, UserError
from dgfreq.files import is_locked, read_json, write_bytes
from dgfreq.spec import RunSpec

FORMAT_VERSION = 2


class RunInfo(msgspec.Struct):
    """`run.json`: the command, and what it resolved to when the run first started.

    Attributes:
        source: the versions of `code`'s pieces as they were on disk at the latest start.
        libraries: likewise the versions of dgfreq and the libraries that compute.
        compiled: whether its steps are, which it keeps unless `--compile` is on or off.

    The others are as in `Record`. Format version 1 has those up to `threads`.
    """

    format_version: int
    spec: RunSpec
    hparams: dict[str, Any]
    dataset_fingerprint: str
    data_dir: str | None
    precision: str
    threads: int
    searched: tuple[str, ...] = ()
    evaluate_every: int | None = None
    code: dict[str, str] = {}
    source: dict[str, str] = {}
    vouched: bool = False
    resumed_from: tuple[str, ...] = ()
    libraries: dict[str, str] = {}
    compiled: bool = False
    fallback: str = ""


class Progress(msgspec.Struct):
    """`progress.json`: steps done, steps in all, and the seconds that they have taken."""

    step: int
    steps: int
    seconds: float


class Failure(msgspec.Struct):
    """`failure.json`. The kind is "diverged", "settings" or "crash"."""

    kind: str
    cause: str
    attempts: int = 1


def check_version(version: int, path: Path | str) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this dgfreq reads up to {FORMAT_VERSION}. "
            "Upgrade dgfreq."
        )


class RunFolder:
    """The paths in one run's folder."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)

    info = property(lambda self: self.path / "run.json")
    results = property(lambda self: self.path / "results.jsonl")
    done = property(lambda self: self.path / "done")
    log = property(lambda self: self.path / "out.txt")
    progress = property(lambda self: self.path / "progress.json")
    failure = property(lambda self: self.path / "failure.json")
    gradient_spectra = property(lambda self: self.path / "gradient_spectra.json")

    def checkpoint(self, name: str) -> Path:
        """`name` is "selected", "last", "resume" or "step<N>"."""
        return self.path / f"{name}.pt"

    def is_live(self) -> bool:
        """Whether a process is training here."""
        return is_locked(self.path)

    def read_info(self) -> RunInfo | None:
        info = read_json(self.info, RunInfo)
        if info:
            check_version(info.format_version, self.info)
        return info

    def read_failure(self) -> Failure | None:
        try:
            return read_json(self.failure, Failure)
        except DamagedFile:
            return Failure("crash", "Its failure.json is damaged, so the cause is lost.")

    def read_progress(self) -> Progress | None:
        try:
            return read_json(self.progress, Progress)
        except DamagedFile:  # It is only for show, and the run will write it again.
            return None

    def write_results(self, records: Sequence[dict[str, Any]]) -> None:
        lines = "".join(json.dumps(record, sort_keys=True) + "\n" for record in records)
        write_bytes(self.results, lines.encode())

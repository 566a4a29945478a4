"""The files of a run folder, apart from the contents of checkpoints. See docs/formats.md."""

import json
import re
from collections.abc import Callable, Sequence
from enum import StrEnum, auto
from pathlib import Path
from typing import Any

import msgspec

from dgfreq.errors import DamagedFile
from dgfreq.files import is_locked, read_json, write_bytes
from dgfreq.runs import migrate
from dgfreq.runs.record import FORMAT_VERSION, version_of
from dgfreq.runs.resolved import RunInfo
from dgfreq.spec import RunSpec

# The files that a run writes, whatever its flags.
_WRITTEN = (
    r"done|out\.txt|results\.jsonl|(run|progress|failure|gradient_spectra)\.json"
    r"|(selected|last|resume)\.pt|predictions_(selected|last)\.npz|\.fallback-\w+"
)


class State(StrEnum):
    """What has become of a run. docs/sweeps.md explains them."""

    DONE = auto()
    RUNNING = auto()
    QUEUED = auto()
    TODO = auto()
    STOPPED = auto()
    FAILED = auto()
    DAMAGED = auto()
    DIVERGED = auto()
    UNKNOWN = auto()
    # Any of those from running to stopped, to a reader that asks neither locks nor SLURM.
    UNFINISHED = auto()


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


def state_folder(root: Path) -> Path:
    """Where a sweep keeps all but its runs."""
    return root / ".dgfreq"


def read_stored(path: Path, kind: Any, upgrade: Callable[[Any, Path], Any]) -> Any:
    """One of our JSON files as `kind`, whichever release wrote it. A missing file gives None."""
    try:
        content = path.read_bytes()
        if version_of(content, path) == FORMAT_VERSION:
            return msgspec.json.decode(content, type=kind)
        return msgspec.convert(upgrade(msgspec.json.decode(content), path), kind)
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, KeyError, TypeError) as error:
        raise DamagedFile(f"{path} is damaged ({error}). Restore it or move it aside.") from None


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

    def written_files(self, spec: RunSpec | None) -> list[Path]:
        """The files that the run itself wrote. Links and all other files are the user's."""
        steps = r"|step\d+\.pt" if spec and spec.save_model_every_checkpoint else ""
        ours = re.compile(rf"{_WRITTEN}{steps}|\.({_WRITTEN}{steps})\.[0-9a-f]{{8}}\.tmp")
        files = [path for path in self.path.iterdir() if ours.fullmatch(path.name)]
        return [path for path in files if path.is_file() and not path.is_symlink()]

    def read_info(self) -> RunInfo | None:
        return read_stored(self.info, RunInfo, migrate.upgrade_info)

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

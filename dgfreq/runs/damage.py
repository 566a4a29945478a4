"""Telling whether a run's files can still be used, and setting aside those that cannot."""

import itertools
import json
import os
from pathlib import Path

import msgspec

from dgfreq.errors import DamagedFile
from dgfreq.runs.folder import RunFolder
from dgfreq.spec import RunSpec

# More than one record, unless it has thousands of values.
_TAIL = 4096
_RESULTS = f"{os.sep}results.jsonl"


class _Position(msgspec.Struct, gc=False):
    """Where in its run a record is."""

    step: int
    steps: int | None = None

    def is_last(self) -> bool:
        return self.step + 1 >= (self.steps or 0)


_POSITION = msgspec.json.Decoder(_Position)


def results_damage(folder: str, trusted_until: float = 0) -> str:
    """What is wrong with the records of a finished run, or "".

    A file that ends well and is no newer than `trusted_until` is not read any further.
    """
    try:
        if trusted_until and _ends_well(folder, trusted_until):
            return ""
        lines = Path(folder + _RESULTS).read_bytes().removeprefix(b"\xef\xbb\xbf").strip()
    except FileNotFoundError:
        return "The run has finished, but its results.jsonl is missing."
    positions = list(map(_position, filter(bytes.strip, lines.splitlines())))
    if not all(positions[:-1]):
        return f"Record {positions.index(None) + 1} of its results.jsonl is damaged."
    if not any(position and position.is_last() for position in positions[-2:]):
        return "The run has finished, but its results.jsonl is cut short."
    return ""


def _ends_well(folder: str, trusted_until: float) -> bool:
    # `status` asks this of every finished run, hence the bare system calls.
    file = os.open(folder + _RESULTS, os.O_RDONLY)
    try:
        about = os.fstat(file)
        tail = os.pread(file, _TAIL, max(0, about.st_size - _TAIL))
    finally:
        os.close(file)
    position = _position(tail[tail.rfind(b"\n", 0, -1) + 1 :])
    return about.st_mtime <= trusted_until and position is not None and position.is_last()


def _position(line: bytes) -> _Position | None:
    try:
        return _POSITION.decode(line)
    except ValueError:
        try:
            return msgspec.convert(json.loads(line), _Position)  # Only json reads NaN.
        except ValueError:
            return None


def resume_damage(folder: RunFolder, thorough: bool = False) -> str:
    """What keeps an unfinished run from resuming, or "". `thorough` tests every checksum."""
    import zipfile

    try:
        folder.read_info()
    except DamagedFile:
        return "Its run.json is damaged."
    try:
        with zipfile.ZipFile(folder.checkpoint("resume")) as archive:
            is_whole = not (thorough and archive.testzip())
    except FileNotFoundError:
        return ""
    except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError):
        is_whole = False
    return "" if is_whole else "Its resume.pt is damaged."


def set_aside(folder: RunFolder, spec: RunSpec) -> Path:
    """Move a run's files, but for its log, into a hidden folder within it. Hold its lock."""
    places = (folder.path / f".damaged-{number}" for number in itertools.count(1))
    aside = next(place for place in places if not place.exists())
    aside.mkdir()
    files = [path for path in folder.written_files(spec) if path != folder.log]
    # `done` goes first and `run.json` last, so a run that is killed in between starts anew too.
    for path in sorted(files, key=lambda path: (path != folder.done, path == folder.info)):
        path.rename(aside / path.name)
    return aside

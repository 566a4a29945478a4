"""What the check of a launch has found. It needs no torch, and a dry run can reuse it."""

import contextlib
import os
import platform
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from dgfreq.files import cache_folder, digest, write_bytes
from dgfreq.spec import RunSpec
from dgfreq.sweeps.config import Sweep

# Shells change these between two commands.
_PASSING = {"_", "OLDPWD", "SHLVL", "COLUMNS", "LINES"}
_KEPT = 20


class CheckedRun(msgspec.Struct, array_like=True, gc=False):
    """What the check before a launch found out about one run.

    Attributes:
        spec: with the versions of its code as they are on disk.
        key: equal for two runs if they differ at most in code and precision.
        shape: equal for two runs if they can share compiled code.
    """

    spec: RunSpec
    key: str
    shape: str


class OldRun(msgspec.Struct):
    """A run of format version 1, and the experiment that its command is today."""

    folder: str
    today: CheckedRun
    started: bool
    unchanged: bool


class Checked(msgspec.Struct):
    """What the check before a launch found out about the whole sweep.

    Attributes:
        sweep: None if the launch continues the folder's runs.
        plan, data, notes: what to tell the user.
        fingerprints: for each dataset, that of each way in which it is loaded and split.
        native_precision: what `auto` means on this machine, or "auto" if the runs go elsewhere.
        files: the source of the user's code.
        memory, imports, shares: as in `Work`.
    """

    sweep: Sweep | None
    runs: list[CheckedRun]
    old_runs: list[OldRun]
    plan: str
    data: list[str]
    notes: list[str]
    fingerprints: dict[str, dict[str, str]]
    native_precision: str
    libraries: dict[str, str]
    files: dict[str, bytes]
    memory: int
    imports: list[str]
    shares: dict[str, float]


class _Entry(msgspec.Struct):
    """A check, with the files and folders that it read, and their state then."""

    paths: list[str]
    stamps: str
    checked: Checked


def _stamps(paths: list[str]) -> list[tuple[int, int, int]]:
    """Each path's size, inode and time of last change, which no copy can preserve."""
    stamps = []
    for path in paths:
        try:
            stat = os.stat(path)
            stamps.append((stat.st_size, stat.st_ino, stat.st_ctime_ns))
        except OSError:
            stamps.append((0, 0, 0))
    return stamps


def entry_for(*inputs: Any) -> Path:
    """Where the check of these inputs, in this environment, is kept."""
    variables = {name: value for name, value in os.environ.items() if name not in _PASSING}
    place = platform.node(), sys.executable, sys.path, os.getcwd(), repr(sorted(variables.items()))
    return cache_folder() / "checks" / digest(inputs, place)


def recall(entry: Path) -> Checked | None:
    """The earlier check, if nothing that it read has changed."""
    try:
        stored = msgspec.msgpack.decode(entry.read_bytes(), type=_Entry)
    except (OSError, msgspec.DecodeError):
        return None
    return stored.checked if digest(_stamps(stored.paths)) == stored.stamps else None


def remembering(entry: Path, check: Callable[[], Checked], start_ns: int) -> Checked:
    """`check()`, stored with all that it reads. Call it in a child, since the watching never ends.

    Args:
        start_ns: the time before any plugin was loaded.
    """
    read: set[Any] = set()

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("open", "os.scandir", "os.listdir"):
            read.add(arguments[0])
        elif event == "dgfreq.depends":
            read.update(arguments[0])

    sys.addaudithook(watch)
    checked = check()
    modules = [
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    ]
    named = {os.path.abspath(p) for p in (*read, *modules) if isinstance(p, str | os.PathLike)}
    # Installing anything changes the folder that holds the libraries, so it stands for their files.
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    passed_over = tuple(f"{p}/" for p in (*libraries, cache_folder(), "/proc", "/sys", "/dev"))
    paths = [p for p in named if not f"{p}/".startswith(passed_over) and "__pycache__" not in p]
    paths = sorted([*paths, *libraries])
    stamps = _stamps(paths)
    # A file that changed while it was being checked may not be the one that was checked.
    if not any(stamp[2] >= start_ns for stamp in stamps):
        with contextlib.suppress(OSError, UnicodeError):  # The next dry run then checks afresh.
            entry.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(entry, msgspec.msgpack.encode(_Entry(paths, digest(stamps), checked)))
            for old in sorted(entry.parent.iterdir(), key=os.path.getmtime)[:-_KEPT]:
                old.unlink()
    return checked

"""File operations that stay safe when a process is killed or many start together."""

import contextlib
import functools
import hashlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from dgfreq import __version__
from dgfreq.errors import UserError

_SYSTEM_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "lost+found"}


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is whole and on disk."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    with atomic(path) as file:
        file.write(data)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, msgspec.json.encode(value) + b"\n")


def read_json(path: Path, kind: Any = Any) -> Any:
    """Read one of our own JSON files as `kind`. A missing file gives None."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it or move it aside.") from None


def read_text(path: Path) -> str:
    """Read a text file that a user brought."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from None


def is_system_file(name: str) -> bool:
    """Whether an operating system or an editor left this entry, rather than the user."""
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def make_writable_folder(path: Path, remedy: str = "Choose another --output_dir.") -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error.strerror}. {remedy}") from None


def lock_on(folder: Path, timeout: float = -1) -> Any:
    """A folder's lock, which the kernel frees if its holder is killed. -1 waits for ever."""
    from filelock import FileLock

    return FileLock(folder / ".lock", timeout=timeout)


def is_locked(folder: Path) -> bool:
    if not (folder / ".lock").exists():
        return False
    try:
        with lock_on(folder, timeout=0):
            return False
    except TimeoutError:
        return True


def cache_folder() -> Path:
    """The folder of decoded datasets, which all runs share."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("DGFREQ_CACHE") or home / "dgfreq").expanduser().absolute()


def digest(*values: Any) -> str:
    """A short, stable name for JSON-like values."""
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:16]


@functools.cache
def code_version() -> str:
    """The release, and a hash of the source that decides what a run computes."""
    root = Path(__file__).parent
    packages = ("fourier", "augment", "networks", "algorithms", "datasets", "training", "bridge")
    paths = [root / "hparams.py", *(p for name in packages for p in (root / name).glob("*.py"))]
    return f"{__version__}+{digest([path.read_bytes() for path in sorted(paths)])[:8]}"

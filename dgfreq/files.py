"""File operations that stay safe when a process is killed or many start together."""

import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO

import msgspec

from dgfreq import __version__
from dgfreq.errors import DamagedFile, UserError

_SYSTEM_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "lost+found"}
# The packages of dgfreq that have no part in what a run computes.
_NOT_COMPUTING = ("analysis", "reporting", "sweeps", "tasks")
# There is no lock file, or its file system has no locks.
_NOTHING_TO_LOCK = {errno.ENOENT, errno.ENOTDIR, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK}
# Seconds between a lease's renewals, and until it runs out. A requeued job waits 120 to restart.
_RENEWAL, _LEASE = 5, 100


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is whole and on disk."""
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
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
        raise DamagedFile(f"{path} is damaged ({error}). Restore it or move it aside.") from None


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
    """Make a folder in which files can be written and locked."""
    import tempfile

    try:
        path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path) as file:
            _require_lock(file, path, remedy)
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error.strerror}. {remedy}") from None


def check_writable(path: Path) -> None:
    """Raise what `make_writable_folder` would, but leave no folder behind."""
    make_writable_folder(next(folder for folder in (path, *path.parents) if folder.exists()))


def _require_lock(file: IO[bytes], folder: Path, remedy: str) -> None:
    # Without flock, filelock uses a marker file, which would outlive a killed holder.
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        raise UserError(
            f"The file system of {folder} has no file locks (flock: {error.strerror}), which keep "
            f"two processes from the same work. Lustre needs the mount option flock. {remedy}"
        ) from None


def _lease_file(folder: Path) -> Path:
    import socket

    return folder / f".lock.{socket.gethostname()}"


def _is_leased_elsewhere(folder: Path) -> bool:
    for lease in set(folder.glob(".lock.*")) - {_lease_file(folder)}:
        # Opened, since NFS may answer a bare `stat` from its cache.
        with contextlib.suppress(FileNotFoundError), lease.open("rb") as file:
            if time.time() - os.fstat(file.fileno()).st_mtime < _LEASE:
                return True
    return False


def _renew(lease: Path, released: threading.Event) -> None:
    while not released.wait(_RENEWAL):
        with contextlib.suppress(OSError):  # The holder may have deleted the folder.
            os.utime(lease)


class FolderLock:
    """Keeps other processes out of a folder, whichever host they are on.

    The kernel frees an flock as soon as its holder is killed, but on some file systems, such as
    GPFS, other hosts do not see it. For those the holder keeps touching a file, `.lock.<host>`.
    """

    def __init__(self, folder: Path, timeout: float) -> None:
        self.folder, self.timeout = folder, timeout

    def acquire(self) -> contextlib.ExitStack:
        """The block in which the lock is held. Raises TimeoutError if another holder keeps it."""
        from filelock import FileLock

        start, lease = time.monotonic(), _lease_file(self.folder)
        with contextlib.ExitStack() as held:
            held.enter_context(FileLock(self.folder / ".lock", timeout=self.timeout))
            held.callback(lease.unlink, missing_ok=True)
            # Each host writes before it looks, so of two that come together one sees the other.
            lease.touch()
            while _is_leased_elsewhere(self.folder):
                lease.unlink(missing_ok=True)
                if 0 <= self.timeout < time.monotonic() - start:
                    raise TimeoutError(f"{self.folder} is in use on another host.")
                time.sleep(os.urandom(1)[0] / 500)  # At random, so that they do not meet again.
                lease.touch()
            released = threading.Event()
            threading.Thread(target=_renew, args=(lease, released), daemon=True).start()
            held.callback(released.set)
            return held.pop_all()

    def __enter__(self) -> None:
        self._held = self.acquire()

    def __exit__(self, *error: object) -> None:
        self._held.close()


def lock_on(folder: Path, timeout: float = -1) -> FolderLock:
    """A folder's lock, to use in a `with` statement. -1 waits for ever."""
    return FolderLock(folder, timeout)


def is_locked(folder: Path) -> bool:
    """Whether a process on any host holds the folder's lock. Asking needs no right to write."""
    try:
        with (folder / ".lock").open("rb") as file:
            # Shared, so that two who ask at once do not take each other for the holder.
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        if error.errno not in _NOTHING_TO_LOCK:
            raise
    return _is_leased_elsewhere(folder)


def usable_cores() -> int:
    """How many cores this process may run on. In a job, that is its share of the node."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cache_folder() -> Path:
    """The folder of decoded datasets, which all runs share."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("DGFREQ_CACHE") or home / "dgfreq").expanduser().absolute()


def digest(*values: Any) -> str:
    """A short, stable name for JSON-like values."""
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:16]


@functools.cache
def code_version() -> str:
    """dgfreq's release, and a hash of its source."""
    root = Path(__file__).parent
    paths = (p for p in root.rglob("*.py") if p.relative_to(root).parts[0] not in _NOT_COMPUTING)
    return f"{__version__}+{digest([path.read_bytes() for path in sorted(paths)])[:8]}"

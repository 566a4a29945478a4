"""Watching which modules, files and environment variables a user's code loads.

What is loaded while a module is imported goes into `LOADED_BY`. What a run loads later goes to
whoever is `watching`. A key is a file's absolute path, or "$NAME" for a variable.
"""

import builtins
import contextlib
import functools
import hashlib
import importlib
import os
import re
import site
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

_DGFREQ = os.path.dirname(__file__) + os.sep
# These say where a process runs, and differ between a launch and its jobs.
_PLACE_VARIABLES = re.compile(
    r"(SLURMD?|SBATCH|SRUN|SUBMITIT|CUDA|NVIDIA|SSH|XDG|WANDB|DGFREQ)_.*|.*_NUM_THREADS|.*PATH"
    r"|HOME|USER|LOGNAME|HOSTNAME|SHLVL|TMPDIR|(OLD)?PWD|TERM|_"
)
# A read by a dataset is covered by the data's fingerprint, and a callback changes no result.
_NOT_A_METHOD = (f"{_DGFREQ}datasets{os.sep}", f"{_DGFREQ}training{os.sep}callbacks.py")

# For each of the user's modules, what its import loaded directly.
LOADED_BY: dict[str, set[str]] = defaultdict(set)
# A module's source, or the hash of anything else, as it was when it was first loaded.
CONTENTS: dict[str, bytes] = {}
# Installed packages that were named as plugins, and so are the user's code.
PLUGIN_FOLDERS: list[str] = []
# Called whenever a user's code has imported something.
AFTER_IMPORT: list[Callable[[], None]] = []

_watchers: list[Callable[[str], None]] = []
# What the user's code has made itself is no input.
_written: set[str] = set()
_get_variable = os._Environ.__getitem__


@functools.cache
def _library_folders() -> tuple[str, ...]:
    """Installed code, the system's files, and caches of downloads."""
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), _DGFREQ]
    folders += ["/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share"]
    folders += map(os.path.expanduser, ("~/.cache", "~/.config"))
    folders += filter(None, map(os.environ.get, ("HF_HOME", "TORCH_HOME", "DGFREQ_CACHE")))
    return tuple(os.path.join(folder, "") for folder in folders)


def _is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def is_users(path: str) -> bool:
    if path.startswith(tuple(PLUGIN_FOLDERS)):
        return True
    return path.startswith(os.sep) and not (
        _is_installed(path) or path.startswith(_library_folders())
    )


def file_of(module: Any) -> str:
    """Its file, or "". Asking a lazy module for an attribute would import it."""
    return str(getattr(module, "__dict__", {}).get("__file__") or "")


def present_contents(key: str) -> bytes:
    """What `CONTENTS` would hold if the key were loaded now."""
    try:
        if key.startswith("$"):
            return hashlib.sha256(os.fsencode(_get_variable(os.environ, key[1:]))).digest()
        with open(key, "rb") as file:
            is_source = key.endswith(".py")
            return file.read() if is_source else hashlib.file_digest(file, "sha256").digest()
    except (KeyError, OSError):
        return b"# absent"


def closure(roots: Iterable[str]) -> set[str]:
    """These modules, and all that importing them loads."""
    found, waiting = set(), list(roots)
    while waiting:
        if (key := waiting.pop()) not in found:
            found.add(key)
            waiting += LOADED_BY.get(key, ())
    return found


def _users_frames(frame: FrameType | None, through_libraries: bool) -> Iterator[FrameType]:
    """The user's frames that led to a read. A library's own imports are not the user's."""
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(_DGFREQ) and file != __file__:
            return
        if is_users(file):
            through_libraries = True
            yield frame
        elif frame.f_code.co_name == "<module>" or file.endswith("linecache.py"):
            return
        elif _is_installed(file) and not through_libraries:
            break
        frame = frame.f_back


def importing_files(frame: FrameType) -> list[str]:
    """The user's modules whose import has led to this frame, innermost first."""
    frames = _users_frames(frame, through_libraries=True)
    return [frame.f_code.co_filename for frame in frames if frame.f_code.co_name == "<module>"]


def _note(key: str, frame: FrameType, through_libraries: bool = True, writes: bool = False) -> None:
    if key in _written or not (frames := list(_users_frames(frame, through_libraries))):
        return
    importer = next((f for f in frames if f.f_code.co_name == "<module>"), None)
    caller = frames[-1].f_back
    if not (_watchers or importer) or (
        caller and caller.f_code.co_filename.startswith(_NOT_A_METHOD)
    ):
        return
    if writes:
        _written.add(key)
        return
    if key not in CONTENTS:
        CONTENTS[key] = present_contents(key)
    if importer:
        LOADED_BY[importer.f_code.co_filename].add(key)
    for watcher in _watchers:
        watcher(key)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and isinstance(arguments[0], str | os.PathLike):
        frame, path = sys._getframe(1), os.path.abspath(os.fsdecode(arguments[0]))
        opener = frame.f_code.co_filename
        is_import = opener.startswith("<frozen importlib") and path.endswith((".py", ".pyc"))
        if is_import or opener == __file__ or not is_users(path):
            return
        if not os.path.isdir(path):
            _note(path, frame, writes=bool(arguments[2] & (os.O_WRONLY | os.O_CREAT)))
    elif event == "exec" and is_users(path := getattr(arguments[0], "co_filename", "")):
        CONTENTS[path] = present_contents(path)
        LOADED_BY[path] = set()
        _note(path, sys._getframe(1))
    elif event == "os.putenv":
        _note(f"${os.fsdecode(arguments[0])}", sys._getframe(1), writes=True)


def _watched_variable(environ: Any, name: Any) -> Any:
    if isinstance(name, str) and not _PLACE_VARIABLES.fullmatch(name):
        _note(f"${name}", sys._getframe(1), through_libraries=False)
    return _get_variable(environ, name)


def users_modules(names: Iterable[str]) -> Iterator[str]:
    """The user's files among these loaded modules and the packages that hold them."""
    for name in names:
        while name:
            if is_users(file := file_of(sys.modules.get(name))):
                yield file
            name = name.rpartition(".")[0]


def _note_import(names: Iterable[str], frame: FrameType) -> None:
    """A module that is loaded already is not run again, so no audit event tells of this import."""
    for file in users_modules(names):
        _note(file, frame)
    for callback in () if _watchers else AFTER_IMPORT:  # A run has loaded its plugins already.
        callback()


@functools.cache
def start() -> None:
    """Watch from now on. Python cannot remove an audit hook, so this lasts."""
    plain_import, plain_import_module = builtins.__import__, importlib.import_module

    def watched_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        module, frame = plain_import(name, globals, locals, fromlist, level), sys._getframe(1)
        if is_users(frame.f_code.co_filename):
            _note_import([f"{module.__name__}.{part}" for part in fromlist or ()] or [name], frame)
        return module

    def watched_import_module(name: str, package: str | None = None) -> Any:
        module, frame = plain_import_module(name, package), sys._getframe(1)
        if is_users(frame.f_code.co_filename):
            _note_import([module.__name__], frame)
        return module

    _library_folders()
    builtins.__import__, importlib.import_module = watched_import, watched_import_module
    os._Environ.__getitem__ = _watched_variable  # type: ignore[assignment]
    sys.addaudithook(_audit)


@contextlib.contextmanager
def watching(watcher: Callable[[str], None]) -> Iterator[None]:
    """Pass on each key that the user's code loads meanwhile."""
    start()
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)

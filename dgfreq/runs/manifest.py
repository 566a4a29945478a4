"""What a sweep's folder remembers: its runs, and how to continue them. See docs/formats.md."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from dgfreq.errors import UserError
from dgfreq.files import lock_on, write_json
from dgfreq.runs import migrate
from dgfreq.runs.folder import read_stored, state_folder
from dgfreq.runs.record import FORMAT_VERSION
from dgfreq.runs.resolved import ResolvedRun
from dgfreq.spec import Site


class Launch(msgspec.Struct):
    """A command that launched runs.

    Attributes:
        runs: the folders of those that no later launch has asked for.
        sweep: the keys of its sweep file and flags, if they are known.
        copies: for each plugin, the folder in `.dgfreq/code` that keeps its source.
    """

    site: Site
    runs: list[str]
    sweep: dict[str, Any] | None = None
    is_demo: bool = False
    copies: dict[str, str] = {}


class KnownCode(msgspec.Struct):
    """A state of a piece of code that the sweep has met.

    Attributes:
        version: what runs record for it. `--same_code` gives a new state an old version.
        source: the hash of what is loaded on import, or "" if only `folder` tells.
        folder: the folder in `.dgfreq/code` that keeps the files.
        reads: the hashes of what runs have read later, as in `Record`.
    """

    version: str
    source: str
    folder: str = ""
    reads: dict[str, str] = {}
    vouched: bool = False

    def is_part_of(self, other: "KnownCode") -> bool:
        """Whether the other is this state, perhaps with more of its reads known."""
        same = (self.version, self.source) == (other.version, other.source)
        return same and self.reads.items() <= other.reads.items()


class Manifest(msgspec.Struct, kw_only=True):
    """Every run that was ever launched into the folder, by the name of its own folder.

    Attributes:
        code: the present version of each piece of code.
        precision: what `auto` means in this sweep, once that is decided.
        fingerprints: of the data that the runs use, so that other data is noticed.
        libraries: their versions at the latest launch.
        superseded: the runs that are `replaced`, or whose code has since changed.
        replaced: averages that a larger one has replaced, and runs with corrected settings.
        withdrawn: unfinished runs that the user no longer wants.
        single_source: the runs that `--single_source` asked for. With three domains, nothing else
            tells them from those that serve leave-one-domain-out selection.
    """

    format_version: int = FORMAT_VERSION
    runs: dict[str, ResolvedRun] = {}
    launches: list[Launch] = []
    code: dict[str, str] = {}
    known_code: dict[str, list[KnownCode]] = {}
    precision: str = "auto"
    fingerprints: dict[str, str] = {}
    libraries: dict[str, str] = {}
    superseded: set[str] = set()
    replaced: set[str] = set()
    withdrawn: set[str] = set()
    single_source: set[str] = set()

    def planned(self, derived_too: bool = False) -> dict[str, ResolvedRun]:
        """The runs that the sweep still wants to train."""
        unwanted = self.superseded | self.withdrawn
        return {
            name: run
            for name, run in self.runs.items()
            if name not in unwanted and (derived_too or not run.derived_from)
        }

    def decide_precision(self, precision: str) -> None:
        self.precision = precision
        for name, run in self.runs.items():
            if run.precision == "auto" != precision:
                self.runs[name] = run.replace(precision=precision)

    def update_superseded(self) -> None:
        """Mark the runs of other than the present code. Undoing an edit brings them back."""
        self.superseded = self.replaced | {
            name
            for name, run in self.runs.items()
            if any(self.code.get(piece, version) != version for piece, version in run.code.items())
        }

    def save(self, root: Path) -> None:
        write_json(state_folder(root) / "manifest.json", self)


def read_manifest(root: Path, kind: type[Manifest] = Manifest) -> Manifest:
    path = state_folder(root) / "manifest.json"
    return read_stored(path, kind, migrate.upgrade_manifest) or kind()


def launched_manifest(root: Path, kind: type[Manifest] = Manifest) -> Manifest:
    if (manifest := read_manifest(root, kind)).runs:
        return manifest
    raise UserError(f"No sweep was launched in {root}. Give a sweep's folder as --output_dir.")


@contextlib.contextmanager
def changing_manifest(root: Path) -> Iterator[Manifest]:
    """The manifest under the sweep's lock. It is saved unless the block raises."""
    with lock_on(state_folder(root)):
        yield (manifest := read_manifest(root))
        manifest.save(root)

"""What a sweep folder remembers: its runs, and how to continue it. See docs/formats.md."""

from pathlib import Path

import msgspec

from dgfreq.errors import UserError
from dgfreq.files import read_json, write_json
from dgfreq.runs.folder import FORMAT_VERSION, check_version
from dgfreq.spec import RunSpec
from dgfreq.sweeps.config import Sweep
from dgfreq.tasks.work import state_folder


class Manifest(msgspec.Struct):
    """Every run that was ever launched into the folder, by the name of its own folder.

    Attributes:
        fingerprints: of the data that the runs use, so that other data is noticed.
        superseded: runs whose code has since changed.
        withdrawn: unfinished runs that the user no longer wants.
        unnamed: runs of format version 1, whose folders are not named after their experiment.
        aliases: those folders, by the name that the experiment has now, once that is known.
        averages: the runs that `dgfreq average` made, each with its `Merge.place`.
        replaced: those of them for which it has since made another, of more members.
        single_source: the runs that `--single_source` asked for. With three domains, nothing else
            tells them from those that serve leave-one-domain-out selection.
    """

    runs: dict[str, RunSpec] = {}
    fingerprints: dict[str, str] = {}
    superseded: set[str] = set()
    withdrawn: set[str] = set()
    unnamed: set[str] = set()
    aliases: dict[str, str] = {}
    averages: dict[str, str] = {}
    replaced: set[str] = set()
    single_source: set[str] = set()
    format_version: int = FORMAT_VERSION

    def planned(self) -> dict[str, RunSpec]:
        """The runs that the sweep still wants to train."""
        unwanted = self.superseded | self.withdrawn | self.averages.keys()
        return {k: v for k, v in self.runs.items() if k not in unwanted} if unwanted else self.runs

    def save(self, root: Path) -> None:
        write_json(state_folder(root) / "manifest.json", self)


class StoredPlan(msgspec.Struct):
    """What a launch needs, beside the manifest, to continue the sweep without its command.

    Attributes:
        sweep: that of the latest launch which described one.
        is_demo: that launch named no dataset.
        data_dirs: by dataset.
        plugins: those that the latest launch of each algorithm on each dataset named.
        libraries: the versions at the latest launch.
        code: the present version of each piece of code, as in `Record.code`.
        vouched: for each piece, the versions that `--same_code` has declared equal to older ones.
        sources: the folder in `.dgfreq/code` that holds each plugin and each version of a piece.
    """

    sweep: Sweep | None = None
    is_demo: bool = False
    data_dirs: dict[str, str | None] = {}
    allow_partial_data: bool = False
    tensorboard: bool = False
    plugins: dict[str, tuple[str, ...]] = {}
    libraries: dict[str, str] = {}
    code: dict[str, str] = {}
    vouched: dict[str, dict[str, str]] = {}
    sources: dict[str, str] = {}

    def counted_as(self, code: dict[str, str]) -> dict[str, str]:
        """`code`, with each vouched version replaced by the one that it is equal to."""
        return {part: self.vouched.get(part, {}).get(own, own) for part, own in code.items()}

    def save(self, root: Path) -> None:
        write_json(state_folder(root) / "plan.json", self)


def read_manifest(root: Path) -> Manifest:
    manifest = read_json(state_folder(root) / "manifest.json", Manifest) or Manifest()
    check_version(manifest.format_version, root)
    if manifest.format_version == 1:
        manifest.unnamed, manifest.format_version = set(manifest.runs), FORMAT_VERSION
    return manifest


def launched_manifest(root: Path) -> Manifest:
    if (manifest := read_manifest(root)).runs:
        return manifest
    raise UserError(f"No sweep was launched in {root}. Give a sweep's folder as --output_dir.")


def read_plan(root: Path) -> StoredPlan:
    return read_json(state_folder(root) / "plan.json", StoredPlan) or StoredPlan()


def read_precision(root: Path) -> str | None:
    """What `--precision auto` means in this sweep, once that is decided."""
    return read_json(state_folder(root) / "precision.json", str)


def save_precision(root: Path, precision: str) -> None:
    write_json(state_folder(root) / "precision.json", precision)


def other_data(root: Path, dataset: str) -> UserError:
    return UserError(
        f"{root} holds runs on other {dataset} data than --data_dir has now. Restore that data, or "
        "choose another --output_dir."
    )

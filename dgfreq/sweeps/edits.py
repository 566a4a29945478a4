"""Which version a sweep gives the user's code, and the copies of it that the sweep keeps."""

from collections.abc import Mapping
from pathlib import Path

from dgfreq.files import digest, write_bytes
from dgfreq.runs.folder import state_folder
from dgfreq.runs.manifest import KnownCode, Manifest
from dgfreq.sources import UserCode


def copy_folder(root: Path, name: str) -> Path:
    return state_folder(root) / "code" / name


def keep_copy(root: Path, name: str, files: Mapping[str, bytes]) -> None:
    for relative, contents in files.items():
        (path := copy_folder(root, name) / relative).parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, contents)


def known_state(
    root: Path, manifest: Manifest, piece: str, source: str, code: UserCode
) -> KnownCode | None:
    """The state in which the sweep has met this code before, if it has."""

    def matches(state: KnownCode) -> bool:
        if state.source:
            return state.source == source and not code.changed_among(state.reads)
        same_revisions = state.version.partition(".")[2] == source.partition(".")[2]
        return same_revisions and code.is_kept_in(copy_folder(root, state.folder))

    # What has a `source` is exact, so an older release's copy is asked only if there is none.
    states = manifest.known_code.get(piece, [])
    states = [state for state in states if state.source == source] or states
    found = sorted(
        filter(matches, states), key=lambda state: state.version != manifest.code.get(piece)
    )
    return found[0] if found else None


def state_of(
    root: Path, manifest: Manifest, piece: str, source: str, code: UserCode, same_code: bool
) -> KnownCode:
    """The state of the code as it is now, with the version that its runs get."""
    known, present = known_state(root, manifest, piece, source, code), manifest.code.get(piece)
    # Runs have shown what this source goes on to read, so those names count from the start.
    earlier = [state for state in manifest.known_code.get(piece, []) if state.source == source]
    reads = {name: code.present_version(name) for state in earlier for name in state.reads}
    folder = digest(code.files(), reads)[:8]
    if known and not (same_code and present and known.version != present):
        return (
            known if known.source else KnownCode(known.version, source, folder, {}, known.vouched)
        )
    if same_code and present and not present.startswith("revision"):
        return KnownCode(present, source, folder, reads, vouched=True)
    return KnownCode(digest(source, reads)[:8] if earlier else source, source, folder, reads)


def what_changed(root: Path, old: KnownCode, new: KnownCode, files: Mapping[str, bytes]) -> str:
    """A remark such as " (edited: losses.py; the old source is in …)"."""
    kept = copy_folder(root, old.folder)
    same = {k for k in files if (kept / k).is_file() and (kept / k).read_bytes() == files[k]}
    edited = (files.keys() - same) | {k for k, v in new.reads.items() if old.reads.get(k, v) != v}
    if not edited and old.version.partition(".")[2] != new.version.partition(".")[2]:
        return " (dgfreq now trains it otherwise; see CHANGELOG.md)"
    if not edited:
        return " (in a variable or a file that it reads)"
    return f" (edited: {', '.join(sorted(edited))}; the old source is in {kept})"

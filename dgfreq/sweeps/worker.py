"""One run of a sweep, as a task."""

import functools
from pathlib import Path
from typing import Any

import msgspec

from dgfreq.errors import UserError
from dgfreq.registry import load_plugins
from dgfreq.runs.manifest import changing_manifest, read_manifest
from dgfreq.runs.resolved import ResolvedRun
from dgfreq.signals import StopFlag
from dgfreq.sources import MOST_READS
from dgfreq.spec import Site
from dgfreq.sweeps import edits
from dgfreq.sweeps.launch import RunTask
from dgfreq.sweeps.launch import describe_task as describe_task
from dgfreq.training import hardware
from dgfreq.training.run import Planned, train_run
from dgfreq.training.settings import Settings


def _edited(what: str) -> UserError:
    return UserError(
        f"The code of {what} changed after this run was launched. Launch again to train the new "
        "version, or with --same_code if the edit changes no result. Jobs must see the files and "
        "variables that the launch sees."
    )


def _sweeps_precision(root: Path, site: Site) -> str:
    """The first run to ask decides it, by its own device."""
    if (precision := read_manifest(root).precision) != "auto":
        return precision
    native = hardware.choose_precision("auto", hardware.choose_device(site.device))
    with changing_manifest(root) as manifest:
        if manifest.precision == "auto":
            manifest.decide_precision(native)
    return manifest.precision


def _check_code(root: Path, run: ResolvedRun, today: Settings) -> bool:
    """Refuse other code than was planned. Returns whether it is the same only by `--same_code`."""
    code, vouched = dict(today.run.code), False
    manifest = read_manifest(root) if today.user_code else None
    for piece, source in today.user_code.items():
        state = manifest and edits.known_state(root, manifest, piece, code[piece], source)
        code[piece] = state.version if state else ""
        vouched |= bool(state and state.vouched)
    pieces = (code | run.code).keys() - set(today.class_names_piece)
    if edited := [piece for piece in sorted(pieces) if code.get(piece) != run.code.get(piece)]:
        raise _edited(", ".join(edited))
    return vouched


def _confirm_reads(root: Path, run: ResolvedRun, today: Settings, reads: dict[str, str]) -> None:
    """What the first run of a version reads, all others must read too."""
    piece, code = next(iter(today.user_code.items()))
    with changing_manifest(root) as manifest:
        state = edits.known_state(root, manifest, piece, today.run.code[piece], code)
        if not state or state.version != run.code[piece]:
            raise _edited(piece)
        if len(state.reads) < MOST_READS:
            state.reads = reads | state.reads
        if other := [name for name, new in reads.items() if state.reads.get(name, new) != new]:
            raise _edited(f"{piece} ({', '.join(other)})")
        edits.keep_copy(root, state.folder, code.small_files(reads))


def run_task(payload: Any, site: Site, folder: Path, stop: StopFlag) -> None:
    task, root = msgspec.convert(payload, RunTask), folder.parent
    run, site = task.run, msgspec.structs.replace(task.site, device=site.device)
    load_plugins(site.plugins)
    today = Settings.of(run.spec, site)
    vouched = _check_code(root, run, today)
    if run.precision == "auto":
        run = run.replace(precision=_sweeps_precision(root, site))
    planned = Planned(run, vouched, task.peers, functools.partial(_confirm_reads, root, run, today))
    train_run(run.spec, site, folder, stop, same_code=True, planned=planned)

"""Starting or resuming a run in its folder."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from dgfreq import observer
from dgfreq.errors import Busy, Diverged, UserError
from dgfreq.files import lock_on, make_writable_folder, write_json
from dgfreq.runs.damage import results_damage, resume_damage, set_aside
from dgfreq.runs.folder import RunFolder, state_folder
from dgfreq.runs.resolved import ResolvedRun, RunInfo
from dgfreq.signals import StopFlag
from dgfreq.sources import MOST_READS
from dgfreq.spec import RunSpec, Site
from dgfreq.training import attempt, hardware, identity
from dgfreq.training.experiment import Experiment
from dgfreq.training.settings import Settings
from dgfreq.training.splits import make_splits, stored_splits


class Planned(NamedTuple):
    """What a sweep expects of a run, whose code it has checked already.

    Attributes:
        vouched: the code has been edited, and `--same_code` has declared that harmless.
        peers: how many runs, this one included, would share its compiled code.
        confirm_reads: raises if the sweep's other runs have read other contents under these names.
    """

    run: ResolvedRun
    vouched: bool
    peers: int
    confirm_reads: Callable[[dict[str, str]], None]


def _refuse_another_run(folder: RunFolder, today: Settings, site: Site) -> None:
    if not (info := folder.read_info()):
        results = folder.results, folder.done, state_folder(folder.path)
        checkpoints = map(folder.checkpoint, ("selected", "last", "resume"))
        if found := [path.name for path in (*results, *checkpoints) if path.exists()]:
            raise UserError(
                f"{folder.path} holds {found[0]} from something else. Choose another --output_dir."
            )
        return
    if info.provisional:
        info = Settings.of(info.spec, site).completed(info)
    if changes := identity.differences(info, today.run):
        raise UserError(
            f"{folder.path} holds a different run ({'; '.join(changes)}). Repeat the first "
            "command to resume it, or choose another --output_dir."
        )


def train_run(
    spec: RunSpec,
    site: Site,
    path: Path,
    stop: StopFlag,
    same_code: bool = False,
    planned: Planned | None = None,
) -> None:
    """Train `spec` in the folder `path`, from wherever it got to.

    Args:
        same_code: the user says that the edits to its code change no result.
    """
    today, folder = Settings.of(spec, site), RunFolder(path)
    _refuse_another_run(folder, today, site)
    device = hardware.choose_device(site.device)
    make_writable_folder(path)
    try:
        lock = lock_on(path, timeout=3).acquire()  # `sweep status` holds it for an instant.
    except TimeoutError:
        raise Busy(f"Another process is training in {path}. Wait for it to end.") from None
    with lock:  # Held while this process trains here.
        _refuse_another_run(folder, today, site)
        stored, data = folder.read_info(), today.dataset.load()
        expected = planned.run if planned else stored
        fingerprint = expected.dataset_fingerprint if expected else ""
        deal = functools.partial(stored_splits, fingerprint=fingerprint) if stored else make_splits
        splits = deal(spec, today.dataset, data)
        today = today.with_data(data, splits)
        if expected and fingerprint != splits.fingerprint:
            raise UserError(
                f"The run in {path} {'started' if stored else 'was planned'} on other data than "
                f"{site.data_dir} holds now. Restore that data, or choose another --output_dir."
            )
        if planned and (piece := today.renamed_classes(planned.run)):
            raise UserError(f"The {piece} changed after this run was launched. Launch again.")
        stored = stored and today.completed(stored)
        if stored and (damage := _damage(folder)):
            print(f"{damage} Its files are now in {set_aside(folder, spec)}, and it trains anew.")
        if stored and _has_ended(folder, stored, today, same_code):
            print(f"The run in {path} has already finished.")
        else:
            if stored and folder.checkpoint("resume").exists():
                info = identity.resumed(stored, today, same_code)
                if device.type == "cpu":
                    torch.set_num_threads(info.threads)  # Their number changes the arithmetic.
            else:
                run = planned.run if planned else today.run
                precision = stored.precision if stored else run.precision
                info = identity.started(run.replace(precision=precision), today, site.data_dir)
            info = info.replace(precision=hardware.choose_precision(info.precision, device))
            info.vouched |= bool(planned and planned.vouched)
            hardware.tune(device)
            settings = today.with_run(info)
            with _noting_reads(today, info, folder, planned):
                experiment = Experiment(settings, data, device, info.precision, splits)
                peers = planned.peers if planned else 1
                attempt.train(experiment, folder, site, stop, info, not planned, peers)
        for leftover in (folder.checkpoint("resume"), folder.failure, *path.glob(".*.tmp")):
            leftover.unlink(missing_ok=True)


@contextlib.contextmanager
def _noting_reads(
    settings: Settings, info: RunInfo, folder: RunFolder, planned: Planned | None
) -> Iterator[None]:
    """Add to `info.reads`, which the records share, whatever the user's code loads meanwhile."""
    if not (code := next(iter(settings.user_code.values()), None)):
        yield
        return

    @functools.cache
    def note(key: str) -> None:
        new = {k: v for k, v in code.versions_of(key).items() if k not in info.reads}
        if new and (len(info.reads) < MOST_READS or key.endswith(".py")):
            if planned:
                planned.confirm_reads(new)
            info.reads.update(new)
            write_json(folder.info, info)

    with observer.watching(note):
        yield


def _damage(folder: RunFolder) -> str:
    if folder.done.exists():
        return results_damage(str(folder.path))
    return resume_damage(folder, thorough=True)


def _has_ended(folder: RunFolder, stored: RunInfo, today: Settings, same_code: bool) -> bool:
    """Whether the run has finished. It is an error if it diverged, or ended under other code."""
    failure = folder.read_failure()
    diverged = failure and failure.kind == "diverged"
    edited = [] if same_code else identity.edited_pieces(stored, today)
    if edited and (diverged or folder.done.exists()):
        raise UserError(
            f"The run in {folder.path} ended before the code of {', '.join(edited)} changed. To "
            "train the new version, choose another --output_dir. If the edit changes no result, "
            "say so with --same_code."
        )
    if failure and diverged:
        raise Diverged(failure.cause)
    return folder.done.exists()

"""Starting or resuming a run in its folder."""

import functools
from pathlib import Path

import msgspec
import torch

from dgfreq.errors import Busy, Diverged, UserError
from dgfreq.files import lock_on, make_writable_folder
from dgfreq.runs.damage import results_damage, resume_damage, set_aside
from dgfreq.runs.folder import RunFolder, RunInfo
from dgfreq.signals import StopFlag
from dgfreq.spec import RunSpec, Site
from dgfreq.training import attempt, hardware, identity
from dgfreq.training.experiment import Experiment
from dgfreq.training.settings import Settings
from dgfreq.training.splits import make_splits, stored_splits


def _stored_info(folder: RunFolder, settings: Settings) -> RunInfo | None:
    """The folder's own description, which must be of this run."""
    info = folder.read_info()
    if info is None:
        results = (folder.results, folder.done, folder.path / ".dgfreq", *folder.path.glob("*.pt"))
        if found := [path.name for path in results if path.exists()]:
            raise UserError(
                f"{folder.path} holds {found[0]} from something else. Choose another --output_dir."
            )
    elif changes := identity.differences(info, settings):
        raise UserError(
            f"{folder.path} holds a different run ({'; '.join(changes)}). Repeat the first "
            "command to resume it, or choose another --output_dir."
        )
    return info


def train_run(
    spec: RunSpec,
    site: Site,
    path: Path,
    stop: StopFlag,
    echo: bool = True,
    same_code: bool = False,
    peers: int = 1,
) -> None:
    """Train `spec` in the folder `path`, from wherever it got to.

    Args:
        same_code: the user says that the edits to its code change no result.
        peers: how many runs, this one included, would share its compiled code.
    """
    settings, folder = Settings.of(spec, site), RunFolder(path)
    _stored_info(folder, settings)
    device = hardware.choose_device(site.device)
    make_writable_folder(path)
    try:
        lock = lock_on(path, timeout=3).acquire()  # `sweep status` holds it for an instant.
    except TimeoutError:
        raise Busy(f"Another process is training in {path}. Wait for it to end.") from None
    with lock:  # Held while this process trains here.
        stored, data = _stored_info(folder, settings), settings.dataset.load()
        fingerprint = stored.dataset_fingerprint if stored else ""
        splits = stored_splits(spec, settings.dataset, data, fingerprint)
        if stored and fingerprint != splits.fingerprint:
            raise UserError(
                f"The run in {path} started on other data than {site.data_dir} holds now "
                f"(then in {stored.data_dir}). Restore that data, or choose another --output_dir."
            )
        if stored and (damage := _damage(folder)):
            print(f"{damage} Its files are now in {set_aside(folder)}, and it trains anew.")
            spec = msgspec.structs.replace(spec, precision=stored.precision)
        if stored and _has_ended(folder, stored, settings, same_code):
            print(f"The run in {path} has already finished.")
        else:
            if stored and folder.checkpoint("resume").exists():
                info = identity.resumed(stored, settings, same_code)
                hardware.choose_precision(info.precision, device)  # This card may lack it.
                if device.type == "cpu":
                    torch.set_num_threads(info.threads)  # Their number changes the arithmetic.
            else:
                splits = make_splits(spec, settings.dataset, data)
                precision = hardware.choose_precision(
                    spec.precision, device, settings.algorithm.BF16
                )
                info = identity.started(settings, site, splits.fingerprint, precision)
            hardware.tune(device)
            make = functools.partial(
                Experiment, settings.as_started(info), data, device, info.precision, splits
            )
            attempt.train(make, folder, site, stop, info, echo, peers)
        for leftover in (folder.checkpoint("resume"), folder.failure, *path.glob(".*.tmp")):
            leftover.unlink(missing_ok=True)


def _damage(folder: RunFolder) -> str:
    if folder.done.exists():
        return results_damage(str(folder.path), thorough=True)
    return resume_damage(folder, thorough=True)


def _has_ended(folder: RunFolder, stored: RunInfo, settings: Settings, same_code: bool) -> bool:
    """Whether the run has finished. It is an error if it diverged, or ended under other code."""
    failure = folder.read_failure()
    diverged = failure and failure.kind == "diverged"
    edited = [] if same_code else identity.edited_parts(stored, settings)
    if edited and (diverged or folder.done.exists()):
        raise UserError(
            f"The run in {folder.path} ended before the code of {', '.join(edited)} changed. To "
            "train the new version, choose another --output_dir. If the edit changes no result, "
            "say so with --same_code."
        )
    if failure and diverged:
        raise Diverged(failure.cause)
    return folder.done.exists()

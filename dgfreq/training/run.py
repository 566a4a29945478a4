"""Starting or resuming a run in its folder."""

import contextlib
import dataclasses
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
import torch
from tqdm.contrib.logging import logging_redirect_tqdm

from dgfreq.errors import Busy, Diverged, UserError
from dgfreq.files import lock_on, make_writable_folder, read_json, write_json
from dgfreq.records import FORMAT_VERSION, Failure, RunFolder, RunInfo
from dgfreq.signals import StopFlag
from dgfreq.spec import RunSpec, Site
from dgfreq.training import hardware
from dgfreq.training.experiment import Experiment
from dgfreq.training.loop import Trainer, log
from dgfreq.training.settings import Settings


def _check_folder(folder: RunFolder, spec: RunSpec) -> RunInfo | None:
    """The folder's own description, which must be of this run."""
    info = folder.read_info()
    if info is None:
        results = (folder.results, folder.done, folder.path / ".dgfreq", *folder.path.glob("*.pt"))
        if found := [path.name for path in results if path.exists()]:
            raise UserError(
                f"{folder.path} holds {found[0]} from something else. Choose another --output_dir."
            )
    elif info.spec.id != spec.id:
        old, new = msgspec.structs.asdict(info.spec), msgspec.structs.asdict(spec)
        changes = [
            f"{name} was {old[name]}, now {new[name]}" for name in old if old[name] != new[name]
        ]
        raise UserError(
            f"{folder.path} holds a different run ({'; '.join(changes)}). Repeat the first "
            "command to resume it, or choose another --output_dir."
        )
    return info


@contextlib.contextmanager
def _logging_to(folder: RunFolder, echo: bool) -> Iterator[None]:
    log.setLevel(logging.INFO)
    log.propagate = False
    log.handlers = [file := logging.FileHandler(folder.log, encoding="utf-8")]
    log.handlers += [logging.StreamHandler(sys.stdout)] * echo
    with contextlib.closing(file), logging_redirect_tqdm([log] * echo):
        yield


def _prepare(settings: Settings, site: Site, folder: RunFolder) -> tuple[Experiment, RunInfo]:
    spec, info = settings.spec, _check_folder(folder, settings.spec)
    device = hardware.choose_device(site.device)
    hardware.tune(device)
    if info:
        # Each of these changes the arithmetic, so a run keeps what it started with.
        settings, precision = dataclasses.replace(settings, hparams=info.hparams), info.precision
        if device.type == "cpu":
            torch.set_num_threads(info.threads)
    else:
        precision = hardware.choose_precision(spec.precision, device, settings.algorithm.BF16)
    experiment = Experiment(settings, settings.dataset.load(), device, precision)
    fingerprint = experiment.splits.fingerprint
    if info and info.dataset_fingerprint != fingerprint:
        raise UserError(
            f"The run in {folder.path} started on other data than {site.data_dir} holds now "
            f"(then in {info.data_dir}). Restore that data, or choose another --output_dir."
        )
    threads = torch.get_num_threads()
    return experiment, RunInfo(
        FORMAT_VERSION, spec, settings.hparams, fingerprint, site.data_dir, precision, threads
    )


def run(spec: RunSpec, site: Site, path: Path, stop: StopFlag, echo: bool = True) -> None:
    """Train `spec` in the folder `path`, from wherever it got to."""
    settings, folder = Settings.of(spec, site), RunFolder(path)
    _check_folder(folder, spec)
    make_writable_folder(path)
    try:
        lock = lock_on(path, timeout=3).acquire()  # `sweep status` holds it for an instant.
    except TimeoutError:
        raise Busy(f"Another process is training in {path}. Wait for it to end.") from None
    with lock:  # Held while this process trains here.
        experiment, info = _prepare(settings, site, folder)
        failure = read_json(folder.failure, Failure)
        if failure and failure.kind == "diverged":
            raise Diverged(failure.cause)
        if folder.done.exists():
            print(f"The run in {path} has already finished.")
        else:
            write_json(folder.info, info)
            _train(experiment, site, folder, stop, echo)
        for leftover in (folder.checkpoint("resume"), folder.failure, *path.glob(".*.tmp")):
            leftover.unlink(missing_ok=True)


def _train(
    experiment: Experiment, site: Site, folder: RunFolder, stop: StopFlag, echo: bool
) -> None:
    with _logging_to(folder, echo):
        trainer = Trainer(experiment, folder, site, stop)
        about = trainer.description
        log.info("%s; %s protocol, %s split.", experiment.spec, about["protocol"], about["split"])
        log.info("%(backbone)s, weights %(weights)s, %(precision)s on %(device)s.", about)
        log.info("hparams: %s", msgspec.json.encode(experiment.hparams).decode())
        if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
            log.info("CUDA_VISIBLE_DEVICES=%s", visible)
        for note in experiment.settings.dataset.notes:
            log.info("note: %s", note)
        stop.install()
        try:
            trainer.run()
        except Diverged as error:
            write_json(folder.failure, Failure("diverged", str(error)))
            folder.checkpoint("resume").unlink(missing_ok=True)
            raise

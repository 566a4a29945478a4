"""One attempt at a run: training it from its last save, with its log."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
import torch
from tqdm.contrib.logging import logging_redirect_tqdm

from dgfreq.errors import Diverged, Restart
from dgfreq.files import digest, read_json, write_json
from dgfreq.runs.folder import Failure, RunFolder, state_folder
from dgfreq.runs.resolved import RunInfo
from dgfreq.signals import StopFlag
from dgfreq.spec import Site
from dgfreq.training.acceleration import FastStepFailed, accelerate_updates, compile_augmentation
from dgfreq.training.experiment import Experiment
from dgfreq.training.loop import Trainer
from dgfreq.training.splits import describe_splits


@contextlib.contextmanager
def _log_of(folder: RunFolder, echo: bool) -> Iterator[logging.Logger]:
    log = logging.Logger("dgfreq", logging.INFO)
    file = logging.FileHandler(folder.log, encoding="utf-8")
    log.handlers = [file, logging.StreamHandler(sys.stdout)] if echo else [file]
    with contextlib.closing(file), logging_redirect_tqdm([log] if echo else []):
        yield log


def _fallback_file(folder: RunFolder, experiment: Experiment, compiled: bool) -> Path:
    """Says why fast steps failed, to all runs of a sweep whose steps would be made alike."""
    gpu = experiment.device.type == "cuda" and torch.cuda.get_device_name(experiment.device)
    model = experiment.spec.algorithm, experiment.hparams["backbone"], experiment.settings.run.code
    key = digest(model, experiment.precision, compiled, gpu, str(torch.__version__))
    sweep = state_folder(folder.path.parent)
    return (sweep if sweep.is_dir() else folder.path) / f".fallback-{key}"


def train(
    experiment: Experiment,
    folder: RunFolder,
    site: Site,
    stop: StopFlag,
    info: RunInfo,
    echo: bool,
    peers: int,
) -> None:
    if site.compile != "auto" or not folder.checkpoint("resume").exists():
        info.compiled = site.compile == "on"
    fallback_file = _fallback_file(folder, experiment, info.compiled)
    info.fallback = info.fallback or read_json(fallback_file, str) or ""
    compile_augmentation(experiment, "on" if info.compiled else site.compile, peers)
    if not info.fallback:
        accelerate_updates(experiment, info.compiled)
    write_json(folder.info, info)
    with _log_of(folder, echo) as log:
        trainer = Trainer(experiment, folder, site, stop, info, log)
        _introduce(trainer)
        stop.install()
        try:
            trainer.run()
        except FastStepFailed as error:
            write_json(fallback_file, f"Step {trainer.state.step} failed ({error}).")
            # After a broken recording, torch's generators may be unusable in this process.
            raise Restart(
                f"A fast step failed ({error}). Run the same command to go on in plain steps."
            ) from None
        except Diverged as error:
            write_json(folder.failure, Failure("diverged", str(error)))
            folder.checkpoint("resume").unlink(missing_ok=True)
            raise


def _introduce(trainer: Trainer) -> None:
    experiment, log, about = trainer.experiment, trainer.log, trainer.description
    dataset = experiment.settings.dataset
    log.info("%s; %s protocol, %s split.", experiment.spec, about.protocol, about.split)
    how = f"{about.precision} on {about.device}"
    log.info("%s, weights %s, %s.", about.backbone, about.weights, how)
    drawn = about.searched if experiment.spec.hparams_seed else ()
    chosen = {
        k: v for k, v in experiment.hparams.items() if k in (*experiment.spec.hparams, *drawn)
    }
    log.info("hparams set or drawn: %s. run.json has all.", msgspec.json.encode(chosen).decode())
    log.info("%s", describe_splits(dataset, experiment.data, [experiment.splits]))
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        log.info("CUDA_VISIBLE_DEVICES=%s", visible)
    for note in dict.fromkeys((*experiment.settings.notes, *dataset.notes)):
        log.info("note: %s", note)
    if about.fallback:
        log.info("note: This run takes plain steps, since fast ones failed. %s", about.fallback)
    if about.resumed_from:
        log.info(
            "note: This run is resumed under other code, and tables will mark it. Its earlier "
            "steps ran with %s.",
            ", ".join(about.resumed_from),
        )

"""One attempt at a run: training it from its last save, with its log."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator

import msgspec
from tqdm.contrib.logging import logging_redirect_tqdm

from dgfreq.errors import Diverged
from dgfreq.files import write_json
from dgfreq.runs.folder import Failure, RunFolder, RunInfo
from dgfreq.signals import StopFlag
from dgfreq.spec import Site
from dgfreq.training.acceleration import FastStepFailed, accelerate, compiles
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


def train(
    make: Callable[[], Experiment],
    folder: RunFolder,
    site: Site,
    stop: StopFlag,
    info: RunInfo,
    echo: bool,
    peers: int,
) -> None:
    experiment = make()
    if site.compile != "auto" or not folder.checkpoint("resume").exists():
        info.compiled = compiles(site.compile, experiment.device, peers * experiment.schedule.steps)
    if not info.fallback:
        accelerate(experiment, info.compiled)
    write_json(folder.info, info)
    with _log_of(folder, echo) as log:
        trainer = Trainer(experiment, folder, site, stop, info, log)
        _introduce(trainer)
        stop.install()
        try:
            try:
                trainer.run()
                return
            except FastStepFailed as error:
                info.fallback = str(error)
            finally:
                experiment.fast = None  # It refers back, and so would keep a GPU's memory in use.
            log.info("note: The %s. The run goes on plainly from its last save.", info.fallback)
            write_json(folder.info, info)
            del trainer, experiment
            Trainer(make(), folder, site, stop, info, log).run()
        except Diverged as error:
            write_json(folder.failure, Failure("diverged", str(error)))
            folder.checkpoint("resume").unlink(missing_ok=True)
            raise


def _introduce(trainer: Trainer) -> None:
    experiment, log, about = trainer.experiment, trainer.log, trainer.description
    dataset = experiment.settings.dataset
    log.info("%s; %s protocol, %s split.", experiment.spec, about.protocol, about.split)
    how = f"{about.precision} on {about.device}, {about.step_mode} steps"
    log.info("%s, weights %s, %s.", about.backbone, about.weights, how)
    log.info("hparams: %s", msgspec.json.encode(experiment.hparams).decode())
    log.info("%s", describe_splits(dataset, experiment.data, [experiment.splits]))
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        log.info("CUDA_VISIBLE_DEVICES=%s", visible)
    for note in dict.fromkeys((*experiment.settings.notes, *dataset.notes)):
        log.info("note: %s", note)
    if about.resumed_from:
        log.info(
            "note: This run is resumed under other code, and tables will mark it. Its earlier "
            "steps ran with %s.",
            ", ".join(about.resumed_from),
        )

"""Telling others how a run is going: TensorBoard, and whatever plugins register."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dgfreq.registry import CALLBACKS
from dgfreq.runs.record import Record
from dgfreq.spec import Site, target_name


class Callback:
    """Receives a run's losses and accuracies. It never sees the model, so it changes no result.

    One is made each time that a run starts or resumes.

    Attributes:
        run: what the run's records share, such as `args` and `hparams`.
        folder: the run's own.
        first_step: above 0 if the run resumes. What was logged from that step on will come again.
    """

    def __init__(self, run: Record, folder: Path, first_step: int) -> None:
        self.run, self.folder, self.first_step = run, folder, first_step

    @property
    def title(self) -> str:
        """Such as "PhaMa on PACS, target A, seed 0, draw 0"."""
        args = self.run.args
        where = f"{self.run.dataset_title}, target {target_name(self.run.domains, args.test_envs)}"
        return f"{args.algorithm} on {where}, seed {args.trial_seed}, draw {args.hparams_seed}"

    def start(self) -> None:
        """Called before anything is logged."""

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Called with "train/loss" and so on for each step, and with "eval/…" when evaluated."""

    def flush(self) -> None:
        """Called before the run saves. Steps up to here will not be repeated."""

    def close(self) -> None:
        """Called when the run ends or stops, for whatever reason."""


class TensorBoard(Callback):
    def start(self) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # TensorBoard names a curve after its folder.
        folder = self.folder / "tensorboard" / re.sub(r"[^\w+,. -]", "_", self.title)[:80]
        self.writer = SummaryWriter(folder, purge_step=self.first_step, flush_secs=10)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def flush(self) -> None:
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


class Callbacks:
    """All of a run's callbacks. One that fails is dropped: a lost curve must not end a run."""

    def __init__(self, run: Record, folder: Path, site: Site, log: logging.Logger) -> None:
        self.run, self.folder, self.logger = run, folder, log
        self.classes = [CALLBACKS.get(name) for name in CALLBACKS.names()]
        if site.tensorboard:
            self.classes.append(TensorBoard)
        self.active: list[Callback] = []

    def call(self, method: str, *arguments: Any) -> None:
        for callback in list(self.active):
            try:
                getattr(callback, method)(*arguments)
            except Exception as error:  # A plugin's, or its library's.
                self.active.remove(callback)
                name = type(callback).__name__
                self.logger.info("note: The callback %s failed, and is now off: %r", name, error)

    def start(self, first_step: int) -> None:
        self.active = [cls(self.run, self.folder, first_step) for cls in self.classes]
        self.call("start")

    def after_step(self, step: int, values: Mapping[str, float]) -> None:
        if self.active:
            self.call("log", step, {f"train/{name}": value for name, value in values.items()})

    def after_evaluation(self, step: int, scores: Mapping[str, Any]) -> None:
        def named(key: str) -> str:
            return re.sub(r"^env(\d+)", lambda match: self.run.domains[int(match[1])], key)

        numbers = {f"eval/{named(k)}": v for k, v in scores.items() if isinstance(v, float)}
        self.call("log", step, numbers)

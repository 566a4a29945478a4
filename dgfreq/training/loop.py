"""The training loop, which can be killed at any moment and resumed exactly."""

import logging
import math
import resource
import sys
import time
from typing import Any

import msgspec
import torch
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

from dgfreq.errors import Diverged, Interrupted, UserError
from dgfreq.files import write_bytes, write_json
from dgfreq.metrics import Predictions
from dgfreq.runs.folder import Progress, RunFolder
from dgfreq.runs.migrate import rightly_named, upgrade_resume
from dgfreq.runs.predictions import CHECKPOINTS, write_predictions
from dgfreq.runs.resolved import RunInfo
from dgfreq.spec import Site
from dgfreq.training import checkpoints
from dgfreq.training.callbacks import Callbacks
from dgfreq.training.experiment import Experiment
from dgfreq.training.identity import description
from dgfreq.training.scores import evaluate, probe_gradients, selection_score, to_store
from dgfreq.training.shared_head import probe_head
from dgfreq.training.weight_averaging import averaging_for

# Reading the logged values makes the host wait for the device, so it is done this rarely.
_SETTLE_STEPS = 50
_PROGRESS_SECONDS = 10


class TrainerState(msgspec.Struct):
    """What a run saves, beside the algorithm's state, in order to resume.

    Attributes:
        step: the updates done.
        evaluated: the updates that were done when the last evaluation ended.
        logged: the sum and the count of each logged value since the last evaluation.
        update_seconds: the time spent in updates since then.
        step_mode: how the latest step was taken.
    """

    step: int = 0
    evaluated: int = 0
    finished: bool = False
    records: list[dict[str, Any]] = []
    spectra: list[dict[str, Any]] = []
    logged: dict[str, tuple[float, int]] = {}
    seconds: float = 0.0
    update_seconds: float = 0.0
    step_mode: str = "plain"


class Trainer:
    """`resume.pt` is the truth. It is written before any model, which is published from it.

    Saving makes a GPU wait, so otherwise it goes by the clock. A run that is killed writes its
    records since the last save again.
    """

    def __init__(
        self,
        experiment: Experiment,
        folder: RunFolder,
        site: Site,
        stop: Any,
        info: RunInfo,
        log: logging.Logger,
    ) -> None:
        self.experiment, self.folder, self.site, self.stop = experiment, folder, site, stop
        self.log, experiment.stop = log, stop
        self.algorithm, self.schedule = experiment.algorithm, experiment.schedule
        self.description = description(experiment, info, site.data_dir, str(folder.path))
        self.averaging = averaging_for(experiment)
        self.callbacks = Callbacks(self.description, folder.path, site, log)
        self.state = TrainerState()
        self._unsettled: list[dict[str, Any]] = []
        self._saved_at: tuple[int, int] | None = None
        self._clock = self._saved = self._reported = time.monotonic()

    def run(self) -> None:
        """Train to the end."""
        if self.folder.checkpoint("resume").exists():
            self._restore()
        elif self.experiment.hparams["probe_start"] and self.algorithm.TRAINS:
            probe_head(self.experiment, self.stop)
        self.callbacks.start(self.state.step)
        try:
            self._remaining_steps()
        finally:
            self.callbacks.call("close")
        write_bytes(self.folder.done, b"done")

    def _remaining_steps(self) -> None:
        state = self.state
        bar = tqdm(total=self.schedule.steps, initial=state.step, unit="step", disable=None)
        with bar:
            while not state.finished:
                step = state.step
                if step > state.evaluated and self.schedule.evaluates(step - 1):
                    self._evaluate(step - 1)
                    continue
                if self.stop or time.monotonic() - self._saved >= self.site.save_interval:
                    self._save()
                if self.stop:
                    raise Interrupted
                self._update(step)
                bar.update()

    def _update(self, step: int) -> None:
        self._unsettled.append(self.experiment.step(step))
        if self.state.step_mode != self.experiment.step_mode:
            self.state.step_mode = self.experiment.step_mode
            self.log.info("From step %d: %s steps.", step, self.state.step_mode)
        self.averaging.after_step(step)
        self.state.step += 1
        if len(self._unsettled) >= _SETTLE_STEPS or self.experiment.device.type == "cpu":
            self._settle()

    def _tick(self) -> float:
        """Count the time since the last call, and let `sweep status` know now and then."""
        now = time.monotonic()
        elapsed, self._clock = now - self._clock, now
        self.state.seconds += elapsed
        if now - self._reported > _PROGRESS_SECONDS:
            self._report()
        return elapsed

    def _report(self) -> None:
        self._reported = time.monotonic()
        progress = Progress(self.state.step, self.schedule.steps, self.state.seconds)
        write_json(self.folder.progress, progress)

    def _settle(self) -> None:
        unsettled, self._unsettled = self._unsettled, []
        for step, values in enumerate(unsettled, start=self.state.step - len(unsettled)):
            numbers = {name: float(value) for name, value in values.items()}
            for name, number in numbers.items():
                if not math.isfinite(number):
                    raise Diverged(
                        f"The run diverged: {name} is {number} at step {step}. Lower the learning "
                        "rate or the method's loss weight."
                    )
                total, count = self.state.logged.get(name, (0.0, 0))
                self.state.logged[name] = total + number, count + 1
            self.callbacks.after_step(step, numbers)
        self.state.update_seconds += self._tick()

    def _save(self) -> None:
        """Only once at each point of the run, since SWAD's last evaluation changes the model."""
        if self._saved_at == (point := (self.state.step, self.state.evaluated)):
            return
        self._settle()
        self.callbacks.call("flush")
        contents = {
            "trainer": msgspec.structs.asdict(self.state),
            "algorithm": self.algorithm.training_state(),
            "averaging": self.averaging.state_dict(),
            "frozen": self._frozen_sum(),
        }
        checkpoints.save([self.folder.checkpoint("resume")], contents)
        self._report()
        self._saved, self._saved_at = time.monotonic(), point
        self._tick()

    def _frozen_sum(self) -> float:
        """Frozen modules are not stored, so this shows whether they were made again alike."""
        weights = self.algorithm.frozen_weights().values()
        return float(sum(weight.abs().sum(dtype=torch.float64) for weight in weights))

    def _restore(self) -> None:
        contents = checkpoints.read(self.folder.checkpoint("resume"))
        upgrade_resume(contents, self.experiment.hparams)
        if not math.isclose(contents.get("frozen", self._frozen_sum()), self._frozen_sum()):
            raise UserError(
                f"The frozen modules of the run in {self.folder.path} are not those that it "
                "started with. Restore what `build` reads, or choose another --output_dir."
            )
        self.state = TrainerState(**contents["trainer"])
        saved, device = contents["algorithm"], self.experiment.device
        # Optimisers move their state themselves, and keep Adam's step counts on the CPU.
        for key in [key for key in saved if "optimizer" not in key]:
            saved[key] = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), saved[key])
        self.algorithm.load_training_state(saved)
        self.averaging.load_state_dict(contents["averaging"])
        self.log.info("Resuming after %d of %d steps.", self.state.step, self.schedule.steps)
        if self.state.evaluated == self.state.step:
            self._publish()

    def _evaluate(self, step: int) -> None:
        state, experiment = self.state, self.experiment
        last = step == self.schedule.steps - 1
        self._settle()
        try:
            with self.averaging.reported_model():
                probes = experiment.spec.gradient_probe
                spectra = probe_gradients(experiment, self.stop) if probes else []
                outcome = self.averaging.evaluate(step, last, self.stop, self._save)
        except Interrupted:
            self._save()
            raise
        evaluation, is_recorded, last = outcome
        self._tick()
        scores, epoch = evaluation.scores, self.schedule.epoch(step)
        means = {name: total / count for name, (total, count) in state.logged.items()}
        select_by = experiment.hparams.get("select_by", "accuracy")
        brief = {k: v for k, v in scores.items() if k.endswith(("acc", "loss", "mce", select_by))}
        shown = (f"{k} {v:.4f}" for k, v in (means | brief).items() if isinstance(v, float))
        self.log.info("step %d  epoch %.2f  %s", step, epoch, "  ".join(shown))
        self.callbacks.after_evaluation(step, scores)
        if is_recorded:
            record = msgspec.structs.replace(
                self.description,
                step=self.schedule.steps - 1 if last else step,
                epoch=epoch,
                step_time=state.update_seconds / (state.step - state.evaluated),
                step_mode=state.step_mode,
                seconds=state.seconds,
                mem_gb=_peak_memory(experiment.device),
            )
            state.records = [*map(rightly_named, state.records), record.line(scores, means)]
        state.spectra += [{"step": step, "epoch": epoch} | spectrum for spectrum in spectra]
        state.evaluated, state.finished = state.step, last
        state.logged, state.update_seconds = {}, 0.0
        if self._checkpoints_due():
            self._save()
        self._publish(evaluation.predictions)

    def _checkpoints_due(self) -> list[str]:
        """The names under which the model that has just been evaluated is kept."""
        names = ["last"] if self.state.finished else []
        if self.experiment.spec.save_model_every_checkpoint:
            names.append(f"step{self.state.step - 1}")
        if self.state.records and self._last_is_selected():
            names.append("selected")
        return names

    def _publish(self, predictions: dict[int, Predictions] | None = None) -> None:
        """Write what follows from the evaluation that has just ended. Safe to repeat."""
        state, spec, step = self.state, self.experiment.spec, self.state.step - 1
        names = self._checkpoints_due()
        if names and not spec.skip_model_save:
            with self.averaging.reported_model():
                contents = checkpoints.model_contents(self.experiment, step)
                checkpoints.save([self.folder.checkpoint(name) for name in names], contents)
        for name in set(names).intersection(CHECKPOINTS):
            if predictions is None:  # The run has resumed.
                with self.averaging.reported_model():
                    predictions = evaluate(self.experiment, self.stop, last=False).predictions
            write_predictions(self.folder.path, name, to_store(self.experiment, predictions, step))
        if state.spectra:
            write_json(self.folder.gradient_spectra, state.spectra)
        if state.records:
            self.folder.write_results(state.records)
        self._tick()

    def _last_is_selected(self) -> bool:
        if self.description.single_source:
            return True
        scores = [selection_score(self.experiment, record) for record in self.state.records]
        return self.experiment.settings.protocol.best_evaluation(scores) == len(scores) - 1


def _peak_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30

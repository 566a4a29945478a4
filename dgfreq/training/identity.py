"""Whether a folder holds the run that is asked for, and what its records say about it."""

import json
from typing import Any

import msgspec
import numpy as np
import torch

from dgfreq.protocols import protocol_named
from dgfreq.runs.record import FORMAT_VERSION, UNRECORDED, Args, Record
from dgfreq.runs.resolved import ResolvedRun, RunInfo
from dgfreq.spec import RunSpec, canonical
from dgfreq.training.code import code_version, current_libraries
from dgfreq.training.experiment import Experiment
from dgfreq.training.settings import Settings

# They say what is kept on disk or shown, and change no result.
_NO_PART_OF_A_COMMAND = (
    "save_model_every_checkpoint",
    "skip_model_save",
    "gradient_probe",
    "row_name",
)


def _command(spec: RunSpec) -> dict[str, Any]:
    return {k: v for k, v in msgspec.structs.asdict(spec).items() if k not in _NO_PART_OF_A_COMMAND}


def differences(stored: ResolvedRun, wanted: ResolvedRun) -> list[str]:
    """How a stored run differs from the one that is asked for, apart from data and code."""
    has_other_weights = "@" in (stored.weights or "") and stored.weights != wanted.weights
    if _command(stored.spec) == _command(wanted.spec) and not has_other_weights:
        return []  # The same command always resumes its run, even if a default has changed.

    def identity(run: ResolvedRun) -> dict[str, Any]:
        protocol = protocol_named(run.spec.protocol)
        # Without a share, some protocols use an official split, which no share is the same as.
        usual_share = None if protocol.official_splits else protocol.holdout_fraction
        precision = "auto" if wanted.spec.precision == "auto" else run.precision
        run = run.replace(dataset_fingerprint="", split="", code={}, precision=precision)
        return canonical(run.identity()) | {
            "holdout_fraction": run.spec.holdout_fraction or usual_share,
            "val_envs": list(run.spec.val_envs),
        }

    old, new = identity(stored), identity(wanted)
    names = [name for name in old | new if old.get(name) != new.get(name)]
    return [f"{k} was {old.get(k, 'not set')}, now {new.get(k, 'not set')}" for k in names]


def edited_pieces(stored: RunInfo, today: Settings) -> list[str]:
    """The pieces of code that have another version than when the run last started."""
    before, now = stored.source, today.run.code
    edited = {k for k in before | now if before.get(k) not in (now.get(k), UNRECORDED)}
    for piece, code in list(today.user_code.items())[:1]:
        if code.changed_among(stored.reads):
            edited.add(piece)
    return sorted(edited)


def started(run: ResolvedRun, today: Settings, data_dir: str | None) -> RunInfo:
    """The description of a new run."""
    return RunInfo.of(
        run,
        data_dir=data_dir,
        threads=torch.get_num_threads(),
        source=today.run.code,
        libraries=current_libraries(),
    )


def resumed(stored: RunInfo, today: Settings, same_code: bool) -> RunInfo:
    """A run keeps the settings and the precision that it started with, and notes other code."""
    edited, code = edited_pieces(stored, today), dict(stored.code)
    other = [f"{k} {old}" for k, old in stored.libraries.items() if current_libraries()[k] != old]
    for piece in () if same_code else edited:
        other.append(f"{piece} {stored.source.get(piece, 'absent')}")
        # Neither version's result, so it gets a row of its own.
        code[piece] = f"{code.get(piece, 'absent')} then {today.run.code.get(piece, 'absent')}"
    return stored.replace(
        code=code,
        source=today.run.code,
        reads={} if edited else stored.reads,
        vouched=stored.vouched or (same_code and bool(edited)),
        resumed_from=tuple(dict.fromkeys((*stored.resumed_from, *other))),
        libraries=current_libraries(),
    )


def description(
    experiment: Experiment, info: RunInfo, data_dir: str | None, output_dir: str
) -> Record:
    """What all records of the run share."""
    spec, dataset, device = info.spec, experiment.settings.dataset, experiment.device
    flags = {k: v for k, v in msgspec.structs.asdict(spec).items() if k in Args.__struct_fields__}
    flags["hparams"] = json.dumps(spec.hparams) if spec.hparams else None
    flags["holdout_fraction"] = experiment.splits.fraction
    sources = experiment.data.labels[np.concatenate(experiment.schedule.sources)]
    return Record(
        args=Args(**flags, data_dir=data_dir, output_dir=output_dir),
        hparams=info.hparams,
        format_version=FORMAT_VERSION,
        run_id=info.run_id,
        row_id=info.row_id,
        protocol=spec.protocol,
        searched=info.searched,
        by_target=spec.by_target,
        choice=spec.choice,
        steps=experiment.schedule.steps,
        evaluate_every=info.settings()["checkpoint_freq"],
        backbone=info.hparams.get("backbone", ""),
        weights=info.weights,
        precision=info.precision,
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        fallback=info.fallback,
        start=experiment.start,
        derived_from=info.derived_from,
        code=info.code,
        reads=info.reads,
        vouched=info.vouched,
        code_version=code_version(),
        resumed_from=info.resumed_from,
        dataset_title=dataset.title,
        dataset_fingerprint=info.dataset_fingerprint,
        domains=info.domains,
        val_envs=tuple(experiment.splits.val_envs),
        split=info.split,
        chance_acc=float(np.bincount(sources).max() / len(sources)),
        downscaled_images=experiment.data.downscaled,
        downscaling="decoded smaller",
        single_source=dataset.SINGLE_SOURCE,
        partial_data=experiment.data.partial,
        probe=dataset.PROBE,
        caveats=experiment.splits.caveats,
    )

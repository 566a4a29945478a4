"""What all records of a run share."""

import json

import msgspec
import numpy as np
import torch

from dgfreq.files import code_version
from dgfreq.runs.folder import FORMAT_VERSION, RunInfo
from dgfreq.runs.record import Args, Record
from dgfreq.training.experiment import Experiment


def description(
    experiment: Experiment, info: RunInfo, data_dir: str | None, output_dir: str
) -> Record:
    """What all records of the run share."""
    spec, hparams, dataset = experiment.spec, experiment.hparams, experiment.settings.dataset
    flags = {k: v for k, v in msgspec.structs.asdict(spec).items() if k in Args.__struct_fields__}
    flags["hparams"] = json.dumps(spec.hparams) if spec.hparams else None
    flags["holdout_fraction"] = experiment.splits.fraction
    cuda, steps, every = (
        experiment.device.type == "cuda",
        experiment.schedule.steps,
        experiment.schedule.frequency,
    )
    sources = experiment.data.labels[np.concatenate(experiment.schedule.sources)]
    return Record(
        args=Args(**flags, data_dir=data_dir, output_dir=output_dir),
        hparams=hparams,
        format_version=FORMAT_VERSION,
        protocol=spec.protocol,
        searched=experiment.settings.searched,
        by_target=spec.by_target,
        choice=spec.choice,
        steps=steps,
        evaluate_every=every and min(every, max(1, steps - 1)),
        backbone=hparams["backbone"],
        weights=experiment.settings.architecture.weights,
        precision=experiment.precision,
        device=torch.cuda.get_device_name(experiment.device) if cuda else "cpu",
        step_mode=getattr(experiment.fast, "mode", "plain"),
        fallback=info.fallback,
        start=experiment.start,
        code=info.code,
        vouched=info.vouched,
        code_version=code_version(),
        resumed_from=info.resumed_from,
        dataset_title=dataset.title,
        dataset_fingerprint=experiment.splits.fingerprint,
        domains=tuple(dataset.domain_names()),
        split=experiment.splits.kind,
        chance_acc=float(np.bincount(sources).max() / len(sources)),
        downscaled_images=experiment.data.downscaled,
        single_source=dataset.SINGLE_SOURCE,
        partial_data=experiment.data.partial,
        probe=dataset.PROBE,
        caveats=experiment.splits.caveats,
    )

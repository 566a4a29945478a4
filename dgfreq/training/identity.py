"""When two commands mean the same experiment, and what a run remembers of its code."""

from typing import Any

import msgspec
import torch

from dgfreq.runs.folder import FORMAT_VERSION, RunInfo
from dgfreq.runs.migrate import UNRECORDED
from dgfreq.spec import RunSpec, Site
from dgfreq.training.code import current_libraries
from dgfreq.training.settings import Settings

# They say what is kept on disk, and change no result.
_KEEPING = ("save_model_every_checkpoint", "skip_model_save", "gradient_probe")


def _command(spec: RunSpec) -> dict[str, Any]:
    fields = msgspec.structs.asdict(spec)
    return {k: v for k, v in fields.items() if k not in (*_KEEPING, "code", "row_name")}


def _experiment(settings: Settings) -> dict[str, Any]:
    spec, protocol = settings.spec, settings.protocol
    # Without a share, some protocols use an official split, which no share is the same as.
    usual_share = None if protocol.official_splits else protocol.holdout_fraction
    return settings.training() | {
        "test_envs": list(spec.test_envs),
        "seed": spec.seed,
        "holdout_fraction": spec.holdout_fraction or usual_share,
    }


def differences(stored: RunInfo, wanted: Settings) -> list[str]:
    """How a stored run differs from the one that is asked for, apart from data and code."""
    if _command(stored.spec) == _command(wanted.spec):
        return []  # The same command always resumes its run, even if a default has changed.
    old, new = _experiment(wanted.as_started(stored)), _experiment(wanted)
    if wanted.spec.precision != "auto":
        old["precision"], new["precision"] = stored.precision, wanted.spec.precision
    names = [name for name in old | new if old.get(name) != new.get(name)]
    return [f"{k} was {old.get(k, 'not set')}, now {new.get(k, 'not set')}" for k in names]


def edited_parts(stored: RunInfo, wanted: Settings) -> list[str]:
    """The pieces of code that have another version than when the run last started."""
    before = stored.source or wanted.as_started(stored).code
    parts = sorted(before.keys() | wanted.code.keys())
    return [part for part in parts if before.get(part) not in (wanted.code.get(part), UNRECORDED)]


def started(settings: Settings, site: Site, fingerprint: str, precision: str) -> RunInfo:
    """The description of a new run. A sweep has planned its code, which vouched edits keep."""
    code = settings.spec.code or settings.code
    return RunInfo(
        format_version=FORMAT_VERSION,
        spec=settings.spec,
        hparams=settings.hparams,
        dataset_fingerprint=fingerprint,
        data_dir=site.data_dir,
        precision=precision,
        threads=torch.get_num_threads(),
        searched=settings.searched,
        evaluate_every=settings.evaluate_every,
        code=code,
        source=settings.code,
        vouched=code != settings.code,
        libraries=current_libraries(),
    )


def resumed(stored: RunInfo, settings: Settings, same_code: bool) -> RunInfo:
    """A run keeps the settings and the precision that it started with, and notes other code."""
    first, edited = settings.as_started(stored), edited_parts(stored, settings)
    libraries = stored.libraries or {"dgfreq": "0.1.0"}
    other = [f"{name} {old}" for name, old in libraries.items() if current_libraries()[name] != old]
    code = dict(first.code)
    for part in edited:
        if not same_code:
            other.append(f"{part} {(stored.source or code).get(part, 'absent')}")
            # Neither version's result, so it gets a row of its own.
            code[part] = f"{code.get(part, 'absent')} then {settings.code.get(part, 'absent')}"
    return msgspec.structs.replace(
        stored,
        format_version=FORMAT_VERSION,
        hparams=first.hparams,
        searched=first.searched,
        evaluate_every=first.evaluate_every,
        code=code,
        source=settings.code,
        vouched=stored.vouched or (same_code and bool(edited)),
        resumed_from=tuple(dict.fromkeys((*stored.resumed_from, *other))),
        libraries=current_libraries(),
    )

"""Finding a method's bugs by training it briefly on tiny data."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch

from dgfreq.checks import state, training
from dgfreq.checks.trial import Trial, Unsound, origin
from dgfreq.errors import UserError

# These faults would leave a sweep with wrong numbers and no error.
_OF_RESULTS = (state.resumes, state.reloads, state.predicts_each_image_alone)
_OF_TRAINING = (
    training.learns,
    training.trains_every_parameter,
    training.uses_its_hyperparameters,
    training.suits_a_gpu,
)


class Finding(NamedTuple):
    kind: Literal["sound", "unsound", "error"]
    text: str


def _explained(error: Exception) -> str:
    if isinstance(error, UserError):
        return f"{error}{origin(error)}"
    reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    if any(word in reason.lower() for word in ("cuda", "nvidia")):
        return f"It would fail on a CPU{origin(error)}. Use `images.device`, not CUDA. {reason}"
    return f"It fails{origin(error)} with {reason}. If it needs another backbone, give --hparams."


def findings(name: str, hparams: Mapping[str, Any], quick: bool = False) -> Iterator[Finding]:
    """The result of each check in turn. An error ends them, since the others would meet it too."""
    trial, threads = Trial(name, hparams, quick), torch.get_num_threads()
    torch.set_num_threads(1)  # More would not be faster, and might add in another order.
    try:
        for check in _OF_RESULTS if quick else _OF_RESULTS + _OF_TRAINING:
            try:
                yield Finding("sound", check(trial))
            except Unsound as fault:
                yield Finding("unsound", str(fault))
    except Exception as error:
        yield Finding("error", _explained(error))
    finally:
        torch.set_num_threads(threads)

"""Checks that a method's results are what they seem, whatever is saved, resumed or batched."""

import tempfile
import types
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dgfreq.algorithms import Algorithm
from dgfreq.algorithms.attributes import attributes
from dgfreq.checks.trial import Trial, Unsound, first_images, logits, take
from dgfreq.errors import UserError
from dgfreq.training import checkpoints

# What the trainer sets before each step, or saves in another way.
_OF_THE_TRAINER = ("optimizer_tracker", "has_used_backward", "_seed", "_varying")
_KEEP_IT = "Keep it in a buffer (`register_buffer`) that `build` makes"


def _values(method: Algorithm) -> dict[str, Any]:
    """Each number, text and array that the method or its class holds, in a form to compare."""
    shared = {k: v for cls in type(method).__mro__[::-1] for k, v in vars(cls).items()}
    holder = types.SimpleNamespace(**{k: v for k, v in shared.items() if not k.startswith("__")})
    values = {}
    for path, value in (*attributes(holder), *attributes(method)):
        if isinstance(value, Tensor):
            value = value.detach().to_dense().double().numpy()
        if isinstance(value, np.ndarray | np.generic | float | int | str):
            values[path] = np.asarray(value).tobytes()
    return {path: value for path, value in values.items() if not path.startswith(_OF_THE_TRAINER)}


def _differing(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    return [path for path in first | second if first.get(path) != second.get(path)]


def _named(trial: Trial, paths: list[str]) -> str:
    attributes = dict.fromkeys(path.partition("[")[0] for path in paths)
    return ", ".join(map(trial.attribute, list(attributes)[:4]))


def _through_a_file(contents: dict[str, Any], read: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.save([path := Path(folder, "checkpoint.pt")], contents)
        return read(path)


def resumes(trial: Trial) -> str:
    before, after = ((0, 1), (2,)) if trial.quick else ((0, 1, 2), (3, 4, 5))
    whole = trial.start()
    take(whole, before)
    at_the_save = _values(whole.algorithm)
    try:
        saved = _through_a_file({"state": whole.algorithm.training_state()}, checkpoints.read)
    except UserError:
        raise Unsound(
            "It cannot resume: `training_state` may hold only tensors, numbers and text, in lists "
            f"and dictionaries{trial.lines_with('def training_state')[0]}."
        ) from None
    expected, at_the_end = take(whole, after), _values(whole.algorithm)

    resumed = trial.start()
    try:
        resumed.algorithm.load_training_state(saved["state"])
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:300]
        raise Unsound(f"It cannot resume, since `build` makes other weights. {reason}") from None
    lost = _differing(at_the_save, _values(resumed.algorithm))
    try:
        logs_the_same = repr(take(resumed, after)) == repr(expected)
        weights = (run.algorithm.state_dict().values() for run in (whole, resumed))
        is_same = (logs_the_same or trial.quick) and all(map(torch.equal, *weights))
    except (AttributeError, TypeError, LookupError):  # It needs what was lost.
        is_same = False
    # What each step overwrites is no loss. A counter is, even if it has no effect yet.
    lasting = set(_differing(at_the_end, _values(resumed.algorithm)))
    still_lost = [path for path in lost if path in lasting]
    if is_same and (trial.quick or not still_lost):
        return "A resumed run equals an uninterrupted one."
    cause = (
        "No attribute is to blame, so look for a global variable, or for a random generator other "
        "than `self.rng` and `self.host_rng`."
    )
    if lost:
        cause = f"The state in {_named(trial, still_lost or lost)} is lost. {_KEEP_IT}"
        cause += ", or extend `training_state` and `load_training_state`."
    raise Unsound(f"A resumed run differs from an uninterrupted one. {cause}")


def _agree(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).norm() <= 1e-4 * first.norm())


def reloads(trial: Trial) -> str:
    run = trial.start()
    take(run, range(3))
    images, contents = first_images(run), checkpoints.model_contents(run, 2)
    try:
        loaded = _through_a_file(contents, checkpoints.load)
        if _agree(logits(run.algorithm, images), logits(loaded, images)):
            return "The saved model gives the trained one's logits."
        problem = ""
    except UserError as error:
        problem = str(error)
    fresh = trial.start().algorithm
    fresh.load_state_dict(contents["weights"], strict=False)
    fresh.steps = run.algorithm.steps
    if lost := _differing(_values(run.algorithm), _values(fresh)):
        problem = f"It lacks {_named(trial, lost)}. {_KEEP_IT}."
    raise Unsound(f"The saved model gives other logits than the trained one. {problem}")


def predicts_each_image_alone(trial: Trial) -> str:
    if trial.method.EVAL_BATCH:
        return "It says, with EVAL_BATCH, that a prediction depends on other images."
    run = trial.start()
    take(run, range(2))
    method, images = run.algorithm, first_images(run)
    expected, others = logits(method, images), torch.cat([images[:2], 1 - images[2:] ** 2])
    for cause, found in (
        ("what was predicted before", logits(method, images, earlier=others)[:2]),
        ("the other images in its batch", logits(method, others)[:2]),
    ):
        if not _agree(expected[:2], found):
            raise Unsound(
                f"A prediction depends on {cause}{trial.lines_with('def predict')[0]}. If that is "
                "meant, set EVAL_BATCH, so that evaluation shuffles and fixes the batch's size."
            )
    return "A prediction depends neither on its batch nor on earlier ones."

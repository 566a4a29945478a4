"""The validation and test predictions that a run keeps for a checkpoint. See docs/formats.md."""

import dataclasses
import zipfile
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from dgfreq.errors import DamagedFile, UserError
from dgfreq.files import atomic
from dgfreq.metrics import MOST_STORED_CLASSES, Predictions

if TYPE_CHECKING:
    import pandas as pd

CHECKPOINTS = ("selected", "last")


class Names(msgspec.Struct):
    """What the numbers stand for, and text columns with an entry per image, such as "image"."""

    classes: list[str]
    domains: list[str]
    columns: dict[str, list[str]]


@dataclasses.dataclass
class StoredPredictions:
    """Predictions after the update `step`.

    Attributes:
        domains: each image's domain.
        envs: the number under which records score each image. Under `given`, it is not its domain.
    """

    step: int
    names: Names
    domains: np.ndarray
    envs: np.ndarray
    is_test: np.ndarray
    predictions: Predictions


def predictions_file(run: Path | str, checkpoint: str) -> Path:
    return Path(run) / f"predictions_{checkpoint}.npz"


def write_predictions(run: Path, checkpoint: str, stored: StoredPredictions) -> None:
    arrays = vars(stored) | vars(stored.predictions)
    arrays["names"] = np.frombuffer(msgspec.json.encode(stored.names), np.uint8)
    del arrays["predictions"]
    if len(stored.names.classes) > MOST_STORED_CLASSES:
        del arrays["log_probabilities"]
    with atomic(predictions_file(run, checkpoint)) as file:
        np.savez_compressed(file, **{name: _narrow(values) for name, values in arrays.items()})


def _narrow(values: np.ndarray | int) -> Any:
    """Whole numbers in the smallest type that holds them."""
    array = np.asarray(values)
    return array.astype(np.min_scalar_type(array.max())) if array.dtype.kind == "i" else array


def read_predictions(run: Path | str, checkpoint: str) -> StoredPredictions | None:
    """None if the run has not stored them."""
    path = predictions_file(run, checkpoint)
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
        names = msgspec.json.decode(arrays.pop("names").tobytes(), type=Names)
        arrays |= {k: v.astype(np.int64) for k, v in arrays.items() if v.dtype.kind == "u"}
        step, *places = (arrays.pop(name) for name in ("step", "domains", "envs", "is_test"))
        return StoredPredictions(int(step), names, *places, Predictions(**arrays))  # type: ignore[call-arg]
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DamagedFile(f"{path} is damaged ({error}). Restore it or move it aside.") from None


def predictions(run: str | Path, checkpoint: str = "selected") -> "pd.DataFrame":
    """A run's predictions, with a row for each validation and test image. It needs no torch.

    The columns are `image` (its path in the data, or else its number), `domain`, `split` ("val" or
    "test"), `label`, `predicted`, `confidence`, `loss` and `label_rank`. Where the data has them,
    there are `subject` and `group`. For up to 100 classes, `p_<class>` has each probability.

    Args:
        run: a run's folder.
        checkpoint: "selected" or "last".
    """
    import pandas as pd

    folder = Path(run).expanduser()
    if checkpoint not in CHECKPOINTS:
        raise UserError(f"Predictions are kept for {' and '.join(CHECKPOINTS)}, not {checkpoint}.")
    if not (folder.is_dir() and (stored := read_predictions(folder, checkpoint))):
        raise UserError(
            f"There is no {predictions_file(folder, checkpoint)}. Give the folder of a finished "
            "run. For one of DomainBed's or of a release before 0.3, use `dgfreq evaluate "
            "--predictions`."
        )
    names, said = stored.names, stored.predictions
    columns = {
        "image": names.columns["image"],
        "domain": np.array(names.domains)[stored.domains],
        "split": np.where(stored.is_test, "test", "val"),
        "label": np.array(names.classes)[said.labels],
        "predicted": np.array(names.classes)[said.predicted],
        "confidence": said.confidence,
        "loss": said.loss,
        "label_rank": said.label_rank,
    }
    columns |= names.columns
    if said.log_probabilities is not None:
        columns |= {f"p_{c}": p for c, p in zip(names.classes, said.probabilities.T, strict=True)}
    return pd.DataFrame(columns)

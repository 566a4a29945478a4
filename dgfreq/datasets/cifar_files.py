"""The official CIFAR batch files, unpacked or in their archive."""

import io
import pickle
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dgfreq.errors import DatasetError

_PIXELS = 3 * 32 * 32


class _Inert:
    """Stands in for NumPy's constructors, and only remembers what it was given."""

    def __init__(self, *arguments: Any) -> None:
        self.parts = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.parts = state


class _DataOnly(pickle.Unpickler):
    """Parses a batch file without importing or calling anything that it names."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes in protocol 2.
            return lambda text, encoding: text.encode("latin-1")
        if module.startswith("numpy") and name in (
            "_reconstruct",
            "ndarray",
            "dtype",
            "_frombuffer",
        ):
            return _Inert
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def _parse(name: str, content: bytes, classes: int) -> tuple[np.ndarray, np.ndarray]:
    if name.endswith(".bin"):
        header = 1 if classes == 10 else 2
        rows = np.frombuffer(content, np.uint8).reshape(-1, header + _PIXELS)
        pixels, labels = rows[:, header:], rows[:, header - 1]
    else:
        stored = _DataOnly(io.BytesIO(content), encoding="bytes").load()
        batch = {k.decode() if isinstance(k, bytes) else k: v for k, v in stored.items()}
        labels = np.array(batch["labels" if classes == 10 else "fine_labels"], np.int64)
        raw = max((p for p in batch["data"].parts if isinstance(p, bytes | bytearray)), key=len)
        pixels = np.frombuffer(raw, np.uint8).reshape(len(labels), _PIXELS)
    return pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels


def batch_names(classes: int) -> list[str]:
    """The test file, then the training files."""
    if classes == 10:
        return ["test_batch", *(f"data_batch_{number}" for number in range(1, 6))]
    return ["test", "train"]


def read_batches(paths: Sequence[Path], classes: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The test and the training set, from one archive or from the files of `batch_names`."""
    names, batches, current = batch_names(classes), {}, paths[0]
    try:
        if len(paths) == 1:
            with tarfile.open(current) as archive:
                for member in archive:
                    name = Path(member.name).name
                    if name.removesuffix(".bin") in names and (file := archive.extractfile(member)):
                        batches[name.removesuffix(".bin")] = _parse(name, file.read(), classes)
        else:
            for name, current in zip(names, paths, strict=True):
                batches[name] = _parse(current.name.lower(), current.read_bytes(), classes)
        test, *train = (batches[name] for name in names)
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise DatasetError(
            f"{current} is damaged or is not CIFAR-{classes} ({error!r}). Download it again."
        ) from None
    return [test, (np.concatenate([x for x, _ in train]), np.concatenate([y for _, y in train]))]

"""Parquet files: tables of paths, and Hugging Face's, which hold the images themselves."""

import io
import json
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from dgfreq.datasets import layout
from dgfreq.datasets.cache import TITLE_FILE, file_stamps
from dgfreq.datasets.progress import progress
from dgfreq.errors import DatasetError, library
from dgfreq.files import cache_folder, lock_on, make_writable_folder, write_json


def require_pyarrow() -> Any:
    return library("pyarrow", "huggingface", "Reading Parquet")


def _records(file: Path) -> Iterator[dict[str, Any]]:
    """Its rows. A `ClassLabel` column holds numbers, which are replaced by their names."""
    pyarrow = require_pyarrow()
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(file) as table:
            about = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            features = about.get("info", {}).get("features", {})
            names = {k: dict(enumerate(v["names"])) for k, v in features.items() if "names" in v}
            with progress(f"Reading {file.name}", table.metadata.num_rows, "rows") as report:
                rows = (row for batch in table.iter_batches(64) for row in batch.to_pylist())
                for done, row in enumerate(rows, start=1):
                    yield row | {column: names[column].get(row[column]) for column in names}
                    report(done)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise DatasetError(f"{file.name} is not a Parquet file: {error}") from None


def _original_path(row: dict[str, Any]) -> PurePosixPath:
    return PurePosixPath(row.get("image_path") or row["image"].get("path") or "")


def parquet_lines(file: Path) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The header and the numbered rows. Images go into the cache, where a column `path` leads."""
    folder, rows = cache_folder() / file_stamps([file]), []
    make_writable_folder(folder, "Set DGFREQ_CACHE to a folder that you can write to.")
    with lock_on(folder):
        is_written = (folder / TITLE_FILE).exists()
        for number, row in enumerate(_records(file)):
            if isinstance(row.get("image"), dict):
                row["path"] = folder / f"{number:08}_{_original_path(row).name}"
                if not is_written:
                    row["path"].write_bytes(row["image"].get("bytes") or b"")
                del row["image"]
            rows.append(["" if cell is None else str(cell) for cell in row.values()])
        write_json(folder / TITLE_FILE, file.stem)
    return list(row) if rows else [], enumerate(rows, start=1)


def _relative_path(row: dict[str, Any], unnamed: str) -> Path:
    """The image's place. Its original name decides its position, and so the seeded splits."""
    from PIL import Image

    original = _original_path(row)
    domain, label, name = str(row["domain"]), str(row["label"]), original.name
    # The spelling of the class folders decides their order.
    if layout.key_of(original.parent.name) == layout.key_of(label):
        label = original.parent.name
    if not layout.is_image(name):
        name = f"{unnamed}.{Image.open(io.BytesIO(row['image']['bytes'])).format}".lower()
    for part in (domain, label):
        if part in ("", ".", "..", "None") or "/" in part:
            raise DatasetError(f"{part!r} cannot be the name of a domain or a class")
    return Path(domain, label, name)


def unpack_parquet(file: Path, folder: Path, number: int) -> None:
    """Write `<domain>/<class>/<image>`. `number` is the file's among the dataset's."""
    try:
        for done, row in enumerate(_records(file)):
            unnamed = f"{layout.UNNAMED}{number:04}_{done:08}"
            if (path := folder / _relative_path(row, unnamed)).exists():
                path = path.with_stem(unnamed)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(row["image"]["bytes"])
    except KeyError as error:
        raise DatasetError(f"it has no column {error.args[0]}") from None
    except (TypeError, AttributeError) as error:
        raise DatasetError(f"it is not a Parquet file of images: {error}") from None

"""Hugging Face's Parquet files, written out as `<domain>/<class>/<image>`."""

import importlib.util
import io
import json
from pathlib import Path, PurePosixPath
from typing import Any

from dgfreq.datasets import layout
from dgfreq.datasets.progress import progress
from dgfreq.errors import DatasetError

_REQUIRED = ("image", "domain", "label")


def require_pyarrow() -> None:
    if not importlib.util.find_spec("pyarrow"):
        raise DatasetError(
            'Parquet files need pyarrow. In dgfreq\'s folder, run: pip install ".[huggingface]"'
        )


def _plain_name(name: Any) -> str:
    if not isinstance(name, str) or name in ("", ".", "..") or "/" in name:
        raise DatasetError(f"{name!r} cannot be the name of a domain, a class or a file")
    return name


def _relative_path(row: dict[str, Any], features: dict[str, Any], unnamed: str) -> Path:
    """The image's place. Its original name decides its position, and so the seeded splits."""
    from PIL import Image

    def text(column: str) -> str:
        """A `ClassLabel` column holds numbers, and the file's metadata has their names."""
        names = features.get(column, {}).get("names")
        return _plain_name(names[row[column]] if names else str(row[column]))

    original = PurePosixPath(row.get("image_path") or row["image"].get("path") or "")
    label, name = text("label"), original.name
    # The spelling of the class folders decides their order.
    if layout.key_of(original.parent.name) == layout.key_of(label):
        label = original.parent.name
    if not layout.is_image(name):
        name = f"{unnamed}.{Image.open(io.BytesIO(row['image']['bytes'])).format}".lower()
    return Path(text("domain"), label, name)


def unpack_parquet(file: Path, folder: Path, number: int) -> None:
    """Write out the images as they were stored. `number` is the file's among the dataset's."""
    require_pyarrow()
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(file) as table:
            schema, done = table.schema_arrow, 0
            if missing := [name for name in _REQUIRED if name not in schema.names]:
                raise DatasetError(f"it has no column {missing[0]}")
            about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
            features = about.get("info", {}).get("features", {})
            with progress("Unpacking", table.metadata.num_rows, "images") as report:
                for batch in table.iter_batches(batch_size=64):
                    for row in batch.to_pylist():
                        unnamed = f"{layout.UNNAMED}{number:04}_{done:08}"
                        path = folder / _relative_path(row, features, unnamed)
                        if path.exists():
                            path = path.with_stem(unnamed)
                        path.parent.mkdir(parents=True, exist_ok=True)
                        path.write_bytes(row["image"]["bytes"])
                        report(done := done + 1)
    except (pyarrow.ArrowException, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DatasetError(f"it is not a Parquet file of images: {error}") from None

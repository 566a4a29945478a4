"""A dataset that is too large for the cache gives the same pixels and the same run."""

import io
import shutil

import numpy as np
import pytest
from helpers import assert_same_run
from PIL import Image, ImageOps

from dgfreq.datasets import Folder
from dgfreq.datasets.decode import pixels_of
from dgfreq.datasets.streaming import StreamedImages
from dgfreq.errors import DatasetError


@pytest.fixture(scope="module")
def folder(unpack, tmp_path_factory):
    """Real images. Every fifth is enlarged, so that it is stored smaller. One is cut off."""
    root = tmp_path_factory.mktemp("photos")
    for number, path in enumerate(sorted(unpack("pacs_sample").glob("PACS/[ac]*/[de]*/*"))):
        (copy := root.joinpath(*path.parts[-3:])).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
        if number % 5 == 0:
            Image.open(path).resize((640, 512) if number % 2 else (900, 700)).save(copy)
    copy.write_bytes(copy.read_bytes()[:-3000])
    return root


@pytest.mark.parametrize(
    ("size", "turned", "stored"),
    [
        ((1024, 768), False, (384, 512)),
        ((1024, 768), True, (512, 384)),
        ((2401, 1201), False, (336, 671)),
        ((640, 480), False, (480, 640)),
    ],
)
def test_a_large_jpeg_is_close_to_its_full_decoding(photos, size, turned, stored):
    (exif := Image.Exif())[0x112] = 6 if turned else 1
    Image.fromarray(photos[0]).resize(size).save(file := io.BytesIO(), "JPEG", exif=exif)
    found, is_smaller, _ = pixels_of(file.getvalue(), 336)
    expected = ImageOps.exif_transpose(Image.open(file)).resize(stored[::-1], Image.LANCZOS)
    assert (found.shape[:2], is_smaller) == (stored, size != (640, 480))
    assert np.abs(found.astype(int) - np.asarray(expected)).mean() < 2


def pixels(data, rows):
    slots, sizes = data.images.fetch(rows)
    return [slots[[n]][0, :height, :width] for n, (height, width) in enumerate(sizes)]


@pytest.mark.parametrize(("room", "holds_files"), [("0", False), ("5MB", True)])
def test_every_image_is_the_cached_one(folder, monkeypatch, room, holds_files):
    cached = Folder(folder, allow_partial=True).load()
    monkeypatch.setenv("DGFREQ_CACHE_GB", room)
    streamed = Folder(folder, allow_partial=True).load()
    assert set(streamed.images.is_decoded) == {False, True}
    assert np.diff(streamed.images.ends).all() == holds_files
    assert streamed.images.pack.size <= (
        227 * 227 * 3 if room == "0" else 5 * 2**20 + 227 * 227 * 3
    )
    rows = np.random.default_rng(0).permutation(80)
    streamed.images.fetch_ahead([rows[:7], rows])
    for part in (rows, rows[:1], rows[5:9]):
        for ours, expected in zip(pixels(streamed, part), pixels(cached, part), strict=True):
            np.testing.assert_array_equal(ours, expected)


def test_the_room_holds_the_slowest_images_first_and_then_others(folder, monkeypatch):
    monkeypatch.setenv("DGFREQ_CACHE_GB", "13MB")
    images = Folder(folder, allow_partial=True).load().images
    decoded, large = images.is_decoded, images.shapes[:, 0] > 227
    assert decoded[large].all()
    assert 10 < decoded[~large].sum() < (~large).sum()


@pytest.mark.slow
def test_a_run_decodes_ahead_and_equals_the_cached_run(call, folder, tmp_path, monkeypatch):
    flags = "train", "--dataset", "Folder", "--data_dir", folder, "--allow_partial_data"
    flags += "--steps", 6, "--hparams", {"image_size": 16, "backbone": "convnet", "batch_size": 4}
    call(*flags, "--output_dir", tmp_path / "cached")
    monkeypatch.setenv("DGFREQ_CACHE_GB", "0")
    waiting, fetch = [], StreamedImages.fetch
    monkeypatch.setattr(
        StreamedImages,
        "fetch",
        lambda self, rows: (
            waiting.append((rows.tobytes() in self._ahead, len(self._ahead))) or fetch(self, rows)
        ),
    )
    call(*flags, "--output_dir", tmp_path / "streamed")
    assert_same_run(tmp_path / "cached", tmp_path / "streamed")
    assert all(begun for begun, _ in waiting)
    assert waiting[0] == (True, 3)


def test_a_file_that_vanishes_is_named(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("DGFREQ_CACHE_GB", "0")
    data = Folder(shutil.copytree(folder, tmp_path / "copy"), allow_partial=True).load()
    shutil.rmtree(tmp_path / "copy")
    with pytest.raises(DatasetError, match="can no longer be read"):
        data.images.fetch(np.arange(4))

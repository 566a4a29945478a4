import os
import pickle
import shutil
import subprocess
import tarfile

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import cli, command, records
from PIL import Image

from dgfreq import datasets as D
from dgfreq.augment.pipeline import AUGMENTATIONS, prepare
from dgfreq.datasets import constructions, minidigits, split_lists
from dgfreq.datasets.corruptions import CORRUPTIONS
from dgfreq.datasets.decode import decode
from dgfreq.datasets.stores import RaggedImages
from dgfreq.datasets.streaming import StreamedImages
from dgfreq.errors import DatasetError
from dgfreq.fourier import high_pass, low_pass, spectral_density, to_range
from dgfreq.training.resident import ResidentImages
from dgfreq.training.scores import corruption_scores


@pytest.fixture
def pacs(unpack, tmp_path):
    """A copy of the PACS sample to spoil."""
    return shutil.copytree(unpack("pacs_sample") / "PACS", tmp_path / "data" / "PACS")


@pytest.fixture(scope="module")
def clean(unpack):
    return load(unpack("pacs_sample"))


def load(data_dir, cls=D.PACS, **hparams):
    return cls(data_dir, hparams, allow_partial=True).load()


def images(data, rows):
    return torch.from_numpy(data.images.fetch(rows)[0]).permute(0, 3, 1, 2) / 255


def test_pacs_has_torchvisions_order_labels_and_native_pixels(unpack, clean):
    from torchvision.datasets import ImageFolder

    theirs = ImageFolder(unpack("pacs_sample") / "PACS" / "sketch")
    rows = clean.domains[3]
    assert clean.labels[rows].tolist() == theirs.targets
    assert np.array_equal(clean.images.fetch(rows)[0], np.stack([x for x, _ in theirs]))
    assert (clean.partial, clean.downscaled) == (True, 0)


def test_counts_and_domains_are_checked(pacs):
    with pytest.raises(DatasetError, match="holds 140 images, and should have 2048"):
        D.PACS(pacs.parent).load()
    shutil.rmtree(pacs / "photo")
    with pytest.raises(DatasetError, match="lacks the domain photo"):
        load(pacs.parent)


def test_system_files_and_spelling_change_nothing(pacs, clean):
    for folder in (pacs, pacs / "photo", pacs / "photo" / "dog"):
        for name in (
            ".DS_Store",
            "._x.jpg",
            "Thumbs.db",
            "README.txt",
            "__MACOSX/a.jpg",
            ".ipynb_checkpoints/b.png",
        ):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text("not an image")
    (pacs / "sketch" / "horse").rename(pacs / "sketch" / "Horse")
    (pacs / "art_painting").rename(pacs / "Art Painting")
    assert load(pacs.parent).fingerprint == load(pacs, D.Folder).fingerprint == clean.fingerprint
    (pacs / "sketch" / "horse").mkdir()
    with pytest.raises(DatasetError, match="differ only in letter case"):
        load(pacs.parent)


@pytest.mark.parametrize("cls", [D.PACS, D.Folder])
def test_a_missing_class_does_not_shift_labels(pacs, clean, cls):
    shutil.rmtree(pacs / "cartoon" / "dog")
    data = (dataset := cls(pacs, allow_partial=True)).load()
    assert data.labels[data.domains[1]].tolist() == clean.labels[clean.domains[1]][20:].tolist()
    assert "cartoon has no images of the class dog" in dataset.notes[0]


def test_a_stray_folder_is_named(pacs):
    (pacs / "photo" / "raw").mkdir()
    with pytest.raises(DatasetError, match="photo/raw"):
        load(pacs.parent)


def test_folder_refuses_the_wrong_level(pacs):
    shutil.copytree(pacs, pacs.with_name("again"))
    with pytest.raises(DatasetError, match="lie deeper"):
        load(pacs.parent, D.Folder)


def test_all_damaged_images_are_named_at_once(pacs, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    cut, empty = next(pacs.glob("photo/dog/*")), next(pacs.glob("sketch/house/*"))
    cut.write_bytes(cut.read_bytes()[:3000])
    empty.write_bytes(b"")
    with pytest.raises(DatasetError, match="2 images") as error:
        load(pacs.parent)
    assert str(cut) in str(error.value)
    assert str(empty) in str(error.value)


def test_images_decode_as_a_viewer_shows_them(photos, tmp_path):
    colour = Image.fromarray(photos[0][:100])
    grey, palette = colour.convert("L"), colour.quantize()
    exif = Image.Exif()
    exif[0x0112] = 6
    cases = {
        "grey.png": (grey, {}, grey),
        "palette.png": (palette, {}, palette),
        "opaque.png": (colour.convert("RGBA"), {}, colour),
        "clear.png": (Image.new("RGBA", colour.size), {}, Image.new("L", colour.size, 255)),
        "cmyk.JPG": (colour.convert("CMYK"), {"quality": 100}, colour),
        "deep.png": (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), {}, grey),
        "turned.png": (colour.transpose(Image.Transpose.ROTATE_90), {"exif": exif}, colour),
        "really_png.jpg": (colour, {"format": "PNG"}, colour),
    }
    for name, (image, options, shown) in cases.items():
        image.save(tmp_path / name, **options)
        pixels = decode(tmp_path / name, 336).pixels.astype(int)
        assert np.abs(pixels - np.asarray(shown.convert("RGB"))).max() <= 2, name


@pytest.mark.slow
def test_the_cache_follows_the_files(pacs, clean, call, tmp_path):
    hparams = {"image_size": 16, "backbone": "convnet", "batch_size": 2}
    flags = (
        *"train --dataset Folder --data_dir".split(),
        pacs,
        *"--steps 1 --hparams".split(),
        hparams,
        "--output_dir",
        tmp_path / "run",
    )
    call(*flags)
    first = sorted(pacs.glob("art_painting/dog/*"))[0]
    times = first.stat()
    Image.new("RGB", (900, 600), "white").save(first)
    os.utime(first, ns=(times.st_atime_ns, times.st_mtime_ns))
    data = load(pacs.parent)
    pixels, sizes = data.images.fetch(np.array([0, 1]))
    assert isinstance(data.images, RaggedImages)
    assert (sizes.tolist(), data.downscaled, pixels[0].min()) == ([[336, 504], [227, 227]], 1, 255)
    assert np.array_equal(pixels[1, :227, :227], clean.images.fetch(np.array([1]))[0][0])
    assert "started on other data" in call(*flags, status=1)


def test_a_photograph_of_the_usual_size_keeps_every_pixel(photos, tmp_path):
    Image.fromarray(photos[0]).resize((640, 480)).save(path := tmp_path / "web.jpg")
    assert np.array_equal(decode(path, 336).pixels, np.asarray(Image.open(path)))


@pytest.mark.slow
def test_jobs_that_start_together_share_one_cache_and_write_no_data(pacs, tmp_path):
    before, env = (
        set(pacs.parent.rglob("*")),
        os.environ | {"DGFREQ_CACHE": str(tmp_path / "cache")},
    )
    verify = command(
        "download", "PACS", "--data_dir", pacs.parent, "--verify", "--allow_partial_data"
    )
    jobs = [subprocess.Popen(verify, env=env, stdout=subprocess.PIPE) for _ in range(4)]
    assert len({job.communicate()[0] for job in jobs}) == 1
    assert [job.returncode for job in jobs] == [0] * 4
    assert len(list(tmp_path.glob("cache/*/pixels.bin"))) == 1
    assert set(pacs.parent.rglob("*")) == before


def test_a_dataset_too_large_for_the_cache_streams_the_same_pixels(unpack, clean, monkeypatch):
    monkeypatch.setenv("DGFREQ_CACHE_GB", "0.001")
    data, rows = load(unpack("pacs_sample")), np.array([500, 3, 77])
    assert isinstance(data.images, StreamedImages)
    assert data.fingerprint == clean.fingerprint
    assert torch.equal(images(data, rows), images(clean, rows))


@pytest.mark.parametrize(
    ("folder", "lists"),
    [("PACS", "PACS_splits"), ("pacs/images", "pacs/splits"), ("kfold", "splits")],
)
@pytest.mark.slow
def test_pacs_layouts_and_official_lists(unpack, pacs, clean, folder, lists):
    data_dir = pacs.parent
    os.renames(pacs, data_dir / folder)
    shutil.copytree(unpack("pacs_splits") / "pacs_splits", data_dir / lists)
    data = (dataset := D.PACS(data_dir, allow_partial=True)).load()
    assert data.fingerprint == clean.fingerprint
    assert np.bincount(data.labels[dataset.official_validation()]).tolist() == [16] * 7
    (data_dir / lists / "photo_crossval_kfold.txt").write_text("")
    dataset.load()
    with pytest.raises(DatasetError, match="28 images are in neither"):
        dataset.official_validation()


def test_lists_as_people_save_them(tmp_path):
    lines = ["art_painting/dog/pic 1.jpg 1", "sketch/house/7.png 6"]
    (path := tmp_path / "list.txt").write_text("\n".join(lines))
    expected = split_lists.read_list(path)
    messy = "\ufeffC:\\kfold\\Art Painting\\Dog\\pic 1.JPG\t1\r\n\r\n  sketch/house/7.png,6 \r\n"
    path.write_text(messy, newline="")
    assert (
        split_lists.read_list(path)
        == expected
        == {("art_painting", "dog", "pic 1.jpg"), ("sketch", "house", "7.png")}
    )
    path.write_text("<html>")
    with pytest.raises(DatasetError, match="line 1"):
        split_lists.read_list(path)


@pytest.mark.parametrize(
    ("cls", "folder", "domains", "split"),
    [
        (D.OfficeHome, "office_home", "Art,Clipart,Product,Real World", False),
        (D.OfficeHome, "OfficeHomeDataset_10072016", "Art,Clipart,Product,Real World", False),
        (D.OfficeHome, "office_home_dg", "art,clipart,product,real_world", True),
        (D.DigitsDG, "digits_dg", "mnist,mnist_m,svhn,syn", True),
    ],
)
@pytest.mark.slow
def test_other_layouts(pacs, clean, cls, folder, domains, split):
    for old, new in zip(sorted(pacs.iterdir()), domains.split(","), strict=True):
        for number, path in enumerate(sorted(old.glob("*/*"))):
            part = ("train" if number % 5 else "val") * split
            os.renames(path, pacs.parent / "x" / folder / new / part / path.parent.name / path.name)
    data = (dataset := cls(pacs.parent / "x", allow_partial=True)).load()
    assert data.fingerprint == clean.fingerprint
    mask = dataset.official_validation()
    assert mask.tolist() == [n % 5 == 0 for n in range(560)] if split else mask is None


def test_restricted_imagenet_groups_by_the_standard_indices(photos, tmp_path):
    # Chihuahua 151, dingo 273 (no group), tabby 281, bullfrog 30, dragonfly 319.
    for split in ("train", "val"):
        for wnid, photo in zip(
            ("n02085620", "n02115641", "n02123045", "n01641577", "n02268443"), photos, strict=False
        ):
            (folder := tmp_path / "imagenet" / split / wnid).mkdir(parents=True)
            Image.fromarray(photo).save(folder / "a.JPEG")
    assert load(tmp_path, D.RestrictedImageNet).labels.tolist() == [0, 1, 2, 8] * 2
    with pytest.raises(DatasetError, match="missing or empty"):
        D.RestrictedImageNet(tmp_path).load()


def test_minidigits_uses_each_digit_once():
    data = D.MiniDigits().load()
    rows = np.concatenate(minidigits.source_rows(np.arange(1797) % 10))
    assert sorted(rows) == list(range(1797))
    assert all(len(set(data.labels[rows])) == 10 for rows in data.domains)


@pytest.fixture(scope="module")
def cifar_dir(unpack):
    return unpack("cifar10_sample")


@pytest.mark.parametrize("kind", ["py", "bin", "archive"])
@pytest.mark.slow
def test_cifar_batches_give_what_the_folders_give(cifar_dir, tmp_path, kind):
    data = load(cifar_dir, D.CIFAR10)
    (folder := tmp_path / "src" / f"cifar-10-batches-{'bin' if kind == 'bin' else 'py'}").mkdir(
        parents=True
    )
    names = ["test_batch", *(f"data_batch_{n}" for n in range(1, 6))]
    for name, rows in zip(names, [data.domains[0], *np.split(data.domains[1], 5)], strict=True):
        flat, labels = (
            data.images.fetch(rows)[0].transpose(0, 3, 1, 2).reshape(-1, 3072),
            data.labels[rows],
        )
        if kind == "bin":
            np.column_stack([labels.astype(np.uint8), flat]).tofile(folder / f"{name}.bin")
        else:
            (folder / name).write_bytes(
                pickle.dumps({b"data": flat, b"labels": labels.tolist()}, 2)
            )
    if kind == "archive":
        with tarfile.open(tmp_path / "cifar-10-python.tar.gz", "w:gz", compresslevel=1) as archive:
            archive.add(folder, folder.name)
    read = load(tmp_path if kind == "archive" else folder.parent, D.CIFAR10)
    assert np.array_equal(read.images.array, data.images.array)
    assert (read.labels.tolist(), list(read.classes)) == (data.labels.tolist(), data.classes)


def test_a_cifar_pickle_runs_nothing(tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "planted"),)

    for name in ("train", "test"):
        (tmp_path / name).write_bytes(pickle.dumps(Hostile()))
    with pytest.raises(DatasetError, match="mkdir"):
        load(tmp_path, D.CIFAR100)
    assert not (tmp_path / "planted").exists()


@pytest.mark.slow
def test_cifar_c_and_bands_are_test_sets_only(cifar_dir, tmp_path, call):
    (tmp_path / "cifar10").symlink_to(cifar_dir / "cifar10")
    clean = load(tmp_path, D.CIFAR10)
    rows = clean.domains[0][::20]
    (folder := tmp_path / "CIFAR-10-C").mkdir()
    np.save(folder / "labels.npy", np.tile(clean.labels[rows], 5).astype(np.uint8))
    for name in (*CORRUPTIONS, "spatter"):
        np.save(
            folder / f"{name}.npy",
            np.concatenate([clean.images.array[rows] // s for s in range(1, 6)]),
        )
    data = load(tmp_path, D.CIFAR10)
    assert len(data.corruptions) == 75
    assert np.array_equal(data.corruptions["fog", 3].images.array, clean.images.array[rows] // 3)
    constant = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 10))
    constant.input_shape, constant[1].bias.data[0] = (3, 32, 32), 1e6
    assert corruption_scores(constant, data)["mce"] == pytest.approx(90)

    (folder / "fog.npy").unlink()
    hparams = {"backbone": "convnet", "batch_size": 16, "lr": 0.01, "test_radii": [4]}
    call(
        *"train --dataset CIFAR10 --data_dir".split(),
        tmp_path,
        *"--allow_partial_data --steps 3 --hparams".split(),
        hparams,
        "--output_dir",
        tmp_path / "run",
    )
    (record,) = records(tmp_path / "run")
    assert (record["protocol"], record["split"], "val_acc" in record) == ("paper", "none", False)
    text = call("leaderboard", "--input_dir", tmp_path / "run")
    assert all(
        words in text
        for words in ("partial mCE (14", "high 4", "(partial data)", "last checkpoint")
    )
    cli("analyze", "corruption", "--input_dir", tmp_path / "run")
    errors = pd.read_csv(tmp_path / "run" / "analysis" / "corruption.csv")["error"]
    assert (len(errors), 100 * errors.mean()) == (70, pytest.approx(record["mce"]))


def test_hars_dataset(cifar_dir):
    clean, made = load(cifar_dir, D.CIFAR10), load(cifar_dir, D.CIFAR10HARS)
    test, train = clean.domains
    donors = train[constructions.hars_donors(clean.labels[train], 0)]
    assert np.array_equal(made.labels, clean.labels)
    assert (clean.labels[donors] != clean.labels[train]).all()
    assert torch.equal(images(made, test), images(clean, test))
    expected = to_range(low_pass(images(clean, donors), 12) + high_pass(images(clean, train), 12))
    torch.testing.assert_close(images(made, train), expected, atol=0.51 / 255, rtol=0)
    assert load(cifar_dir, D.CIFAR10HARS, data_seed=1).fingerprint != made.fingerprint
    with pytest.raises(DatasetError, match="two classes"):
        constructions.hars_donors(np.zeros(5, int), 0)


@pytest.mark.parametrize("cls", [D.CIFAR10WCR, D.CIFAR10SCR])
@pytest.mark.slow
def test_cdes_datasets_change_only_the_high_band_of_both_sets(cifar_dir, cls, monkeypatch):
    fitted, fit = [], constructions.cdes.SpectralFilter.fit_step
    monkeypatch.setattr(
        constructions.cdes.SpectralFilter,
        "fit_step",
        lambda self, x, rng: fitted.append(x) or fit(self, x, rng),
    )
    clean, made = load(cifar_dir, D.CIFAR10), load(cifar_dir, cls, data_fit_steps=1)
    rows = np.arange(0, 5000, 50)
    low = [to_range(low_pass(images(data, rows), 10)) for data in (made, clean)]
    torch.testing.assert_close(*low, atol=0.02, rtol=0)
    curves = [spectral_density(images(data, rows), "image") for data in (made, clean)]
    assert ((curves[0] - curves[1]).abs().amax(1) > 0.02).all()
    training = {x.numpy().tobytes() for x in images(clean, clean.domains[1])}
    assert len(fitted) == (10 if cls.PROBE else 1)
    assert all(x.numpy().tobytes() in training for batch in fitted for x in batch)


def test_filtered_cifar_has_disjoint_images_in_their_bands(cifar_dir):
    clean, made = load(cifar_dir, D.CIFAR10), load(cifar_dir, D.FilteredCIFAR10, band_radii=[5, 10])
    assert D.FilteredCIFAR10(None, {"band_radii": [5, 10]}).domain_names() == [
        "r0-5",
        "r5-10",
        "r10+",
    ]
    rows = constructions.band_rows(clean, 3, 0)
    assert len({x.tobytes() for x in clean.images.array[np.concatenate(rows)]}) == len(made.labels)
    source = images(clean, rows[1])
    expected = to_range(low_pass(source, 10) - low_pass(source, 5))
    torch.testing.assert_close(images(made, made.domains[1]), expected, atol=0.51 / 255, rtol=0)
    assert np.array_equal(made.labels[made.domains[1]], clean.labels[rows[1]])


@pytest.mark.parametrize("seed", range(5))
def test_resident_pixels_give_the_same_batches(photos, seed):
    rng, cpu = np.random.default_rng(seed), torch.device("cpu")
    images = [photo[: rng.integers(1, 90), : rng.integers(1, 90)] for photo in photos]
    flat = np.concatenate([image.ravel() for image in images])
    store = RaggedImages(flat, np.array([image.shape for image in images]))
    rows, recipe = rng.permutation(8)[: 8 - seed], AUGMENTATIONS["domainbed"]
    found = (
        prepare(*own.fetch(rows), 32, cpu, recipe) for own in (store, ResidentImages(store, cpu))
    )
    assert torch.equal(*found)

"""Folders and tables as people have them: what is read, and what each image is used for."""

import os
import re
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import records
from PIL import Image

from dgfreq import datasets as D
from dgfreq.augment.pipeline import AUGMENTATIONS, prepare
from dgfreq.datasets.decode import decode
from dgfreq.datasets.stores import RaggedImages
from dgfreq.errors import DatasetError, UserError
from dgfreq.files import digest
from dgfreq.spec import RunSpec
from dgfreq.training.resident import ResidentImages
from dgfreq.training.splits import describe_splits, make_splits, stored_splits

DOMAINS, CLASSES = ("mnist", "mnist_m", "usps"), ("0", "1", "2")
SPLITS = ["train"] * 5 + ["val"] * 2 + ["test"] * 3
SMALL = {"backbone": "convnet", "image_size": 16, "batch_size": 4}


@pytest.fixture(scope="module")
def digits(unpack):
    """90 real digits, each with its file, its domain, its class, its split and its name."""
    return [
        {"file": file, "domain": domain, "label": label, "split": split, "name": file.name}
        for domain in DOMAINS
        for label in CLASSES
        for file, split in zip(
            sorted((unpack("digits") / "digits" / domain / label).iterdir()), SPLITS, strict=False
        )
    ]


def arrange(digits, root, pattern="{domain}/{label}/{name}"):
    for digit in digits:
        (path := root / pattern.format(**digit)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(digit["file"], path)
    return root


def spec_of(target=2, protocol="domainbed", **fields):
    return RunSpec("Folder", "ERM", (target,), protocol, **fields)


def split(root, *arguments, cls=D.Folder, **fields):
    dataset = cls(root, allow_partial=cls is not D.Folder)
    data = dataset.load()
    return dataset, data, make_splits(spec_of(*arguments, **fields), dataset, data)


def train(call, root, output, *flags, status=0):
    flags += ("--steps", 1, "--hparams", SMALL, "--output_dir", output)
    return call("train", "--dataset", "Folder", "--data_dir", root, *flags, status=status)


def assert_holds(data, rows, digits, domain, *splits):
    """The rows have the pixels of exactly those files."""
    found = sorted(data.images.fetch(np.array([row]))[0].tobytes() for row in rows)
    files = [d["file"] for d in digits if d["domain"] == domain and d["split"] in splits]
    assert found == sorted(Image.open(file).convert("RGB").tobytes() for file in files)


def as_table(digits, root):
    arrange(digits, root, "all/{domain} {label} {name}")
    rows = ["all/{domain} {label} {name},{label},{domain},{split}".format(**d) for d in digits]
    (table := root / "my digits.csv").write_text("\n".join(["path,label,domain,split", *rows]))
    return table


def as_lists(digits, root):
    (arrange(digits, root) / "lists").mkdir()
    for digit in digits:
        with (root / "lists" / "{domain}_{split}.txt".format(**digit)).open("a") as file:
            file.write("{domain}/{label}/{name} {label}\n".format(**digit))
    return root


@pytest.mark.parametrize("protocol", ["domainbed", "paper"])
@pytest.mark.parametrize(
    "layout",
    [
        "{domain}/{split}/{label}/{name}",
        "{split}/{domain}/{label}/{name}",
        "{domain}/{label}/{split}/{name}",
        "{domain}/{split}_Set/{label}/{name}",
        as_table,
        as_lists,
    ],
)
def test_a_users_own_splits_are_kept(digits, tmp_path, layout, protocol):
    root = layout(digits, tmp_path) if callable(layout) else arrange(digits, tmp_path, layout)
    dataset, data, splits = split(root, 2, protocol)
    assert (dataset.domain_names(), data.classes) == (list(DOMAINS), list(CLASSES))
    for env in (0, 1):
        assert_holds(data, splits.inside[env], digits, DOMAINS[env], "train")
        assert_holds(data, splits.outside[env], digits, DOMAINS[env], "val")
    assert_holds(data, splits.inside[2], digits, "usps", "test")
    assert (splits.kind, splits.caveats) == ("official + given test", {})
    text = describe_splits(dataset, data, [splits])
    assert re.search(r"mnist_m +source +15 +6 +- .* 9\n", text)
    assert re.search(r"usps +target +- +- +9 ", text)

    seeded = make_splits(spec_of(2, protocol, holdout_fraction=0.5), dataset, data)
    rows = [*seeded.inside[0], *seeded.outside[0]]
    assert_holds(data, rows, digits, "mnist", "train", "val")
    assert len({data.fingerprint, splits.fingerprint, seeded.fingerprint}) == 3


def test_a_domain_of_test_images_is_only_a_target(digits, tmp_path, call):
    only_tests = [d | {"split": "test"} if d["domain"] == "usps" else d for d in digits]
    root = arrange(only_tests, tmp_path / "a", "{domain}/{split}/{label}/{name}")
    assert len(split(root, 2, "paper")[2].inside[2]) == 30
    assert "usps has only test images" in train(call, root, tmp_path / "run", status=1)

    root = arrange(digits, tmp_path / "b", "{split}/{label}/{domain}{name}")
    assert D.Folder(root).domain_names() == ["test", "train", "val"]
    assert "never trained on" in train(call, root, tmp_path / "run", "--test_envs", 1, status=1)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{domain}/{split}/{label}{name}", "holds no class folders"),
        ("{domain}/part {split}/{label}/{name}", "lie deeper"),
    ],
)
@pytest.mark.parametrize("cls", [D.Folder, D.DigitsDG])
def test_folders_that_are_not_classes_are_refused(digits, tmp_path, pattern, message, cls):
    arrange(digits, tmp_path, pattern)
    os.rename(tmp_path / "usps", tmp_path / "svhn")
    shutil.copytree(tmp_path / "svhn", tmp_path / "syn")
    with pytest.raises(DatasetError, match=message):
        cls(tmp_path, allow_partial=True).load()


def test_a_class_may_be_called_train_but_a_split_may_not_hide_among_classes(digits, tmp_path):
    names = {"0": "Bus", "1": "fire engine", "2": "train"}
    arrange([d | {"label": names[d["label"]]} for d in digits], tmp_path)
    assert split(tmp_path)[1].classes == ["Bus", "fire engine", "train"]
    shutil.copytree(tmp_path / "usps" / "Bus", tmp_path / "usps" / "test" / "Bus")
    with pytest.raises(DatasetError, match="beside the split folder"):
        split(tmp_path)


def test_a_stored_run_that_pooled_the_splits_is_given_those_that_it_had(digits, tmp_path):
    _, plain, seeded = split(arrange(digits, tmp_path / "a"))
    dataset, data, _ = split(arrange(digits, tmp_path / "b", "{domain}/{split}/{label}/{name}"))
    stored = stored_splits(spec_of(), dataset, data, plain.fingerprint)
    assert stored.fingerprint == seeded.fingerprint == plain.fingerprint
    assert all(map(np.array_equal, stored.inside, seeded.inside))
    assert list(stored.caveats) == ["trained_on_test"]


def test_official_splits_keep_their_fingerprint(digits, tmp_path):
    kept = [digit for digit in digits if digit["split"] != "test"]
    _, data, splits = split(arrange(kept, tmp_path, "{domain}/{split}/{label}/{name}"), 2, "paper")
    mask = np.array([digit["split"] == "val" for digit in kept])
    assert splits.fingerprint == digest(data.fingerprint, mask.tobytes())
    assert (splits.kind, len(splits.inside[2])) == ("official", 21)


def test_lists_that_do_not_fit_the_images_are_refused(digits, tmp_path):
    lists = as_lists(digits, tmp_path) / "lists"
    with (lists / "mnist_test.txt").open("a") as file:
        file.write("mnist/0/gone.png 0\n")
    with pytest.raises(DatasetError, match="mnist/0/gone.png"):
        split(tmp_path)
    shutil.copy(lists / "mnist_val.txt", lists / "mnist_test.txt")
    with pytest.raises(DatasetError, match="6 images are in two of"):
        split(tmp_path)
    (lists / "mnist_train.txt").unlink()
    (lists / "mnist_test.txt").write_text("")
    with pytest.raises(DatasetError, match="mnist_test.txt is empty"):
        split(tmp_path)


def test_pacs_lists_under_cirls_names(unpack, tmp_path):
    (tmp_path / "PACS").symlink_to(unpack("pacs_sample") / "PACS")
    (lists := tmp_path / "datalists").mkdir()
    for path in unpack("pacs_splits").glob("*/*.txt"):
        shutil.copy(path, lists / path.name.replace("_kfold", "").replace("crossval", "val"))
    splits = split(tmp_path, 3, "paper", cls=D.PACS)[2]
    assert [len(rows) for rows in splits.inside] == [112, 112, 112, 140]
    assert splits.kind == "official"
    assert split(tmp_path, 3, cls=D.PACS)[2].kind == "seeded 80/20"


def test_a_table_as_spreadsheets_save_it(digits, tmp_path):
    table = as_table(digits, tmp_path)
    dataset, _, clean = split(table)
    folders = arrange(digits, tmp_path / "tree", "{domain}/{split}/{label}/{name}")
    assert clean.fingerprint == split(folders)[2].fingerprint
    assert (dataset.title, D.Folder(folders).title) == ("my digits", "tree")

    rows = ['{split};{domain} ;"all\\{domain} {label} {name}";{label};'.format(**d) for d in digits]
    rows[0] = rows[0].replace(";0;", ";0.0;")
    lines = ["\ufeffMy digits;;;;", "", "Split; Domain;PATH;Label;Remark", *rows[::-1], ";;;;"]
    table.write_text("\r\n".join(lines), encoding="utf-8", newline="")
    assert split(table)[2].fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("label", "class", "has no column label"),
        (",0,mnist,train", ",,mnist,train", "line 2: the label is empty"),
        (",0,mnist,train", ",#N/A,mnist,train", "line 2: the label is empty or N/A"),
        (",0,mnist,train", ",0,mnist,", "line 2: the split is empty"),
        (",0,mnist,train", ",0,mnist,tran", "line 2: the split is 'tran'"),
        (",0,mnist,train", ",0,5,mnist,train", "line 2: more cells"),
        ("all/mnist 0", "all/gone 0", "all/gone 0.*No such file"),
        (r"\n(.*)\n", r"\n\1\n\1\n", "lines 2 and 3"),
    ],
)
def test_a_faulty_table_is_named_by_line(digits, tmp_path, old, new, message):
    table = as_table(digits, tmp_path)
    table.write_text(re.sub(old, new, table.read_text(), count=1))
    with pytest.raises(DatasetError, match=message):
        split(table)


def test_a_table_trains_and_gives_the_leaderboard_its_name_and_caveats(digits, tmp_path, call):
    table = as_table(digits, tmp_path)
    shutil.copy(digits[30]["file"], tmp_path / "all/{domain} {label} {name}".format(**digits[9]))
    assert re.search("usps +source +15 +6", train(call, table, tmp_path / "run"))
    assert records(tmp_path / "run")[-1]["domains"] == list(DOMAINS)
    text = call("leaderboard", "--input_dir", tmp_path / "run")
    assert "my digits" in text
    assert "identical to a source image: 1 of 15 in mnist" in text
    text = call("leaderboard", "--input_dir", tmp_path / "run", "--format", "csv")
    assert "accuracy,my digits," in text
    assert "leak" in text
    assert D.Folder(table.rename(tmp_path / "pacs.csv")).title == "pacs (Folder)"


def test_output_inside_the_data_is_no_domain(digits, tmp_path, call):
    before = split(arrange(digits, tmp_path))[1].fingerprint
    train(call, tmp_path, tmp_path / "a" / "first")
    shutil.copy(digits[0]["file"], tmp_path / "a" / "first" / "figure.png")
    arrange(digits[:1], tmp_path / "sweep_output", "analysis/figures/{name}")
    (tmp_path / "sweep_output" / ".dgfreq").mkdir()
    train(call, tmp_path, tmp_path / "b")
    last = records(tmp_path / "b")[-1]
    assert (last["domains"], last["dataset_fingerprint"]) == (list(DOMAINS), before)


def test_copies_in_the_target_are_counted_in_any_format_and_many_are_refused(
    digits, tmp_path, call
):
    root = arrange(digits, tmp_path / "data")
    for number, digit in enumerate(digits[:3]):
        Image.open(digit["file"]).save(root / "usps" / "0" / f"copy{number}.bmp")
    dataset, data, splits = split(root)
    assert list(splits.caveats) == ["leak"]
    assert "3 of 33 in usps" in describe_splits(dataset, data, [splits])
    assert make_splits(spec_of(1), dataset, data).caveats == {}

    arrange(digits[:30], root, "usps/{label}/again{name}")
    message = train(call, root, tmp_path / "run", "--test_envs", 2, status=1)
    assert "33 of the 63 images of the target usps are identical to images of mnist," in message
    data = dataset.load()
    assert "leak" in stored_splits(spec_of(), dataset, data, data.fingerprint).caveats


def test_leaks_and_missing_classes_in_arrays(photos):
    class Arrays(D.Dataset):
        DOMAINS = (D.Domain("a"), D.Domain("b"))

    source, target = (photos[:5], np.zeros(5, int)), (photos[3:], np.arange(5) % 3)
    data = D.Data.from_arrays([source, target], ["x", "y", "z"])
    assert make_splits(spec_of(1), Arrays(), data).caveats == {
        "leak": "Target images identical to a source image: 2 of 5 in b.",
        "missing_classes": "The sources lack 2 of the classes of b (y, z).",
    }


@pytest.mark.parametrize("cls", [D.CIFAR10, D.CIFAR10HARS, D.FilteredCIFAR10])
@pytest.mark.slow
def test_cifar_and_its_derivatives_have_no_caveat(unpack, cls):
    assert split(unpack("cifar10_sample"), 0, cls=cls)[2].caveats == {}


def test_every_file_is_read_or_named(digits, tmp_path):
    clean = split(arrange(digits, tmp_path))[1]
    for path in tmp_path.glob("usps/*/*"):
        Image.open(path).save(path.with_suffix(".JP2"))
        path.unlink()
    for name in ("usps/0/scan.dcm", "usps/1/other.dcm", "usps/loose.png", "usps/0/README.txt"):
        (tmp_path / name).write_text("something")
    dataset, data, splits = split(tmp_path)
    assert np.array_equal(data.images.flat, clean.images.flat)
    assert "3 files of the data (2 .dcm, 1 .png)" in splits.caveats["passed_over"]
    assert all(name in dataset.notes[0] for name in ("0/scan.dcm", "loose.png", "README.txt"))


def test_deep_images_are_read_right_or_refused(photos, tmp_path):
    grey, path = photos[0][..., 0], tmp_path / "deep.tif"
    for values in (grey / np.float32(255), grey.astype(np.float32), grey.astype(np.int32) * 257):
        Image.fromarray(values).save(path)
        assert np.array_equal(decode(path, 336).pixels[..., 1], grey)
    for values in (
        grey / np.float32(128) - 1,
        grey / np.float32(50),
        np.full(grey.shape, np.nan, np.float32),
        grey.astype(np.uint16) * 16,
        grey.astype(np.int32),
        grey.astype(np.int32) << 20,
    ):
        Image.fromarray(values).save(path)
        with pytest.raises(DatasetError, match=r"deep.tif: .* white is unknown"):
            decode(path, 336)


def test_a_users_truncated_image_is_refused_unless_allowed(digits, tmp_path, monkeypatch):
    cut = next(arrange(digits, tmp_path).glob("mnist_m/1/*"))
    cut.write_bytes(cut.read_bytes()[:-400])
    with pytest.raises(DatasetError, match=re.escape(str(cut))):
        D.Folder(tmp_path).load()
    monkeypatch.setenv("DGFREQ_CACHE_GB", "0")
    data = D.Folder(tmp_path, allow_partial=True).load()
    assert (data.partial, list(data.caveats)) == (True, ["truncated"])
    assert len(data.images.fetch(data.domains[1])[0]) == 30


@pytest.mark.parametrize("name", ["index.npz", "pixels.bin"])
@pytest.mark.parametrize("length", [0, 300])
def test_a_damaged_cache_is_rebuilt(digits, tmp_path, monkeypatch, name, length):
    monkeypatch.setenv("DGFREQ_CACHE", str(tmp_path / "cache"))
    pixels = np.array(split(arrange(digits, tmp_path / "data"))[1].images.flat)
    os.truncate(next(tmp_path.glob(f"cache/*/{name}")), length)
    assert np.array_equal(split(tmp_path / "data")[1].images.flat, pixels)


def test_the_cache_limit_may_have_a_unit(digits, tmp_path, monkeypatch):
    arrange(digits, tmp_path)
    for text, cached in (("16GB", True), (" 1 GiB", True), ("0.01mb", False)):
        monkeypatch.setenv("DGFREQ_CACHE_GB", text)
        assert isinstance(split(tmp_path)[1].images, RaggedImages) == cached
    monkeypatch.setenv("DGFREQ_CACHE_GB", "plenty")
    with pytest.raises(UserError, match="DGFREQ_CACHE_GB must be a number"):
        split(tmp_path)


def test_long_work_reports_in_a_log(digits, tmp_path, monkeypatch, capsys):
    D.Folder(arrange(digits, tmp_path / "quick")).load()
    monkeypatch.setattr("dgfreq.datasets.progress.FIRST_REPORT", 0)
    monkeypatch.setattr("dgfreq.datasets.progress.REPORT_EVERY", 0)
    D.Folder(arrange(digits, tmp_path / "slow")).load()
    log = capsys.readouterr().err
    for line in ("Listing slow: 1 of 3", "changes: 32 of 90 files", "Decoding slow: 45 of 90"):
        assert line in log
    assert "\r" not in log


@pytest.mark.parametrize("resident", [False, True])
def test_memory_follows_the_pixels_of_uneven_images(photos, resident):
    wide = np.concatenate(photos[:4, :30], axis=1)
    images = [wide, wide.transpose(1, 0, 2), *photos[:, :40, :40]] * 20
    flat = np.concatenate([image.ravel() for image in images])
    store, cpu = RaggedImages(flat, np.array([i.shape for i in images])), torch.device("cpu")
    store = ResidentImages(store, cpu) if resident else store
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        batch = prepare(*store.fetch(np.arange(200)), 32, cpu)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # Slots of one size would take 495 MB, and four times as much as floats.
    assert max(peak, *(event.cpu_memory_usage for event in profile.events())) < 60e6
    for found, image in zip(batch, images[:10], strict=False):
        expected = np.array(Image.fromarray(image).resize((32, 32), Image.Resampling.BILINEAR))
        assert np.abs(255 * found.permute(1, 2, 0).numpy() - expected).max() <= 1.01

    slots, sizes = store.fetch(np.arange(10))
    augmented = (
        prepare(pixels, sizes, 32, cpu, AUGMENTATIONS["domainbed"]) for pixels in (slots, slots[:])
    )
    torch.testing.assert_close(*augmented)

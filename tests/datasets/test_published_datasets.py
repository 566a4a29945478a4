"""VLCS, TerraIncognita and DomainNet, with a stand-in for each image.

With DGFREQ_TEST_LISTS, the stand-ins get the real files' names. That folder holds, as they are:
`vlcs/` and `terra/` from `image_list/` of muse1998/Source-Free-Domain-Generalization, `jigen/` from
`data/txt_lists/` of fmcarlucci/JigenDG, and `domainnet/` from `data/domainnet/` of CDTrans/CDTrans.
"""

import hashlib
import io
import json
import os
import re
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import lacking, records
from PIL import Image
from torchvision.datasets import ImageFolder

from dgfreq import datasets as D
from dgfreq.errors import DatasetError
from dgfreq.spec import RunSpec
from dgfreq.training.splits import make_splits

# Images by class, counted in the real lists.
VLCS = {
    "Caltech101": (237, 123, 118, 67, 870),
    "LabelMe": (80, 1209, 88, 42, 1237),
    "SUN09": (20, 932, 1036, 30, 1264),
    "VOC2007": (330, 699, 428, 420, 1499),
}
VLCS_CLASSES = ["bird", "car", "chair", "dog", "person"]
TERRA = {
    "location_100": (54, 57, 227, 12, 384, 181, 989, 92, 2552, 331),
    "location_38": (3, 12, 2295, 48, 360, 194, 4500, 1396, 198, 761),
    "location_43": (72, 1104, 3, 834, 195, 562, 777, 73, 390, 10),
    "location_46": (90, 999, 21, 873, 30, 726, 1339, 566, 1464, 14),
}
TERRA_CLASSES = "bird bobcat cat coyote dog empty opossum rabbit raccoon squirrel".split()
DOMAIN_NET = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")


def colours(name):
    return hashlib.md5(name.encode()).digest()[:12]


def stand_in(name):
    """An image of 2x2 pixels that tells its name."""
    return b"P6 2 2 255 " + colours(name)


def put(root, names):
    for folder in {os.path.dirname(name) for name in names}:
        (root / folder).mkdir(parents=True, exist_ok=True)
    for name in names:
        (root / name).write_bytes(stand_in(name))
    return root


def made_up(counts, classes):
    return [
        f"{domain}/{label}/{number}.jpg"
        for domain, by_class in counts.items()
        for label, count in zip(classes, by_class, strict=True)
        for number in range(count)
    ]


def real_lists(pattern):
    if not (folder := os.environ.get("DGFREQ_TEST_LISTS")):
        lacking("lists", "needs the benchmarks' file lists in DGFREQ_TEST_LISTS")
    return sorted(Path(folder).glob(pattern))


def named_in(lists):
    return [line.split()[0] for path in lists for line in path.read_text().splitlines()]


def splits_of(dataset, data, protocol="domainbed"):
    return make_splits(RunSpec(dataset.name, "ERM", (1,), protocol, trial_seed=2), dataset, data)


def assert_domainbeds_splits(dataset, data):
    """DomainBed shuffles each sorted folder's `ImageFolder`, and holds out the first fifth."""
    splits, root = splits_of(dataset, data), dataset.root()
    for env, folder in enumerate(sorted(path for path in root.iterdir() if path.is_dir())):
        samples = ImageFolder(folder).samples
        seed = int(hashlib.md5(str((2, env)).encode()).hexdigest(), 16) % 2**31
        np.random.RandomState(seed).shuffle(samples)
        rows = np.concatenate([splits.outside[env], splits.inside[env]])
        assert len(splits.outside[env]) == int(0.2 * len(samples))
        assert data.labels[rows].tolist() == [label for _, label in samples]
        expected = b"".join(colours(path[len(str(root)) + 1 :]) for path, _ in samples)
        assert data.images.fetch(rows)[0].tobytes() == expected


@pytest.mark.parametrize("names", ["made up", "real"])
@pytest.mark.slow
def test_vlcs_is_split_as_in_domainbed_and_its_truncated_file_is_read(photos, tmp_path, names):
    files = named_in(real_lists("vlcs/*")) if names == "real" else made_up(VLCS, VLCS_CLASSES)
    put(tmp_path / "VLCS", files)
    data = (dataset := D.VLCS(tmp_path)).load()
    assert (data.classes, data.partial, data.caveats) == (VLCS_CLASSES, False, {})
    assert_domainbeds_splits(dataset, data)

    Image.fromarray(photos[0]).save(whole := io.BytesIO(), "JPEG")
    (tmp_path / "VLCS" / files[-1]).write_bytes(whole.getvalue()[:4000])
    cut = (dataset := D.VLCS(tmp_path)).load()
    assert (cut.partial, cut.domain_sizes) == (False, data.domain_sizes)
    assert "1 truncated image" in splits_of(dataset, cut).caveats["truncated"]
    assert files[-1] in dataset.notes[0]


@pytest.mark.parametrize("names", ["made up", "real"])
@pytest.mark.slow
def test_terra_incognita_in_both_versions(tmp_path, names):
    files = named_in(real_lists("terra/*")) if names == "real" else made_up(TERRA, TERRA_CLASSES)
    root = put(tmp_path / "terra_incognita", files)
    data = (dataset := D.TerraIncognita(tmp_path)).load()
    assert (dataset.title, data.caveats) == ("TerraIncognita (24,788 images)", {})
    assert_domainbeds_splits(dataset, data)

    for location, lost in zip(TERRA, (138, 31, 50, 239), strict=True):
        if location == "location_46":  # Now it is neither version.
            with pytest.raises(DatasetError, match="should have 4879"):
                D.TerraIncognita(tmp_path).load()
        for path in sorted(root.glob(f"{location}/opossum/*"))[:lost]:
            path.unlink()
    data = (dataset := D.TerraIncognita(tmp_path)).load()
    assert (dataset.title, data.partial) == ("TerraIncognita (24,330 images)", False)
    assert "24,330" in splits_of(dataset, data).caveats["version"]


def test_jigens_whole_vlcs(tmp_path):
    put(tmp_path, [name[name.index("VLCS/") :] for name in named_in(real_lists("jigen/*"))])
    data = D.VLCS(tmp_path).load()
    counts = [tuple(np.bincount(data.labels[rows])) for rows in data.domains]
    assert (counts, data.classes, data.partial) == (list(VLCS.values()), VLCS_CLASSES, False)


@pytest.mark.parametrize("parts", [("full",), ("train", "crossval", "full")])
def test_vlcs_with_split_folders(tmp_path, call, parts):
    numbers = {"full": range(4), "train": range(3), "crossval": [3], "test": [4]}
    domains = ("CALTECH", "LABELME", "SUN", "PASCAL")
    files = [
        f"VLCS/{domain}/{part}/{label}/{number}.jpg"
        for domain in domains
        for part in (*parts, "test")
        for label in range(5)
        for number in numbers[part]
    ]
    data = (dataset := D.VLCS(put(tmp_path, files), allow_partial=True)).load()
    assert (data.classes, data.domain_sizes) == (VLCS_CLASSES, [25] * 4)
    assert any("SUN/full is taken to repeat" in note for note in dataset.notes) == (len(parts) > 1)
    paper = splits_of(dataset, data, "paper")
    tested = [colours(f"VLCS/LABELME/test/{label}/4.jpg") for label in range(5)]
    assert data.images.fetch(paper.inside[1])[0].tobytes() == b"".join(tested)
    assert len(paper.inside[0]) + len(paper.outside[0]) == 20
    assert data.images.array[-1].tobytes() == colours("VLCS/PASCAL/test/4/4.jpg")

    flags = ("train", "--dataset", "VLCS", "--data_dir", tmp_path, "--output_dir", tmp_path / "run")
    flags += ("--steps", 1, "--hparams", {"backbone": "convnet", "image_size": 16, "batch_size": 2})
    assert "holds 25 images, and should have 1415" in call(*flags, status=1)
    call(*flags, "--allow_partial_data")
    last = records(tmp_path / "run")[-1]
    assert (last["partial_data"], last["domains"]) == (True, list("CLSV"))


@pytest.mark.parametrize(
    ("folder", "last"), [("office-home/images", "Real_World"), ("OfficeHome", "RealWorld")]
)
def test_office_home_as_adaptation_papers_have_it(tmp_path, folder, last):
    domains = ("Art", "Clipart", "Product", last)
    put(tmp_path / folder, made_up(dict.fromkeys(domains, (1, 2)), ("Alarm_Clock", "TV")))
    put(tmp_path / "images", ["clipart/other/0.jpg"])
    data = D.OfficeHome(tmp_path, allow_partial=True).load()
    assert (data.classes, data.domain_sizes) == (["Alarm_Clock", "TV"], [3] * 4)


def test_domain_net_leaves_out_what_its_lists_leave_out(tmp_path):
    files = made_up(dict.fromkeys(DOMAIN_NET, (12, 12)), ("The_Mona_Lisa", "axe"))
    root = put(tmp_path / "domainnet", files)
    for domain in DOMAIN_NET:
        own = [f"{name} 0\n" for name in files if name.startswith(domain)]
        (root / f"{domain}_train.txt").write_text("".join(own[1:20]))
        (root / f"{domain}_test.txt").write_text("".join(own[20:]))
    with pytest.raises(DatasetError, match="real holds 23 images, and should have 172947"):
        D.DomainNet(tmp_path).load()
    data = (dataset := D.DomainNet(tmp_path, allow_partial=True)).load()
    assert len(splits_of(dataset, data, "paper").inside[1]) == 4
    for name in files[::24]:
        (root / name).unlink()
    assert_domainbeds_splits(dataset, data)


def test_domain_net_with_its_real_names(tmp_path):
    lists = real_lists("domainnet/*_test.txt")
    files = list({os.path.dirname(name): name for name in named_in(lists)}.values())
    files += named_in(real_lists("domainnet/clipart_t*.txt"))
    put(tmp_path / "domain_net", files)
    with pytest.raises(DatasetError) as error:
        D.DomainNet(tmp_path).load()
    assert re.findall(r"(\w+) holds \d+ images", str(error.value)) == list(DOMAIN_NET[1:])
    assert "should have 345" not in str(error.value)


def test_domain_net_is_installed_from_a_zip_per_domain_without_duplicates(tmp_path, call):
    files = made_up(dict.fromkeys(DOMAIN_NET, (3, 3)), ("axe", "train"))
    flags = ["download", "DomainNet", "--data_dir", tmp_path / "data", "--allow_partial_data"]
    for domain in DOMAIN_NET:
        with zipfile.ZipFile(path := tmp_path / f"{domain}.zip", "w") as archive:
            for name in (name for name in files if name.startswith(domain)):
                archive.writestr(name, stand_in(name))
        flags += ["--archive", path]
    (duplicates := tmp_path / "domain_net_duplicates.txt").write_text("real/axe/1.jpg\n")
    assert "35 images" in call(*flags, "--archive", duplicates)
    root = tmp_path / "data" / "domain_net"
    found = {str(path.relative_to(root)) for path in root.glob("*/*/*")}
    assert found == set(files) - {"real/axe/1.jpg"}


def test_terra_incognita_is_built_from_the_camera_traps(tmp_path, call):
    seen = [(place, kind) for place in (100, 38, 43, 46, 7) for kind in ("cat", "empty", "car")]
    notes = {
        "categories": [{"id": kind, "name": kind} for kind in ("cat", "empty", "car")],
        "images": [
            {"id": number, "location": place, "file_name": f"{number}.jpg"}
            for number, (place, _) in enumerate(seen)
        ],
        "annotations": [
            {"image_id": number, "category_id": kind}
            for number, (_, kind) in [*enumerate(seen), (0, (100, "empty"))]
        ],
    }
    put(tmp_path / "eccv_18_all_images_sm", [image["file_name"] for image in notes["images"]])
    (tmp_path / "eccv_18_annotation_files").mkdir()
    (tmp_path / "eccv_18_annotation_files" / "train_annotations.json").write_text(json.dumps(notes))
    flags = ["download", "TerraIncognita", "--data_dir", tmp_path / "data", "--allow_partial_data"]
    for name in ("eccv_18_all_images_sm", "eccv_18_annotation_files"):
        with tarfile.open(tmp_path / f"{name}.tar.gz", "w:gz") as archive:
            archive.add(tmp_path / name, name)
        flags += ["--archive", archive.name]
    assert "needs both" in call(*flags[:-2], status=1)
    assert "9 images" in call(*flags)
    root = tmp_path / "data" / "terra_incognita"
    assert sorted(os.listdir(root)) == sorted(TERRA)
    assert sorted(os.listdir(root / "location_100" / "empty")) == ["0.jpg", "1.jpg"]
    assert (root / "location_38" / "cat" / "3.jpg").read_bytes() == stand_in("3.jpg")


def test_domainbeds_other_datasets_are_checked_or_marked(domainbed, tmp_path):
    from dgfreq.registry import DATASETS

    cars = DATASETS.get("SVIRO")().domain_names()
    put(tmp_path / "sviro", made_up(dict.fromkeys(cars, [1] * 6), "012345"))
    with pytest.raises(DatasetError, match="6 classes, and should have 7"):
        DATASETS.get("SVIRO")(tmp_path).load()
    put(tmp_path / "sviro", made_up(dict.fromkeys(cars, [1]), "6"))
    assert "(70 images, 7 classes)" in DATASETS.get("SVIRO")(tmp_path).load().caveats["unchecked"]

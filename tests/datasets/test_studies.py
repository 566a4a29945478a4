"""Studies as they are published: descriptions, subjects, given splits and validation domains."""

import re

import numpy as np
import pandas as pd
import pytest

from dgfreq import datasets as D
from dgfreq.errors import DatasetError, UserError
from dgfreq.files import digest
from dgfreq.spec import RunSpec
from dgfreq.training.splits import describe_splits, make_splits, stored_splits

SMALL = {"backbone": "convnet", "image_size": 16, "batch_size": 4}


def put(root, names):
    """A stand-in of 2x2 pixels for each image."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"P6 2 2 255 " + digest(str(name))[:12].encode())


def study(root, rows=None, **columns):
    """A table of three sites with six patients each, and seven images of each patient."""
    rows = rows or [
        {"path": f"{site}/{patient}_{view}.png", "label": patient % 2, "domain": site}
        | {"subject": f"{site}{patient}"}
        for site in "abc"
        for patient in range(6)
        for view in range(7)
    ]
    table = pd.DataFrame(rows).assign(**columns)
    put(root, table["path"])
    table.to_csv(root / "study.csv", index=False)
    return root / "study.csv"


def described(table, text):
    table.with_suffix(".toml").write_text(f"table = '{table.name}'\n{text}")
    return table.with_suffix(".toml")


def split(source, target=0, protocol="domainbed", **fields):
    data = (dataset := D.Folder(source)).load()
    spec = RunSpec("Folder", "ERM", (target,), protocol, **fields)
    return dataset, data, make_splits(spec, dataset, data)


def train(call, source, output, *flags, status=0, **hparams):
    flags = "--steps", 2, "--hparams", SMALL | hparams, "--output_dir", output, *flags
    return call("train", "--dataset", "Folder", "--data_dir", source, *flags, status=status)


@pytest.mark.parametrize("protocol", ["domainbed", "paper"])
@pytest.mark.parametrize("seed", range(4))
def test_a_subject_lies_on_one_side_even_if_it_visits_several_sites(tmp_path, seed, protocol):
    rng = np.random.default_rng(seed)
    rows = [
        {"path": f"{n}.png", "label": n % 2, "domain": site, "subject": f"P{rng.integers(60)}"}
        for n, site in enumerate("a" * 20 + "b" * 40 + "c" * 120 + "d" * 60)
    ]
    # The site d has a split of its own, which the drawn ones must respect.
    given = [{"d": "train" if int(r["subject"][1:]) % 5 else "val"}.get(r["domain"]) for r in rows]
    _, data, splits = split(study(tmp_path, rows, split=given), 0, protocol, trial_seed=seed)
    subject_of = {row["path"]: row["subject"] for row in rows}
    trained, validated = (
        {subject_of[name] for env in (1, 2, 3) for name in data.names[side[env]]}
        for side in (splits.inside, splits.outside)
    )
    assert validated and not trained & validated
    assert "validation_leak" not in splits.caveats
    shared = [row for row in rows[:20] if row["subject"] in trained | validated]
    count = len({row["subject"] for row in shared})
    assert f"sources and a: {count} subjects, with {len(shared)} of" in str(splits.caveats)


def test_splits_by_subject_follow_the_seed_and_keep_the_share(tmp_path):
    table = study(tmp_path)
    draws = [split(table, trial_seed=seed)[2] for seed in (0, 0, 1, 2)]
    assert {len(rows) for splits in draws for rows in splits.outside} == {7}
    assert len({np.concatenate(splits.outside).tobytes() for splits in draws}) == 3
    assert (draws[0].kind, draws[0].caveats) == ("seeded 80/20 by subject", {})
    with pytest.raises(UserError, match="Add subjects"):
        split(study(tmp_path, subject=lambda table: table["domain"]))


def test_a_given_split_that_cuts_through_a_subject_is_marked(tmp_path):
    table = study(tmp_path, split=["val", *["train"] * 41] * 3)
    assert split(table)[2].caveats == {
        "validation_leak": "In both training and validation: 2 subjects, with 2 of the 2 "
        "held-out images."
    }
    unknown = study(tmp_path, subject=lambda table: table["subject"].replace("a0", ""))
    assert "7 images" in split(unknown)[2].caveats["no_subject"]


def test_a_run_from_before_subjects_is_given_the_splits_that_it_had(tmp_path):
    dataset, data, by_subject = split(table := study(tmp_path))
    plain = split(described(table, "subject = ''"))[2]
    assert by_subject.fingerprint != plain.fingerprint == data.fingerprint
    spec = RunSpec("Folder", "ERM", (0,), "domainbed")
    stored = stored_splits(spec, dataset, data, plain.fingerprint)
    assert all(map(np.array_equal, stored.outside, plain.outside))


def test_a_published_table_is_read_by_its_description(tmp_path):
    splits = ["val" if n % 42 < 14 else "train" for n in range(126)]
    _, clean, expected = split(table := study(tmp_path, split=splits))
    ours = pd.read_csv(table)
    parts = ours["path"].str.extract(r"/(\d)_(\d)").astype(float)
    published = pd.DataFrame({"Patient ID": parts[0], "view": parts[1], "age": 50})
    published["Site"], published["fold"] = ours["domain"], ours["split"].eq("val").astype(int)
    published["dx"] = parts[0].map({0: "NV", 1: "mel", 2: "bkl", 3: "bcc", 4: "NV", 5: "mel"})
    extra = published[:1].assign(view=99, fold=2)
    pd.concat([published, extra])[::-1].to_csv(table, index=False, sep=";")
    text = """
        path = "{site}/{Patient ID}_{view}.png"
        label = "dx"
        domain = "site"
        subject = "{site}-{Patient ID}"
        split = "fold"
        metric = "macro_f1"
        splits = { 0 = "train", 1 = "val", 2 = "unused" }
        classes = { nv = "benign", bkl = "benign", mel = "malignant", bcc = "malignant" }
    """
    dataset, data, splits = split(described(table, text))
    assert (splits.fingerprint, list(data.names)) == (expected.fingerprint, list(clean.names))
    assert (data.classes, dataset.metric) == (["benign", "malignant"], "macro_f1")
    assert dataset.notes == ["Ignored the columns age of study.csv."]


def test_the_message_shows_a_description_that_works(tmp_path):
    fingerprint = split(table := study(tmp_path))[2].fingerprint
    table.write_text(table.read_text().replace("path,label,domain,subject", "File,dx,Site,MRN"))
    with pytest.raises(DatasetError, match="no column path, label, domain") as error:
        split(table)
    (description := tmp_path / "study.toml").write_text(str(error.value).partition("\n")[2])
    assert split(description)[2].fingerprint == fingerprint


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("patient = 'subject'", "unknown field `patient`"),
        ("subject = 'mrn'", "has no column mrn"),
        ("path = 'images/{path}'", "not there, such as .*images/a/0_0.png"),
        ("split = 'label'", "line 2: the split is '0'(?s:.*)'0' = 'train'"),
        ("label = dx", "study.toml: .*line 2"),
    ],
)
def test_a_faulty_description_names_its_fault(tmp_path, text, message):
    with pytest.raises(DatasetError, match=message):
        split(described(study(tmp_path), text))


def test_the_plan_says_which_ignored_column_looks_like_a_subject(tmp_path, call):
    table = study(tmp_path, age=50)
    table.write_text(table.read_text().replace("subject", "lesion_id"))
    flags = "--datasets", "Folder", "--data_dir", table, "--algorithms", "ERM", "--hparams", SMALL
    plan = call("sweep", "launch", *flags, "--n_hparams", 1, "--dry_run", "--output_dir", tmp_path)
    assert "Ignored the columns lesion_id, age" in plan
    assert "lesion_id looks like a subject" in plan


def test_labels_that_differ_only_in_case_are_refused_unless_both_are_named(tmp_path):
    table = study(tmp_path, label=list("aAb") * 42)
    with pytest.raises(DatasetError, match="line 3: the labels a and A differ only in letter case"):
        split(table)
    named = described(table, "classes = { a = 'small a', A = 'capital a' }")
    assert split(named)[1].classes == ["b", "capital a", "small a"]


def test_each_domain_may_have_a_table_of_its_own(tmp_path):
    text = ""
    for site, column in (("Set 1", "class label"), ("Set 2", "class")):
        put(tmp_path, [f"{site}/{n:03}.bmp" for n in range(1, 11)])
        lines = [f"image ID,{column}", *(f"{n},{n % 2}" for n in range(1, 11))]
        (tmp_path / f"{site}.csv").write_text("\r\n".join(lines))
        text += f"[tables.'{site}']\ntable = '{site}.csv'\nlabel = '{column}'\n"
        text += f"path = '{site}/{{image ID:03}}.bmp'\n"
    (tmp_path / "cells.toml").write_text(text)
    dataset, data, _ = split(tmp_path / "cells.toml")
    assert (dataset.domain_names(), data.domain_sizes) == (["Set 1", "Set 2"], [10, 10])
    assert (data.names[-1], data.labels[-1]) == ("Set 2/009.bmp", 1)


@pytest.mark.parametrize("holds_images", [False, True])
def test_a_parquet_file_gives_what_the_csv_gives(tmp_path, holds_images):
    clean, table = split(study(tmp_path))[2], pd.read_csv(tmp_path / "study.csv")
    if holds_images:
        table["image"] = [
            {"bytes": (tmp_path / path).read_bytes(), "path": path} for path in table.pop("path")
        ]
    table.to_parquet(tmp_path / "study.parquet")
    assert [split(tmp_path / "study.parquet")[2].fingerprint for _ in "12"] == [
        clean.fingerprint
    ] * 2


@pytest.mark.parametrize("given", ["study", "study/images"])
def test_lists_beside_the_images_are_kept(tmp_path, given):
    (lists := tmp_path / "study" / "splits").mkdir(parents=True)
    for site in ("NORTH", "SOUTH", "WEST"):
        names = [f"{site}/{grade}/{n}.png" for n in range(10) for grade in ("ill", "well")]
        put(tmp_path / "study" / "images", names)
        for kind, part in (("train", names[:14]), ("crossval", names[14:])):
            (lists / f"{site}_{kind}.txt").write_text("".join(f"{name} 0\n" for name in part))
    _, data, splits = split(tmp_path / given)
    assert (splits.kind, sorted(data.names[splits.outside[2]])) == ("official", sorted(names[14:]))


def with_roles(root, **roles):
    return study(root, split=lambda table: table["domain"].map(roles), subject="")


def test_a_target_of_test_images_is_scored_on_all_of_them(tmp_path):
    dataset, data, splits = split(with_roles(tmp_path, a="test"))
    assert (len(splits.inside[0]), len(splits.outside[0])) == (42, 0)
    # Release 0.2.0 scored 80% of them, so its runs are on other data.
    then = digest(data.fingerprint, "test", dataset.official_test().tobytes())
    stored = stored_splits(RunSpec("Folder", "ERM", (0,), "domainbed"), dataset, data, then)
    assert (len(stored.inside[0]), stored.fingerprint) == (34, then)
    assert splits.fingerprint != then


@pytest.mark.parametrize("fields", [{}, {"holdout_fraction": 0.3}, {"protocol": "paper"}])
def test_a_domain_of_val_images_selects_and_never_trains(tmp_path, fields):
    dataset, data, splits = split(table := with_roles(tmp_path, b="val"), **fields)
    assert (splits.sources, splits.selecting, len(splits.outside[1])) == ([2], [1], 42)
    assert {name[0] for name in data.names[np.concatenate(splits.training)]} == {"c"}
    assert re.search(r"b +validation +- +42", describe_splits(dataset, data, [splits]))
    with pytest.raises(UserError, match="b is a validation domain"):
        split(table, 1, **fields)

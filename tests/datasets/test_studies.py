"""Studies as they are published: descriptions, subjects, given splits and validation domains."""

import collections
import json
import re
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, cli, records, run_folders, weights

import dgfreq
from dgfreq import datasets as D
from dgfreq.errors import DatasetError, UserError
from dgfreq.files import digest
from dgfreq.inference.origin import DataOrigin
from dgfreq.runs.collect import collect
from dgfreq.spec import RunSpec, Site
from dgfreq.training.experiment import Experiment
from dgfreq.training.settings import Settings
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
    as_target = split(table, 1, **fields)[2]
    assert (as_target.val_envs, as_target.selecting) == ([], [0, 2])
    with pytest.raises(UserError, match="a is in both --val_envs and --test_envs"):
        split(table, val_envs=(0,), **fields)


def test_folders_named_as_splits_have_those_roles(tmp_path):
    parts = ("train", "val", "test")
    put(tmp_path, [f"{part}/{label}/{n}.png" for part in parts for label in "ab" for n in range(5)])
    for protocol in ("domainbed", "given"):
        _, data, splits = split(tmp_path, 0, protocol)
        sides = splits.training[0], splits.outside[splits.selecting[0]], splits.inside[0]
        assert [{name.split("/")[0] for name in data.names[rows]} for rows in sides] == [
            {part} for part in parts
        ]
        assert len(splits.inside[0]) == 10


def cameras(root, count=40):
    """Cameras of unequal size. Of every five, three train, one validates and one tests."""
    roles = ("train", "train", "val", "train", "test")
    rows = [
        {"path": f"{camera}/{n}.png", "label": n % 2, "domain": camera, "split": roles[camera % 5]}
        for camera in range(count)
        for n in range(40 if camera == 0 else 4)
    ]
    return study(root, rows)


def test_under_given_a_step_draws_from_a_few_domains_that_keep_their_places(tmp_path):
    spec = RunSpec("Folder", "ERM", (0,), "given", SMALL | {"domains_per_step": 3}, steps=50)
    settings = Settings.of(spec, Site(str(cameras(tmp_path))))
    data = settings.dataset.load()
    experiment = Experiment(settings, data, torch.device("cpu"), "fp32")
    seen = collections.Counter()
    for step in range(50):
        counts = [len(labels) for _, labels in experiment.minibatches(step)]
        assert (len(counts), sorted(filter(None, counts))) == (24, [4, 4, 4])
        places = np.repeat(range(24), counts)
        seen.update(set(zip(places, data.domain_numbers[experiment._rows(step)], strict=True)))
    assert len({place for place, _ in seen}) == len({domain for _, domain in seen}) == len(seen)
    assert all(int(settings.dataset.domain_names()[d]) % 5 in (0, 1, 3) for _, d in seen)
    assert seen[0, 0] > 25  # The large camera is in most steps.
    assert (experiment.algorithm.num_domains, experiment.schedule.steps_per_epoch) == (24, 11)


def test_given_needs_test_images(tmp_path):
    with pytest.raises(UserError, match="the data says what trains"):
        split(study(tmp_path), protocol="given")


def wilds_metadata(name):
    """Made-up metadata, with what the `wilds` package makes of it: path, label, domain, split."""
    n = np.arange(120)
    if name == "camelyon17":
        columns = {"patient": [f"{p:03}" for p in n // 12], "node": n % 3, "x_coord": 32 * n}
        columns |= {"y_coord": n, "tumor": n % 2, "slide": n // 4, "center": n // 24}
        table = pd.DataFrame(columns | {"split": (n % 5 == 0).astype(int)})
        pattern = "patches/patient_{0}_node_{1}/patch_patient_{0}_node_{1}_x_{2}_y_{3}.png"
        paths = [pattern.format(*row) for row in table.values]
        splits = np.where(n % 5, "train", "id_val").astype(object)
        splits[24:48], splits[48:72] = "val", "test"
        return table, list(zip(paths, n % 2, n // 24, splits, strict=True))
    splits = np.array(["train", "train", "id_val", "id_test"] * 20 + ["val"] * 20 + ["test"] * 20)
    columns = {"split": splits, "location_remapped": n // 10, "location": 500 - n // 10}
    columns |= {"sequence_remapped": n // 2, "y": n % 11, "category_id": 3 * (n % 11)}
    table = pd.DataFrame(columns | {"datetime": "2013-06-05 05:44:19.000"})
    table["filename"] = [f"{digest(int(number))}.jpg" for number in n]
    return table, list(zip("train/" + table["filename"], n % 11, n // 10, splits, strict=True))


@pytest.mark.parametrize("folder", ["camelyon17_v1.0", "iwildcam_v2.0"])
def test_the_descriptions_of_wilds_give_its_splits(tmp_path, folder):
    name, root = folder.partition("_")[0], tmp_path / folder
    table, expected = wilds_metadata(name)
    put(root, [path for path, *_ in expected])
    table.to_csv(root / "metadata.csv")
    dataset, data, splits = split(shutil.copy(ROOT / "datasets" / f"{name}.toml", root), 0, "given")
    domains = np.array(dataset.domain_names(), int)[data.domain_numbers]
    sides = {"train": splits.inside[1], "val": splits.outside[1], "test": splits.inside[0]}
    found = {(data.names[r], data.labels[r], domains[r], s) for s in sides for r in sides[s]}
    assert found == {row for row in expected if row[3] in sides}
    assert not {"subject_leak", "validation_leak"} & set(splits.caveats)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["camelyon17_v1.0", "iwildcam_v2.0"])
def test_wilds_makes_that_of_the_metadata(domainbed, tmp_path, monkeypatch, folder):
    monkeypatch.setitem(sys.modules, "outdated", None)  # It would ask PyPI for a newer release.
    import wilds  # It comes with the extra `domainbed`.

    name, _, version = folder.partition("_")
    table, expected = wilds_metadata(name)
    put(tmp_path / folder, [f"RELEASE_{version}.txt"])
    table.to_csv(tmp_path / folder / "metadata.csv")
    theirs = wilds.get_dataset(name, root_dir=tmp_path)
    names = {number: split for split, number in theirs.split_dict.items()}
    paths = [path if "/" in path else f"train/{path}" for path in theirs._input_array]
    columns = theirs.y_array.tolist(), theirs.metadata_array[:, 0].tolist()
    assert list(zip(paths, *columns, map(names.get, theirs.split_array), strict=True)) == expected


def launch(call, source, output, *flags, status=0):
    flags += "--algorithms", "ERM", "CORAL", "--steps", 2, "--hparams", SMALL, "--n_hparams", 1
    flags += "--data_dir", source, "--output_dir", output, "--skip_confirmation"
    return call("sweep", "launch", *flags, status=status)


def test_val_envs_select_and_their_labels_reach_no_weight(tmp_path, call):
    flags = "--val_envs", 1, "--checkpoint_freq", 1
    train(call, study(tmp_path / "data"), tmp_path / "run", *flags)
    flipped = study(tmp_path / "other", label=lambda t: t["label"] ^ (t["domain"] == "b"))
    train(call, flipped, tmp_path / "flipped", *flags)
    torch.testing.assert_close(*(weights(tmp_path / name) for name in ("run", "flipped")))
    for record, other in zip(records(tmp_path / "run"), records(tmp_path / "flipped"), strict=True):
        assert record["val_acc"] == record["env1_out_acc"] == pytest.approx(1 - other["val_acc"])
        assert record["val_loss"] != other["val_loss"]
    table = dgfreq.predictions(tmp_path / "run")
    assert len(table.query("domain == 'b' and split == 'val'")) == 42
    origin = DataOrigin.of(collect([tmp_path / "run"]).finished[0])
    dataset = origin.dataset(Site())
    assert origin.splits(dataset, dataset.load()).selecting == [1]
    assert "val_envs was [1]" in train(call, flipped, tmp_path / "flipped", *flags[2:], status=1)
    assert "0 to 2, not 3" in train(call, flipped, tmp_path / "x", "--val_envs", 3, status=1)


@pytest.mark.slow
def test_a_sweep_holds_out_no_validation_domain(tmp_path, call):
    plan = launch(call, with_roles(tmp_path, b="val"), tmp_path / "x", "--n_trials", 1, "--dry_run")
    assert "Plan: 4 runs" in plan
    text = launch(call, study(tmp_path), tmp_path / "sweep", "--val_envs", 0, "--n_trials", 1)
    assert re.search(r"by the validation domains.*on a.*Algorithm +b +c +Avg ", text, re.S)
    assert "leave-one" not in text


@pytest.mark.slow
def test_given_has_one_run_per_seed_and_a_table_of_all_test_images(tmp_path, call):
    table, sweep = cameras(tmp_path), tmp_path / "sweep"
    text = launch(call, table, sweep, "--protocol", "given", "--n_trials", 1)
    assert "Plan: 2 runs" in text and len(text.splitlines()) < 40
    run = next(run for run in run_folders(sweep) if records(run)[0]["args"]["algorithm"] == "ERM")
    tested = dgfreq.predictions(run).query("split == 'test'")
    assert set(tested["image"]) == set(pd.read_csv(table).query("split == 'test'")["path"])
    hits = 100 * (tested["label"] == tested["predicted"])
    worst = hits.groupby([tested["domain"], tested["label"]]).mean().min()
    assert re.search(rf"ERM +{hits.mean():.1f}[ ~]+{worst:.1f}", text)
    refusal = launch(call, table, sweep, "--protocol", "given", "--test_envs", 1, status=1)
    assert "holds out no domain" in refusal


@pytest.mark.slow
def test_evaluate_and_analyze_take_the_description_that_trained(tmp_path, call):
    source = described(cameras(tmp_path, 10), "classes = { 0 = 'empty', 1 = 'animal' }")
    train(call, source, run := tmp_path / "run", "--protocol", "given")
    scores = json.loads(call("evaluate", run, "--data_dir", source, "--format", "json"))
    assert (scores["images"], set(scores["classes"])) == (76, {"animal", "empty"})
    for flags, domains in (
        (("--input_dir", run), {"test", "train"}),
        (("--model", run, "--data_dir", source), set("0123456789")),
    ):
        out = tmp_path / flags[0].strip("-")
        cli("analyze", "bands", *flags, "--radii", 4, "--output_dir", out)
        found = set(pd.read_csv(out / "bands.csv", dtype=str)["domain"])
        assert found and found <= domains

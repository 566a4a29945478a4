"""Only files that dgfreq wrote are deleted, and only when nothing needs them."""

import os
import random
import shutil

import pytest
from helpers import PLUGIN, TINY, cli, run_folders

import dgfreq
from dgfreq.reporting import KINDS, dataframe, leaderboard


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    root = tmp_path_factory.mktemp("searched")
    flags = "--plugin", PLUGIN, "--datasets", "Tiny", "--algorithms", "ERM", "--test_envs", 0
    flags += "--n_hparams", 3, "--n_trials", 1, "--hparams", {"batch_size": 4}
    cli("sweep", "launch", *flags, "--output_dir", root)
    return root


def litter(root, rng):
    """Add links, copies and files of the user's. Returns the user's files."""
    runs, users = run_folders(root), []
    for number in range(rng.randrange(2, 7)):
        run, name = rng.choice(runs), root / f"{rng.choice(['0', 'best', 'zz'])}{number}"
        kind = rng.choice(["link", "records", "copy", "links", "all records", "file", "checkpoint"])
        if kind == "link":
            name.symlink_to(run.name)
        elif kind == "records":
            shutil.copytree(run, name, ignore=shutil.ignore_patterns("*.pt"))
        elif kind == "copy":
            users += shutil.copytree(run, name).iterdir()
        elif kind == "links":
            shutil.copytree(run, name, copy_function=lambda old, new: os.symlink(old, new))
            users += name.iterdir()
        elif kind == "all records":
            for other in runs:
                shutil.copytree(other, name / other.name, ignore=shutil.ignore_patterns("*.pt"))
        elif kind == "file":
            users.append(run / rng.choice(["features.pt", "step2.pt", "last.pt.pt", "notes.txt"]))
            users[-1].write_text("mine")
        else:
            users.append(name.with_suffix(".pt"))
            users[-1].symlink_to(run / "last.pt")
    return users


def reported(root):
    cells = (cell for table in leaderboard(root).tables for cell in table.cells())
    return {(pick.run.path, pick.checkpoint()) for cell in cells for pick in cell.picks}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_every_tables_models_load_after_prune(searched, call, tmp_path, seed):
    root = shutil.copytree(searched, tmp_path / "sweep")
    winners = {model for model in reported(root) if not model[1].startswith("step")}
    users = litter(root, random.Random(seed))
    tables = dataframe(root, kinds=KINDS)
    listed = call("sweep", "prune", "--output_dir", root, "--dry_run")
    files = set(root.glob("*/*"))
    call("sweep", "prune", "--output_dir", root, "--skip_confirmation")
    gone = files - set(root.glob("*/*"))
    assert gone and all(path.name in listed for path in gone)
    assert all(path.exists() for path in users)
    for run, checkpoint in winners | {m for m in reported(root) if not m[1].startswith("step")}:
        assert dgfreq.load(run, checkpoint).num_classes == 2
    assert dataframe(root, kinds=KINDS)["mean"].equals(tables["mean"])


def test_a_search_that_is_not_over_keeps_its_checkpoints(searched, call, tmp_path):
    root = shutil.copytree(searched, tmp_path / "sweep")
    shutil.rmtree(run_folders(root)[0])
    assert "nothing to prune" in call("sweep", "prune", "--output_dir", root)


@pytest.mark.slow
def test_flags_name_exactly_their_launch(launch, call, gate, tmp_path):
    flags = *TINY, "--algorithms", "Faulty", "--test_envs", 0, "--n_trials", 1, "--retries", 0
    variants = [("--precision", "bf16"), ("--checkpoint_freq", 3, "--precision", "fp32")]
    for variant in (*variants, ("--precision", "fp32")):
        launch(*flags, *variant, status=1)
    sweep = "--output_dir", tmp_path / "sweep"
    spelt_out = *flags, "--precision", "fp32", "--steps", 6, "--hparams", {"fault": "raise"}
    assert "1 runs: 1 failed" in call("sweep", "status", *sweep, *spelt_out)
    assert "Deleted 1 " in call(
        "sweep", "delete_incomplete", *sweep, *spelt_out, "--skip_confirmation"
    )
    assert len(run_folders(tmp_path / "sweep")) == 2
    assert "1 runs: 1 failed" in call("sweep", "status", *sweep, *flags, *variants[1])


@pytest.mark.slow
def test_delete_incomplete_leaves_links_and_the_users_files(launch, call, gate, tmp_path):
    flags = *TINY, "--algorithms", "Faulty", "--test_envs", 0, "--n_trials", 2, "--retries", 0
    launch(*flags, status=1)
    annotated, linked = run_folders(tmp_path / "sweep")
    (annotated / "features.pt").write_text("mine")
    linked.symlink_to(linked.rename(tmp_path / "elsewhere"))
    text = call(
        "sweep", "delete_incomplete", "--output_dir", tmp_path / "sweep", "--skip_confirmation"
    )
    assert "is a link" in text and "Deleted 1 " in text
    assert [path.name for path in annotated.iterdir()] == ["features.pt"]
    assert (linked / "run.json").exists()
    (gate / "mended").touch()
    launch()

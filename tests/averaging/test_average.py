"""`dgfreq average`, on a real sweep of a plugin's dataset."""

import json
import shutil

import pytest
import torch
from helpers import PLUGIN, cli, records, run_folders, sweep_status, weights
from torch.testing import assert_close

import dgfreq
from dgfreq.reporting import dataframe
from dgfreq.sweeps.average_task import greedy_choice

LAUNCH = ("launch", "--plugin", PLUGIN, "--datasets", "Tiny", "--test_envs", 0, "--n_trials", 1)
LAUNCH += ("--single_test_envs", "--algorithms", "ERM")
HPARAMS = {"backbone": "convnet", "batch_size": 4}


def averages(sweep, method):
    return sorted(sweep.glob(f"{method}-*"))


def members(folder):
    return [folder.parent / name for name in records(folder)[0]["members"]]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root = tmp_path_factory.mktemp("averaged")
    hparams = HPARAMS | {"shared_start": True}
    cli("sweep", *LAUNCH, "--n_hparams", 3, "--hparams", hparams, "--output_dir", root)
    for method in ("weights", "greedy", "ensemble"):
        cli("average", "--input_dir", root, "--method", method)
    return root


@pytest.mark.slow
def test_weights_are_the_mean_of_the_members(sweep):
    for method in ("weights", "greedy"):
        (folder,) = averages(sweep, method)
        states = [weights(member, "selected") for member in members(folder)]
        assert len(states) == 3 or method == "greedy"
        mean = {key: torch.stack([state[key] for state in states]).mean(0) for key in states[0]}
        assert_close(weights(folder, "selected"), mean)


@pytest.mark.slow
def test_a_greedy_average_validates_no_worse_than_the_best_run(sweep):
    (folder,) = averages(sweep, "greedy")
    best = [
        max(record["val_acc"] for record in records(run))
        for run in members(*averages(sweep, "weights"))
    ]
    assert best == sorted(best, reverse=True)
    assert records(folder)[0]["val_acc"] >= best[0]


def test_greedy_keeps_a_member_unless_validation_falls():
    states = [{"w": torch.tensor(value)} for value in (2.0, 8.0, 0.0, 1.0, -9.0)]
    mean, kept = greedy_choice(iter(states), lambda state, _: -abs(float(state["w"])))
    assert (float(mean["w"]), kept) == (1.0, [0, 2, 3])


def test_an_ensemble_gives_the_mean_of_the_logits(sweep):
    (folder,), images = averages(sweep, "ensemble"), torch.rand(5, 3, 16, 16)
    logits = torch.stack([dgfreq.load(member)(images) for member in members(folder)])
    assert len(logits) == 3
    assert_close(dgfreq.load(folder)(images), logits.mean(0))


@pytest.mark.slow
def test_each_is_a_row_with_diagnostics(sweep, call):
    rows = [
        line for line in call("leaderboard", "--input_dir", sweep).splitlines() if "ERM" in line
    ]
    for method in ("weights", "greedy", "ensemble"):
        accuracy = 100 * records(*averages(sweep, method))[0]["env0_in_acc"]
        assert any(method.removesuffix("s") in row and f"{accuracy:.1f}" in row for row in rows)
    cli("analyze", "report", "--input_dir", sweep, "--plugin", PLUGIN, "--max_images", 8)
    page = (sweep / "analysis" / "index.html").read_text()
    assert all(f"ERM + {name}" in page for name in ("weight average", "greedy", "ensemble"))


@pytest.mark.slow
def test_more_draws_replace_the_average_and_a_launch_leaves_it_alone(sweep, tmp_path):
    root = shutil.copytree(sweep, tmp_path / "copy")
    (old,) = averages(root, "weights")
    assert "1 to do" in cli("sweep", "launch", "--output_dir", root, "--n_hparams", 4).stdout
    cli("average", "--input_dir", root)
    (new,) = set(averages(root, "weights")) - {old}
    assert len(members(new)) == 4
    assert json.loads((root / ".dgfreq" / "manifest.json").read_text())["superseded"] == [old.name]
    assert sweep_status(root)["counts"]["done"] == 4


@pytest.mark.slow
def test_runs_from_different_starts_are_not_averaged(tmp_path):
    cli("sweep", *LAUNCH, "--n_hparams", 2, "--hparams", HPARAMS, "--output_dir", tmp_path)
    assert "shared_start" in cli("average", "--input_dir", tmp_path, status=1).stderr
    assert len(run_folders(tmp_path)) == 2


@pytest.mark.slow
def test_an_average_of_an_unfinished_search_is_marked(sweep, tmp_path):
    root = shutil.copytree(sweep, tmp_path / "copy")
    (folder,) = averages(root, "weights")
    (members(folder)[-1] / "done").unlink()
    cli("average", "--input_dir", root)
    cells = dataframe(root, rules=["training_domain"], kinds=["accuracy"]).query("column == 'a'")
    current = cells[cells["row"].str.contains("weight") & ~cells["row"].str.contains("superseded")]
    assert "unfinished" in current["flags"].item()

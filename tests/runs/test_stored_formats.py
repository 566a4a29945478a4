"""Sweeps that released versions stored. Never regenerate one: add a folder for a new version."""

import shutil

import pytest
import torch
from helpers import ROOT, cli, records, run_folders, sweep_status, write_plugin

import dgfreq
from dgfreq.analysis.inputs import Rows
from dgfreq.analysis.passes import accuracy
from dgfreq.datasets import MiniDigits
from dgfreq.reporting import dataframe

LAUNCH = "launch --algorithms ERM --test_envs 0 --protocol paper --steps 200 --precision fp32"


@pytest.fixture
def sweep(tmp_path):
    return shutil.copytree(ROOT / "tests" / "stored" / "version1", tmp_path / "sweep")


def test_its_run_is_still_the_one_that_the_command_names(sweep):
    assert sweep_status(sweep)["counts"]["done"] == 1
    flags = *LAUNCH.split(), "--hparams", {"image_size": 16}, "--output_dir", sweep, "--dry_run"
    flags += "--n_trials", 1  # The demo of release 0.1.0 had one seed.
    assert "1 done, 0 queued or running, 0 diverged, 0 to do" in cli("sweep", *flags).stdout


def test_its_model_still_scores_what_its_record_says(sweep):
    (run,), data = run_folders(sweep), MiniDigits().load()
    reported = dataframe(sweep, rules=["training_domain"]).query("column == 'chalk'")["mean"].item()
    assert reported / 100 in [pytest.approx(record["env0_in_acc"]) for record in records(run)]
    target = Rows(data, data.domains[0], (3, 16, 16))
    with torch.no_grad():
        assert accuracy(dgfreq.load(run), target, target.labels) == pytest.approx(
            reported / 100, abs=0.005
        )


PLUGIN = "def losses(self, images, labels):\n    return super().losses(images.flip(3), labels)"


def test_its_unfinished_run_resumes_and_only_corrected_runs_train_again(call, tmp_path):
    """ERM and a plugin with two seeds, of which ERM's second was stopped, and ERM with SWAD."""
    sweep = shutil.copytree(ROOT / "tests" / "stored" / "version1_unfinished", tmp_path / "sweep")
    plugin = write_plugin(tmp_path / "of_version1.py", "Mine", PLUGIN)
    before = {run: records(run) for run in run_folders(sweep) if (run / "done").exists()}
    (stopped,) = set(run_folders(sweep)) - before.keys()
    text = call("sweep", "launch", *plugin, "--output_dir", sweep)
    assert "3 done, 0 queued or running, 0 diverged, 2 to do" in text
    assert "did not record the code of Mine" in text
    assert {run: records(run) for run in before} == before
    # What the release gave for this run when nothing stopped it.
    assert records(stopped)[-1]["val_loss"] == pytest.approx(2.229516, abs=1e-4)
    assert records(stopped)[-1]["resumed_from"] == ["dgfreq 0.1.0"]

    frame = dataframe(sweep, rules=["training_domain"], kinds=["accuracy"]).query(
        "column == 'chalk'"
    )
    rows = sorted(zip(frame["algorithm"], frame["seeds"], strict=True))
    assert rows == [("ERM", 1), ("ERM", 1), ("ERM", 2), ("Mine", 2)]
    assert "5 done" in call("sweep", "launch", "--output_dir", sweep)
    write_plugin(plugin[1], "Mine", PLUGIN.replace(".flip(3)", ""))
    assert "2 to do" in call("sweep", "launch", "--output_dir", sweep, "--dry_run")

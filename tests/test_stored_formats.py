"""Sweeps that released versions stored. Never regenerate one: add a folder for a new version."""

import shutil

import pytest
import torch
from conftest import ROOT, cli, records, run_folders, sweep_status

import dgfreq
from dgfreq.analysis.inputs import Rows
from dgfreq.analysis.robustness import accuracy
from dgfreq.datasets import MiniDigits
from dgfreq.reporting import dataframe

LAUNCH = "launch --algorithms ERM --test_envs 0 --protocol paper --steps 200 --precision fp32"


@pytest.fixture
def sweep(tmp_path):
    return shutil.copytree(ROOT / "tests" / "stored" / "version1", tmp_path / "sweep")


def test_its_run_is_still_the_one_that_the_command_names(sweep):
    assert sweep_status(sweep)["counts"]["done"] == 1
    flags = *LAUNCH.split(), "--hparams", {"image_size": 16}, "--output_dir", sweep, "--dry_run"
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

"""Sweeps that released versions stored. Never regenerate one: add a folder for a new version."""

import json
import shutil

import msgspec
import pandas as pd
import pytest
import torch
from helpers import ROOT, cli, records, run_folders, sweep_status, write_plugin

import dgfreq
from dgfreq.datasets import MiniDigits
from dgfreq.reporting import KINDS, dataframe
from dgfreq.spec import RunSpec, Site
from dgfreq.tasks.child import in_child
from dgfreq.training.evaluation import predict
from dgfreq.training.settings import Settings

STORED = ROOT / "tests" / "stored"
LAUNCH = "launch --algorithms ERM --test_envs 0 --protocol paper --steps 200 --precision fp32"


@pytest.fixture
def sweep(tmp_path):
    return shutil.copytree(STORED / "version1", tmp_path / "sweep")


@pytest.mark.slow
def test_its_run_is_still_the_one_that_the_command_names(sweep):
    assert sweep_status(sweep)["counts"]["done"] == 1
    flags = *LAUNCH.split(), "--hparams", {"image_size": 16}, "--output_dir", sweep, "--dry_run"
    flags += "--n_trials", 1  # The demo of release 0.1.0 had one seed.
    assert "1 done, 0 queued or running, 0 diverged, 0 to do" in cli("sweep", *flags).stdout


def test_its_model_still_scores_what_its_record_says(sweep):
    (run,), data = run_folders(sweep), MiniDigits().load()
    reported = dataframe(sweep, rules=["training_domain"]).query("column == 'chalk'")["mean"].item()
    assert reported / 100 in [pytest.approx(record["env0_in_acc"]) for record in records(run)]
    with torch.no_grad():
        assert predict(dgfreq.load(run), data, data.domains[0]).correct.mean() == pytest.approx(
            reported / 100, abs=0.005
        )


PLUGIN = "def losses(self, images, labels):\n    return super().losses(images.flip(3), labels)"


@pytest.mark.slow
def test_its_unfinished_run_resumes_and_only_corrected_runs_train_again(call, tmp_path):
    """ERM and a plugin with two seeds, of which ERM's second was stopped, and ERM with SWAD."""
    sweep = shutil.copytree(STORED / "version1_unfinished", tmp_path / "sweep")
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


def assert_same_cells(sweep, expected, kinds=KINDS):
    """The numbers are those of `leaderboard --tables all --format csv` in release 0.2.0."""
    then = pd.read_csv(STORED / "expected" / f"{expected}.csv")
    keys = ["table", "selection", "row", "column"]
    now = dataframe(sweep, kinds=kinds).query("column != 'Validation'").set_index(keys)
    then = then[then["mean"].notna()].set_index(keys)
    for name in ("mean", "stderr", "seeds", "difference"):
        for key, values in then[name].groupby(keys):
            found = now.sort_index().loc[[key], name].astype(float)
            assert sorted(found.fillna(-1)) == pytest.approx(sorted(values.fillna(-1))), key
    assert (
        now["flags"][now["mean"].notna()].tolist()
        == then["flags"].astype(object).fillna("").tolist()
    )


@pytest.mark.parametrize("name", ["version1", "version1_unfinished", "version2"])
@pytest.mark.slow
def test_the_tables_are_those_of_the_release(name):
    assert_same_cells(STORED / name, name)


@pytest.fixture
def version2(tmp_path):
    """ERM and a plugin's method with two draws, their averages, a superseded run, and SWAD with
    three seeds, of which one was stopped and one never started. Returns the flags of a launch."""
    shutil.copytree(STORED / "version2", tmp_path / "sweep")
    shutil.copy(STORED / "version2_plugin.py", tmp_path / "study.py")
    return "launch", "--output_dir", tmp_path / "sweep", "--plugin", tmp_path / "study.py"


def test_version_2_models_give_their_logits():
    expected = json.loads((STORED / "expected" / "version2_logits.json").read_text())
    images = torch.linspace(0, 1, 2 * 3 * 16 * 16).view(2, 3, 16, 16)

    def logits():
        return {
            k: dgfreq.load(STORED / "version2" / f"{k}.pt")(images).flatten().tolist()
            for k in expected
        }

    for name, found in in_child(logits, [str(STORED / "version2_plugin.py")]).items():
        assert found == pytest.approx(expected[name], abs=1e-4)


@pytest.mark.slow
def test_a_version_2_sweep_is_continued_and_nothing_is_trained_again(call, version2, tmp_path):
    sweep = tmp_path / "sweep"
    assert "10 done, 0 queued or running, 0 diverged, 2 to do" in call("sweep", *version2)
    then = pd.read_csv(STORED / "expected" / "version2_once_finished.csv").query(
        "column == 'chalk'"
    )
    now = dataframe(sweep, kinds=["accuracy"]).query("column == 'chalk'")
    assert now["row"].tolist() == then["row"].tolist()
    assert now["seeds"].tolist() == then["seeds"].tolist()
    assert now["mean"].tolist() == pytest.approx(then["mean"].tolist(), abs=0.3)
    assert "12 done" in call("sweep", *version2, "--dry_run")

    before = set(sweep.iterdir())
    call("average", "--input_dir", sweep, *version2[-2:])
    assert set(sweep.iterdir()) == before
    assert "vouch" not in call("sweep", *version2, "--n_trials", 3)
    now = dataframe(sweep, rules=["last"], kinds=["accuracy"]).query("column == 'chalk'")
    assert now["seeds"].tolist() == [3, 3, 2, 3, 3, 2, 1]


@pytest.mark.slow
def test_an_edit_since_version_2_is_noticed(call, version2, tmp_path):
    plugin = version2[-1]
    plugin.write_text(plugin.read_text().replace("images * self", "images + self"))
    text = call("sweep", *version2, "--dry_run")
    assert "The code of Dimmed changed (edited: study.py" in text and "6 done" in text
    assert "10 done" in call("sweep", *version2, "--dry_run", "--same_code")


@pytest.mark.parametrize("name", ["update", "predict"])
@pytest.mark.slow
def test_version_2_runs_of_a_method_that_it_mishandled_train_again(call, version2, tmp_path, name):
    method = f"\n    def {name}(self, *inputs):\n        return super().{name}(*inputs)\n"
    for file in tmp_path.rglob("study.py"):  # The sweep's copies too, so that this is no edit.
        file.write_text(file.read_text() + method)
    text = call("sweep", *version2, "--dry_run")
    assert "The code of Dimmed changed (dgfreq now trains it otherwise" in text and "6 done" in text
    assert "10 done" in call("sweep", *version2, "--dry_run", "--same_code")


@pytest.mark.slow
def test_a_version_1_search_of_a_plugin_is_done(call, tmp_path):
    """Its stored hyperparameters do not say which of them were searched."""
    sweep = shutil.copytree(STORED / "version1_unfinished", tmp_path / "sweep")
    plugin = write_plugin(tmp_path / "of_version1.py", "Mine", PLUGIN)
    manifest = json.loads((path := sweep / ".dgfreq" / "manifest.json").read_text())
    manifest["runs"] = {k: s for k, s in manifest["runs"].items() if s["algorithm"] == "Mine"}
    for name, spec in manifest["runs"].items():
        spec["hparams_seed"] = 1
        info = json.loads((sweep / name / "run.json").read_text())
        drawn = Settings.of(msgspec.convert(spec | {"algorithm": "ERM"}, RunSpec), Site()).hparams
        info |= {"spec": spec, "hparams": {k: drawn[k] for k in info["hparams"]}}
        (sweep / name / "run.json").write_text(json.dumps(info))
    path.write_text(json.dumps(manifest))
    text = call("sweep", "launch", *plugin, "--output_dir", sweep, "--dry_run")
    assert "2 done, 0 queued or running, 0 diverged, 0 to do" in text

"""Users' commands on a GPU, with their plugins and their data. Run with `--cuda`."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, cli, records, run_folders, stop_at

import dgfreq
from dgfreq.analysis.catalogue import BUILT_IN

pytestmark = pytest.mark.cuda
SMALL = {"backbone": "resnet20", "image_size": 32, "batch_size": 8}
VIT = {"backbone": "test_vit", "pretrained": False}
ADVERSARIAL = "--plugin", ROOT / "algorithms" / "adversarial.py", "--algorithm", "Adversarial"
ADAPTERS = "adabn", "tent", "t3a", "amplitude", "feature_amplitude"


@pytest.fixture(scope="module")
def table(unpack, tmp_path_factory):
    """A user's table, in which five of seven images are of one class."""
    paths = sorted(unpack("pacs_sample").glob("PACS/*/*/*"))
    rows = [(path, path.parent.name, path.parent.parent.name) for path in paths]
    frame = pd.DataFrame(rows, columns=["path", "label", "domain"])
    frame.loc[frame.label < "house", "label"] = "common"
    frame.to_csv(file := tmp_path_factory.mktemp("table") / "images.csv", index=False)
    return file


def assert_ran_on_the_gpu(folder):
    last = records(folder)[-1]
    assert (last["device"], last["fallback"]) == (torch.cuda.get_device_name(), "")


@pytest.mark.parametrize(
    ("method", "hparams"),
    [
        (ADVERSARIAL, {}),
        (ADVERSARIAL, VIT | {"swad": True}),
        (("--algorithm", "PhaMa"), {"swad": True, "select_by": "macro_f1"}),
        ((), {"sma": True, "sma_start": 5, "augmentation": "randaugment"}),
        ((), {"accumulate": 2, "optimizer": "lamb", "class_balanced": True}),
        ((), VIT | {"trainable": "lora"}),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_a_stopped_run_ends_as_one_that_was_not(
    call, monkeypatch, table, tmp_path, method, hparams
):
    flags = "train", *method, "--dataset", "Folder", "--data_dir", table, "--precision", "fp32"
    flags += "--hparams", SMALL | hparams, "--steps", 21, "--checkpoint_freq", 5
    call(*flags, "--output_dir", tmp_path / "whole")
    stop_at(monkeypatch, 12)
    call(*flags, "--output_dir", tmp_path / "stopped", status=130)
    assert "Resuming after 13" in call(*flags, "--output_dir", tmp_path / "stopped")
    whole, stopped = ([r["loss"] for r in records(tmp_path / k)] for k in ("whole", "stopped"))
    assert stopped == pytest.approx(whole, rel=0.05)  # Some kernels are not deterministic.
    assert_ran_on_the_gpu(tmp_path / "stopped")


def test_check_passes_a_correct_plugin():
    cli("check", *ADVERSARIAL)


@pytest.mark.parametrize("command", ["adapt", "average"])
def test_derived_runs_and_probes_store_their_predictions(table, tmp_path, command):
    methods = ADAPTERS if command == "adapt" else ["greedy"]
    flags = "--datasets Folder --test_envs 0 --single_test_envs --n_trials 1 --precision fp32"
    flags += " --steps 30 --skip_confirmation --runs_per_gpu 4 --algorithms ERM"
    flags += " LinearProbe --n_hparams 1" if command == "adapt" else " --n_hparams 2"
    hparams = SMALL | {"shared_start": command == "average"}
    where = "--data_dir", table, "--output_dir", tmp_path
    cli("sweep", "launch", *flags.split(), "--hparams", hparams, *where)
    trained = len(run_folders(tmp_path))
    cli(command, "--input_dir", tmp_path, "--method", *methods, "--runs_per_gpu", 4)
    assert len(run_folders(tmp_path)) >= trained + len(methods)
    for folder in run_folders(tmp_path):
        stored = dgfreq.predictions(folder).query("split == 'test'")
        assert np.isfinite(stored.loss).all() and len(stored) == 112
        assert_ran_on_the_gpu(folder)


def test_evaluate_and_every_diagnostic_run(call, table, tmp_path):
    flags = "--dataset", "Folder", "--data_dir", table, "--hparams", SMALL | {"lr": 0.003}
    call("train", *flags, "--steps", 100, "--output_dir", tmp_path)
    confidences = []
    for device in ("cpu", "cuda"):
        file = tmp_path / f"{device}.csv"
        flags = "--device", device, "--precision", "fp32", "--predictions", file
        call("evaluate", tmp_path, "--data_dir", table, *flags)
        confidences.append(pd.read_csv(file).confidence)
    np.testing.assert_allclose(*confidences, atol=0.01)
    names = [name for name in BUILT_IN if name != "corruption"]  # It needs an extra.
    cli("analyze", "report", *names, "--input_dir", tmp_path, "--max_images", 32)
    assert (tmp_path / "analysis" / "suppression.csv").exists()

"""The predictions that a run keeps."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import PLUGIN, records, stop_at
from sklearn.metrics import f1_score, log_loss

import dgfreq
from dgfreq.errors import DamagedFile, UserError
from dgfreq.runs.predictions import Names, StoredPredictions, read_predictions, write_predictions
from dgfreq.training import loop
from dgfreq.training.evaluation import predictions_from

TRAIN = ("--plugin", PLUGIN, "--dataset", "Tiny", "--test_envs", 1, "--steps", 9)


@pytest.mark.parametrize("hparams", [{}, {"swad": True}, {"sma": True, "sma_start": 2}], ids=str)
def test_they_are_those_of_the_checkpoints_and_give_the_records(call, tmp_path, hparams):
    call("train", *TRAIN, "--hparams", hparams, "--output_dir", tmp_path)
    from plugin import Tiny

    images = torch.from_numpy(Tiny().load().images.array).permute(0, 3, 1, 2) / 255
    best = max(records(tmp_path), key=lambda record: record["val_acc"])
    for name, record in (("selected", best), ("last", records(tmp_path)[-1])):
        table = dgfreq.predictions(tmp_path, name)
        sizes = {("a", "val"): 8, ("b", "test"): 32, ("c", "val"): 8}
        assert table.groupby(["domain", "split"]).size().to_dict() == sizes
        rows = table["image"].astype(int).tolist()
        assert list(table["label"]) == [("dark", "light")[row % 2] for row in rows]
        expected = dgfreq.load(tmp_path, name)(images[rows]).softmax(1).detach()
        np.testing.assert_allclose(table[["p_dark", "p_light"]], expected, atol=2e-2)
        test = table[table["split"] == "test"]
        f1 = f1_score(test["label"], test["predicted"], average="macro")
        assert record["env1_in_macro_f1"] == pytest.approx(f1)
        val = table[table["split"] == "val"]
        assert record["val_nll"] == pytest.approx(log_loss(val["label"], val["p_light"]), 1e-4)
        hits = (val["label"] == val["predicted"]).groupby([val["domain"], val["label"]])
        assert record["val_worst_group"] == hits.mean().min()


def test_a_run_that_is_killed_before_it_writes_them_does_so_when_it_resumes(
    call, tmp_path, monkeypatch
):
    call("train", *TRAIN, "--skip_model_save", "--output_dir", tmp_path / "whole")
    flags = (*TRAIN, "--skip_model_save", "--output_dir", tmp_path / "cut")

    def killed_at_the_end(run, name, stored):
        if stored.step == 8:
            raise KeyboardInterrupt
        write_predictions(run, name, stored)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "write_predictions", killed_at_the_end)
        stop_at(patch, 3)
        for _ in range(2):
            call("train", *flags, status=130)
    with pytest.raises(UserError, match="finished run"):
        dgfreq.predictions(tmp_path / "cut", "last")
    call("train", *flags)
    for name in ("selected", "last"):
        whole, cut = (dgfreq.predictions(tmp_path / run, name) for run in ("whole", "cut"))
        assert whole.equals(cut)
    code = "import sys, dgfreq; dgfreq.predictions(sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "cut"], check=True)

    file = tmp_path / "cut" / "predictions_last.npz"
    for content in (b"", b"text", file.read_bytes()[:500]):
        file.write_bytes(content)
        with pytest.raises(DamagedFile, match="predictions_last.npz"):
            dgfreq.predictions(tmp_path / "cut", "last")


def test_domainnets_stay_under_a_tenth_of_a_resnet_50(tmp_path):
    """A fiftieth of the most that a run keeps: the target real, and a fifth of the others."""
    count, rng = (175_327 + 84_000) // 50, np.random.default_rng(0)
    labels = np.sort(rng.integers(345, size=count))
    logits = torch.from_numpy(3 * rng.normal(size=(count, 345)) + 5 * np.eye(345)[labels]).float()
    images = [f"real/class_{c}/real_{c:03}_{rng.integers(999):06}.jpg" for c in labels]
    names = Names(list(map(str, range(345))), ["real"], {"image": images})
    zeros, said = np.zeros(count, int), predictions_from(logits, labels, labels)
    for name in ("selected", "last"):
        write_predictions(tmp_path, name, StoredPredictions(0, names, zeros, zeros, zeros, said))
    assert 50 * sum(path.stat().st_size for path in tmp_path.iterdir()) < 9.4e6
    assert list(dgfreq.predictions(tmp_path)["label_rank"]) == list(said.label_rank)
    with pytest.raises(UserError, match="does not store every probability"):
        _ = read_predictions(tmp_path, "last").predictions.probabilities

"""Each registered algorithm, through training, resume and reload on real images."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import BUILT_IN_METHODS, DEVICES, assert_same_run, records

import dgfreq
from dgfreq.augment.pipeline import prepare
from dgfreq.datasets import Folder
from dgfreq.fourier import high_pass, to_range
from dgfreq.training.loop import Trainer

# A short run needs a short fit, and 16 px digits have little above the usual radius.
SHORT = {"CDES": {"cdes_fit_steps": 20}, "HARS": {"hars_cutoff": 0.125}}
CASES = [(name, SHORT.get(name, {})) for name in BUILT_IN_METHODS] + [
    ("CDES", {"cdes_fit_steps": 20, "cdes_variant": "scr"}),
    ("APR", {"apr_variant": "sp"}),
    ("ERM", {"swad": True}),
    ("ERM", {"sma": True, "sma_start": 45}),
]


@pytest.fixture(scope="module")
def digits(unpack, tmp_path_factory):
    """500 images of each real digit set."""
    root = tmp_path_factory.mktemp("few_digits")
    for folder in unpack("digits").glob("digits/*/*"):
        (copy := root / folder.parent.name / folder.name).mkdir(parents=True)
        for path in sorted(folder.iterdir())[:50]:
            (copy / path.name).symlink_to(path)
    return root


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "own"), CASES, ids=str)
@pytest.mark.slow
def test_it_learns_resumes_and_reloads(call, digits, tmp_path, monkeypatch, name, own, device):
    hparams = {
        "image_size": 16,
        "backbone": "convnet32",
        "batch_size": 16,
        "data_augmentation": False,
        "lr": 0.003,
    } | own
    flags = (
        *"train --dataset Folder --data_dir".split(),
        digits,
        "--algorithm",
        name,
        "--test_envs",
        1,
    )
    flags += ("--steps", 120, "--checkpoint_freq", 40, "--hparams", hparams, "--device", device)
    update, cut_at = Trainer._update, 10 if name == "CDES" else 95  # CDES is then still fitting.

    def leave_a_copy(trainer, step):
        if step == cut_at:
            trainer._save()
            shutil.copytree(trainer.folder.path, tmp_path / "cut")
        update(trainer, step)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_update", leave_a_copy)
        call(*flags, "--output_dir", tmp_path / "whole")
    assert f"Resuming after {cut_at}" in call(*flags, "--output_dir", tmp_path / "cut")
    if device == "cpu":
        assert_same_run(tmp_path / "whole", tmp_path / "cut")

    data = Folder(digits, hparams).load()
    rows = np.concatenate([data.domains[0], data.domains[2]])
    images = prepare(*data.images.fetch(rows), 16, torch.device("cpu"))
    if name == "HARS":
        images = to_range(high_pass(images, 2))
    with torch.no_grad():
        predicted = dgfreq.load(tmp_path / "cut", "last")(images).argmax(1).numpy()
    accuracy, last = np.mean(predicted == data.labels[rows]), records(tmp_path / "cut")[-1]
    assert accuracy > 0.5, json.dumps(last)
    if name != "HARS":
        recorded = sum(0.4 * last[f"env{i}_in_acc"] + 0.1 * last[f"env{i}_out_acc"] for i in (0, 2))
        assert accuracy == pytest.approx(recorded, abs=0.015)

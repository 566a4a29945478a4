"""SWAD, against khanrc/swad's `LossValley`, and its place in a run."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import PLUGIN, assert_same_run, lacking, records, weights
from torch.testing import assert_close

import dgfreq
from dgfreq.errors import Interrupted
from dgfreq.runs.migrate import upgrade_resume
from dgfreq.spec import RunSpec, Site
from dgfreq.training import checkpoints, weight_averaging
from dgfreq.training.experiment import Experiment
from dgfreq.training.settings import Settings
from dgfreq.training.swad import Swad

# Gives their class one-hot weights, so that its average spells out each segment's share.
THEIR_SHARES = """
import json, sys, types, torch
from domainbed.lib.swa_utils import AveragedModel
from domainbed.swad import LossValley
torch.nn.Module.cuda = lambda self: self
quiet = types.SimpleNamespace(logger=types.SimpleNamespace(error=lambda _: None))
for losses, converge, tolerance in json.load(sys.stdin):
    swad = LossValley(quiet, converge, tolerance, 0.3)
    model = torch.nn.Linear(len(losses), 1, False)
    for step, loss in enumerate(losses):
        model.weight.data = torch.eye(len(losses))[step : step + 1]
        (segment := AveragedModel(model)).update_parameters(model, step=step)
        swad.update_and_evaluate(segment, 0, loss, None)
    print(next(swad.get_final_model().parameters())[0].tolist(), file=sys.stderr)
"""
THEIR_WINDOWS = [
    ([9, 8, 7, 6], [3]),
    ([9, 5, 3, 2.3, 2.2, 2.1, 2, 2.1, 2.2, 2.3, 3, 4, 5, 5, 5, 5, 5], [4, 5, 6, 6, 7, 8, 9]),
    ([9, 5, 2, 2.1, 2.2, 2, 2, 2, 2, 9], [3, 2, 3, 4, 5, 6, 7, 8]),
]


def make(weight, converge=3, tolerance=6):
    hparams = {"swad_n_converge": converge, "swad_n_tolerance": tolerance}
    return Swad([weight], hparams | {"swad_tolerance_ratio": 0.3})


def our_shares(losses, converge=3, tolerance=6):
    weight = torch.zeros(len(losses))
    swad = make(weight, converge, tolerance)
    for step, loss in enumerate(losses):
        for scale in (0.5, 1.5):
            weight.copy_(scale * torch.eye(len(losses))[step])
            swad.after_step()
        swad.close_segment(loss, step)
        swad.load_state_dict(swad.state_dict())
        if swad.state.overfitted:
            break
    window = swad.install()
    assert_close(weight, torch.bincount(torch.tensor(window), minlength=len(losses)) / len(window))
    return weight, window


def test_random_curves_give_the_authors_average():
    if not (path := os.environ.get("SWAD_PATH")):
        lacking("swad", "needs a checkout of khanrc/swad in SWAD_PATH")
    rng, cases = np.random.default_rng(0), [(losses, 3, 6) for losses, _ in THEIR_WINDOWS]
    for _ in range(400):
        count = int(rng.integers(1, 40))
        losses = np.linspace(-1, rng.uniform(-0.5, 2), count) ** 2 + rng.random(count) / 3
        cases.append((losses.tolist(), *rng.integers(1, 8, 2).tolist()))
    theirs = subprocess.run(
        [sys.executable, "-c", THEIR_SHARES],
        input=json.dumps(cases), cwd=path, capture_output=True, text=True, check=True,
    )  # fmt: skip
    for case, line in zip(cases, theirs.stderr.splitlines(), strict=True):
        assert_close(our_shares(*case)[0], torch.tensor(json.loads(line)), msg=str(case))


@pytest.mark.parametrize(("losses", "window"), THEIR_WINDOWS)
def test_windows_that_the_authors_code_gave(losses, window):
    assert our_shares(losses)[1] == window


@pytest.mark.parametrize(("dataset", "every"), [("PACS", 100), ("VLCS", 50), ("DomainNet", 500)])
def test_it_evaluates_as_often_as_its_authors(dataset, every):
    def frequency(**fields):
        spec = RunSpec(dataset, "ERM", (0,), "domainbed", {"swad": True}, **fields)
        return Settings.of(spec, Site()).evaluate_every

    assert (frequency(), frequency(checkpoint_freq=7)) == (every, 7)


@pytest.mark.slow
def test_a_run_reports_the_average_with_batch_norm_refitted(call, tmp_path, monkeypatch):
    history, batches, step, minibatches = [], [], Experiment.step, Experiment.minibatches

    def watched_step(self, number):
        logged = step(self, number)
        history.append(self.algorithm.network.classifier.weight.detach().clone())
        return logged

    def watched_batches(self, number):
        batches.append(minibatches(self, number))
        return batches[-1]

    monkeypatch.setattr(Experiment, "step", watched_step)
    monkeypatch.setattr(Experiment, "minibatches", watched_batches)
    flags = "train", "--plugin", PLUGIN, "--dataset", "Tiny", "--steps", 9
    flags += "--precision", "fp32", "--checkpoint_freq", 2, "--hparams"
    call(*flags, {"swad": True, "backbone": "resnet20"}, "--output_dir", tmp_path)
    (record,) = records(tmp_path)
    segments = [torch.stack(history[max(0, n - 1) : n + 1]).mean(0) for n in record["swad_window"]]
    assert_close(weights(tmp_path)["network.classifier.weight"], torch.stack(segments).mean(0))

    featurizer = dgfreq.load(tmp_path).featurizer
    images = torch.cat([part for batch in batches[:9] for part, _ in batch])
    convolution, norm, _ = featurizer.backbone.body.stem
    assert_close(norm.running_mean, convolution(featurizer.normalize(images)).mean((0, 2, 3)))


@pytest.mark.slow
def test_a_run_saves_by_the_clock_and_not_at_each_evaluation(call, tmp_path, monkeypatch):
    sizes, write = [], checkpoints.write_bytes
    monkeypatch.setattr(
        checkpoints, "write_bytes", lambda path, data: sizes.append(len(data)) or write(path, data)
    )
    hparams = {"swad": True, "swad_tolerance_ratio": 9, "batch_size": 2}
    flags = "train", "--plugin", PLUGIN, "--dataset", "Tiny", "--steps", 20, "--checkpoint_freq", 1
    call(*flags, "--hparams", hparams, "--output_dir", tmp_path / "once")
    assert len(sizes) == 4 and sum(sizes) < 20 * min(sizes)
    call(*flags, "--hparams", hparams, "--save_interval", 1e-9, "--output_dir", tmp_path / "often")
    assert len(sizes) > 24


@pytest.mark.slow
def test_a_stop_while_the_average_is_scored_resumes_exactly(call, tmp_path, monkeypatch):
    def stopped(experiment, stop):
        raise Interrupted

    flags = "train", "--plugin", PLUGIN, "--dataset", "Tiny", "--steps", 7, "--checkpoint_freq", 1
    flags += "--hparams", {"swad": True}, "--output_dir"
    call(*flags, tmp_path / "whole")
    with monkeypatch.context() as patch:
        patch.setattr(weight_averaging, "refit_batch_norm", stopped)
        call(*flags, tmp_path / "cut", status=130)
    assert "after 7 of 7" in call(*flags, tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_a_version_1_window_is_carried_on():
    """It had averaged segments 0 and 1, and 2 was above the threshold."""
    one_hot, weight = torch.eye(5), torch.zeros(5)
    old = {"segment": None, "segment_steps": 0, "pending": [([one_hot[2]], 9.0, 2)]}
    old |= {"threshold": 2.0, "mean": [one_hot[:2].mean(0)], "window": [0, 1]}
    upgrade_resume(
        contents := {"format_version": 1, "algorithm": {}, "swad": old}, {"swad_n_tolerance": 6}
    )
    (swad := make(weight)).load_state_dict(contents["averaging"])
    for step, loss in ((3, 1.0), (4, 9.0)):
        weight.copy_(one_hot[step])
        swad.after_step()
        swad.close_segment(loss, step)
    assert swad.install() == [0, 1, 2, 3]
    assert_close(weight, one_hot[:4].mean(0))

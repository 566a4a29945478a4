"""LinearProbe, and the features that its runs share."""

import numpy as np
import pytest
import timm
import torch
from helpers import PLUGIN, cli, lacking, records, run_folders
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close

import dgfreq
from dgfreq.algorithms import LinearProbe
from dgfreq.errors import UserError
from dgfreq.networks import architecture_named
from dgfreq.networks.network import Featurizer

WEIGHTS = "resnet18.tv_in1k"
HPARAMS = {"backbone": WEIGHTS, "image_size": 32}


@pytest.fixture
def probe(call, unpack, tmp_path, monkeypatch):
    """Trains one on PACS's sample. Returns its folder, and how many images the backbone saw."""
    try:
        architecture_named(WEIGHTS, True).make((3, 32, 32))
    except UserError:
        lacking("weights", "needs ResNet-18's weights from Hugging Face")
    monkeypatch.setenv("DGFREQ_CACHE", str(tmp_path / "cache"))
    forward, seen = Featurizer.forward, []
    monkeypatch.setattr(Featurizer, "forward", lambda s, x: seen.append(len(x)) or forward(s, x))
    flags = ("--dataset", "PACS", "--data_dir", unpack("pacs_sample"), "--allow_partial_data")
    flags += ("--algorithm", "LinearProbe", "--precision", "fp32")

    def train(name, *more, **hparams):
        seen.clear()
        call(
            "train", *flags, "--hparams", HPARAMS | hparams, "--output_dir", tmp_path / name, *more
        )
        return tmp_path / name, sum(
            count for count in seen if count > 4
        )  # A checkpoint tests a few more.

    return train


@pytest.mark.slow
def test_it_equals_timm_with_scikit_learn_and_loads_and_exports(probe, call, unpack, tmp_path):
    run, _ = probe("run", probe_c=0.01)
    root, stored = unpack("pacs_sample") / "PACS", dgfreq.predictions(run).set_index("image")
    names = np.array([str(path.relative_to(root)) for path in sorted(root.glob("*/*/*"))])
    images = [Image.open(root / name).convert("RGB").resize((32, 32), 2) for name in names]
    pixels = torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255
    body = timm.create_model(WEIGHTS, pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(body.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    with torch.no_grad():
        features = body((pixels - mean) / std).numpy()
    labels = np.array([name.split("/")[1] for name in names])
    trains = ~np.isin(names, stored.index) & ~np.char.startswith(names, "art_painting")
    oracle = LogisticRegression(C=0.01, max_iter=5000).fit(features[trains], labels[trains])
    expected = oracle.predict_proba(features)
    held_out = np.isin(names, stored.index)
    assert (
        np.abs(expected.max(1)[held_out] - stored.loc[names[held_out], "confidence"]).max() < 0.03
    )
    logits = dgfreq.load(run)(pixels[:20])
    np.testing.assert_allclose(logits.softmax(1).detach(), expected[:20], atol=0.01)

    assert (run / "selected.pt").stat().st_size < 10**5
    call("export", run, "--output_dir", tmp_path / "export")
    exported = timm.create_model(f"local-dir:{tmp_path / 'export'}", pretrained=True).eval()
    assert_close(exported((pixels[:20] - mean) / std), logits, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_features_are_computed_again_only_if_they_would_differ(probe):
    assert probe("first")[1] == 560
    assert probe("other", "--test_envs", 2, "--trial_seed", 1, "--hparams_seed", 3)[1] == 0
    assert probe("normalised", normalization="cifar")[1] == 560


@pytest.mark.parametrize("present", [[0, 1, 2, 3], [1, 3], [0, 2, 3]])
@pytest.mark.slow
def test_two_classes_and_absent_ones_get_scikit_learns_probabilities(present):
    hparams = {"backbone": "convnet", "pretrained": False, "class_balanced": True}
    method = LinearProbe((3, 16, 16), 4, 1, hparams)
    labels = np.resize([*present, present[0]], 80)
    features = torch.randn(80, 64) + torch.tensor(labels)[:, None] / 4
    method.fit(features, labels)
    oracle = LogisticRegression(class_weight="balanced", tol=1e-8, max_iter=5000)
    expected = oracle.fit(features.numpy(), labels).predict_proba(features.numpy())
    found = method.network.classifier(features).softmax(1).detach()
    np.testing.assert_allclose(found[:, present], expected, atol=0.01)


@pytest.mark.slow
def test_a_search_draws_only_the_penalty_and_is_one_row(tmp_path):
    flags = ("--plugin", PLUGIN, "--datasets", "Tiny", "--algorithms", "LinearProbe")
    flags += ("--test_envs", 0, "--n_trials", 1, "--n_hparams", 3, "--single_test_envs")
    cli("sweep", "launch", *flags, "--hparams", {"backbone": "convnet"}, "--output_dir", tmp_path)
    drawn = [records(run)[0]["hparams"] for run in run_folders(tmp_path)]
    assert len({hparams.pop("probe_c") for hparams in drawn}) == 3
    assert drawn == [drawn[0]] * 3
    assert len(dgfreq.reporting.leaderboard([tmp_path], kinds=["accuracy"]).tables[0].rows) == 1

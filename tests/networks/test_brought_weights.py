"""Backbones that a user brings: a timm folder, a repository, a run, or a registered model."""

import json
import shutil

import helpers
import huggingface_hub
import pytest
import timm
import torch
from helpers import PLUGIN, cli, records, weights
from torch.testing import assert_close

import dgfreq
from dgfreq.networks import architecture_named

TINY = ("train", "--plugin", PLUGIN, "--dataset", "Tiny", "--steps", 1)
BODY = "network.featurizer.backbone.body."


@pytest.fixture
def probe(call, tmp_path):
    """Train only a head on a backbone. Returns the backbone's weights as the run saved them."""

    def train(backbone, folder="probed", *flags, **hparams):
        hparams = {"backbone": backbone, "trainable": "head", "batch_size": 4} | hparams
        call(*TINY, *flags, "--hparams", hparams, "--output_dir", tmp_path / folder)
        stored = weights(tmp_path / folder).items()
        return {k.removeprefix(BODY): v for k, v in stored if k.startswith(BODY)}

    return train


def timm_folder(folder, seed=0):
    """A ViT with arguments and a normalisation that its name does not have, saved by timm."""
    torch.manual_seed(seed)
    unusual = {"mean": (0.1, 0.2, 0.3), "std": (0.4, 0.5, 0.6)}
    arguments = {"depth": 2, "img_size": 16}
    model = timm.create_model("test_vit", pretrained_cfg_overlay=unusual, **arguments)
    timm.models._hub.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return {k: v for k, v in model.state_dict().items() if not k.startswith("head.")}


def test_a_timm_folder_trains_and_its_run_outlives_it(call, probe, tmp_path):
    expected = timm_folder(folder := tmp_path / "mine")
    assert_close(probe(f"local-dir:{folder}"), expected)
    shutil.rmtree(folder)
    model = dgfreq.load(tmp_path / "probed")
    assert model.featurizer.normalize.mean.flatten().tolist() == pytest.approx([0.1, 0.2, 0.3])
    assert_close(probe(f"run:{tmp_path / 'probed'}", "from_run"), expected)
    call("export", tmp_path / "from_run", "--output_dir", folder)
    assert_close(probe(f"local-dir:{folder}", "from_export"), expected)
    assert probe(f"local-dir:{folder}", "larger", image_size=32)["pos_embed"].shape[1] == 5


def test_weights_count_by_their_content(call, probe, tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        timm_folder(tmp_path / name, seed)
    a, b, c = (architecture_named(f"local-dir:{tmp_path / k}", True).weights for k in "abc")
    assert a == b != c
    probe(backbone := f"local-dir:{tmp_path / 'a'}")
    assert records(tmp_path / "probed")[0]["weights"] == a
    probe(f"local-dir:{tmp_path / 'b'}")  # The same run, which has finished.
    timm_folder(tmp_path / "a", 1)
    flags = "--hparams", {"backbone": backbone, "trainable": "head", "batch_size": 4}
    assert "different run" in call(*TINY, *flags, "--output_dir", tmp_path / "probed", status=1)


def test_a_repository_is_read_from_the_hubs_cache(probe, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--someone--mine"
    expected = timm_folder(repository / "snapshots" / "abc")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", pytest.fail)
    assert_close(probe("hf-hub:someone/mine"), expected)


def test_a_run_with_one_of_our_backbones_is_a_start(probe, tmp_path):
    expected = probe("resnet20", "first", trainable="all")
    assert_close(probe(f"run:{tmp_path / 'first' / 'last.pt'}", "second", "--seed", 1), expected)


def test_a_registered_model_starts_from_its_file(probe, tmp_path):
    model = timm.models.ResNet(timm.models.resnet.BasicBlock, (1, 1, 1, 1), channels=(8,) * 4)
    torch.save(model.state_dict(), file := tmp_path / "weights.pth")
    (plugin := tmp_path / "my_backbone.py").write_text(f"""
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model, resnet

default_cfgs = generate_default_cfgs({{"my_net": {{"file": {str(file)!r}, "classifier": "fc"}}}})

@register_model
def my_net(pretrained=False, **arguments):
    arguments |= dict(block=resnet.BasicBlock, layers=(1, 1, 1, 1), channels=(8,) * 4)
    return build_model_with_cfg(resnet.ResNet, "my_net", pretrained, **arguments)
""")
    found = probe("my_net", "probed", "--plugin", plugin)
    assert_close(found, {k: v for k, v in model.state_dict().items() if not k.startswith("fc.")})
    assert records(tmp_path / "probed")[0]["weights"].startswith("my_net@")
    file.unlink()
    assert dgfreq.load(tmp_path / "probed")(torch.rand(1, 3, 16, 16)).shape == (1, 2)


@pytest.mark.parametrize(
    ("source", "spoil", "message"),
    [
        (
            "local-dir",
            lambda folder: (folder / "config.json").unlink(),
            "config.json, which is not",
        ),
        ("local-dir", lambda folder: (folder / "config.json").write_text("{}"), "as timm saves it"),
        ("local-dir", lambda folder: deepen(folder / "config.json"), "do not fit test_vit"),
        ("run", lambda folder: None, "selected.pt, which is not there"),
        ("run", lambda folder: torch.save(print, folder / "selected.pt"), "checkpoint of dgfreq's"),
    ],
)
def test_what_is_no_backbone_is_refused(call, tmp_path, source, spoil, message):
    timm_folder(folder := tmp_path / "mine")
    spoil(folder)
    flags = "--hparams", {"backbone": f"{source}:{folder}"}, "--output_dir", tmp_path / "run"
    assert message in call(*TINY, *flags, status=1)


def deepen(path):
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"model_args": config["model_args"] | {"depth": 3}}))


def test_a_run_that_trained_on_the_target_is_no_start(call, probe, tmp_path):
    probe("convnet", "first")
    flags = "--hparams", {"backbone": f"run:{tmp_path / 'first'}"}, "--output_dir", tmp_path / "run"
    assert "was trained on b" in call(*TINY, *flags, "--test_envs", 1, status=1)


@pytest.mark.slow
def test_a_sweep_trains_again_when_the_weights_change_and_not_when_they_move(tmp_path):
    def launch(folder, *more):
        flags = "--algorithms", "ERM", "--n_trials", 1, "--test_envs", 0, "--steps", 1, "--hparams"
        flags += {"backbone": f"local-dir:{folder}"}, "--output_dir", tmp_path / "sweep"
        return cli("sweep", "launch", *helpers.TINY, *flags, *more).stdout

    timm_folder(tmp_path / "a")
    launch(tmp_path / "a")
    (tmp_path / "a").rename(tmp_path / "b")
    assert "1 done" in launch(tmp_path / "b", "--dry_run")
    timm_folder(tmp_path / "a", seed=1)
    assert "1 to do" in launch(tmp_path / "a")
    assert len({records(run)[0]["row_id"] for run in helpers.run_folders(tmp_path / "sweep")}) == 2

"""A head from text, the zero-shot row and LoRA, on real weights and images."""

import functools

import numpy as np
import pytest
import timm
import torch
from helpers import PLUGIN, lacking, records, weights
from PIL import Image
from torch.testing import assert_close

import dgfreq
from dgfreq.algorithms import ERM
from dgfreq.files import cache_folder

CLIP = "vit_base_patch16_clip_224.openai"


@pytest.mark.slow
def test_zero_shot_gives_open_clips_logits(call, unpack, tmp_path):
    import open_clip

    try:
        model = open_clip.create_model("ViT-B-16-quickgelu", pretrained="openai").eval()
    except RuntimeError:
        lacking("weights", "needs CLIP's weights from Hugging Face")
    classes, images = ["dog", "guitar", "house"], []
    for domain in ("cartoon", "photo"):
        for name in classes:
            (folder := tmp_path / "own" / domain / name).mkdir(parents=True)
            for path in sorted((unpack("pacs_sample") / "PACS" / domain / name).iterdir())[:2]:
                image = Image.open(path).convert("RGB").resize((224, 224))
                image.save(folder / f"{path.stem}.png")
            images.append(np.asarray(image))
    flags = ("--dataset", "Folder", "--data_dir", tmp_path / "own", "--algorithm", "ZeroShot")
    call("train", *flags, "--hparams", {"backbone": CLIP}, "--output_dir", run := tmp_path / "run")
    assert [record["env0_in_acc"] for record in records(run)] == [1.0]
    cached = set(cache_folder().iterdir())
    flags = (*flags[:-1], "LinearProbe", "--hparams", {"backbone": CLIP}, "--test_envs", 1)
    call("train", *flags, "--output_dir", tmp_path / "probe")
    assert set(cache_folder().iterdir()) == cached  # It has used the same features.

    pixels = torch.from_numpy(np.stack(images[::3])).permute(0, 3, 1, 2) / 255
    mean, deviation = (
        torch.tensor(own)[:, None, None]
        for own in (open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    )
    texts = open_clip.get_tokenizer("ViT-B-16")([f"a photo of a {name}." for name in classes])
    with torch.no_grad():
        expected = model.get_logits((pixels - mean) / deviation, texts)[0]
        assert_close(dgfreq.load(run)(pixels), expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("backbone", ["vit_tiny_patch16_224", "vit_small_patch14_dinov2"])
@pytest.mark.slow
def test_lora_trains_its_own_weights_and_the_head_alone(call, tmp_path, backbone):
    hparams = {"backbone": backbone, "pretrained": False, "trainable": "lora", "batch_size": 2}
    flags = ("--plugin", PLUGIN, "--dataset", "Tiny", "--steps", 3, "--save_model_every_checkpoint")
    call("train", *flags, "--hparams", hparams, "--output_dir", tmp_path)
    first, last = weights(tmp_path, "step0"), weights(tmp_path)
    changed = {name for name in first if not torch.equal(first[name], last[name])}
    assert changed == {name for name in first if "lora_" in name or "classifier" in name}
    assert sum("lora_A" in name for name in changed) == 24
    assert dgfreq.load(tmp_path, "last")(torch.rand(1, 3, 16, 16)).shape == (1, 2)


@pytest.mark.parametrize(
    "backbone",
    [
        "eva02_tiny_patch14_224",
        "beit_base_patch16_224",
        "swinv2_tiny_window8_256",
        "vit_small_patch16_dinov3_qkvb",
    ],
)
def test_every_lora_update_gets_a_gradient(monkeypatch, backbone):
    shallow = {"depths": (1, 1, 1, 1)} if "swin" in backbone else {"depth": 1}
    monkeypatch.setattr(timm, "create_model", functools.partial(timm.create_model, **shallow))
    hparams = {"backbone": backbone, "pretrained": False, "trainable": "lora"}
    method = ERM((3, 32, 32), 2, 1, hparams)
    method.backward([(torch.rand(2, 3, 32, 32), torch.arange(2))])
    trained = {name: p for name, p in method.named_parameters() if p.requires_grad}
    assert any("qkv.lora_B" in name for name in trained)
    assert [name for name, parameter in trained.items() if parameter.grad is None] == []

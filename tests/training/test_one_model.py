"""What is trained is what is scored, saved and loaded, for a plugin and on any backbone."""

import importlib
import subprocess
import sys

import pytest
import timm
import torch
from helpers import PLUGIN, ROOT, assert_same_run, lacking, records, stop_at, weights, write_plugin
from safetensors.torch import save_file
from torch.testing import assert_close

import dgfreq
from dgfreq.datasets import MiniDigits
from dgfreq.errors import UserError
from dgfreq.networks import architecture_named
from dgfreq.registry import ALGORITHMS
from dgfreq.spec import RunSpec, Site
from dgfreq.training.evaluation import predict
from dgfreq.training.settings import Settings

TINY = ("train", "--plugin", PLUGIN, "--dataset", "Tiny")
VIT = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"


def hparams_of(dataset="PACS", algorithm="ERM", protocol="domainbed", draw=0, **hparams):
    spec = RunSpec(dataset, algorithm, (0,), protocol, hparams, hparams_seed=draw)
    return Settings.of(spec, Site()).hparams


def forget(monkeypatch, name):
    """As in a process that has not imported the plugin."""
    monkeypatch.delitem(ALGORITHMS._classes, name)


@pytest.mark.slow
def test_a_hooked_model_is_scored_and_loaded_as_it_was_trained(call, tmp_path, monkeypatch):
    body = """
    def build(self):
        super().build()
        self.network.featurizer.register_forward_pre_hook(lambda _, inputs: 1 - inputs[0])
        for layer in self.network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.register_forward_hook(self.shift)

    def shift(self, layer, inputs, output):
        assert self.training == layer.training
        return output + 0.5
    """
    plugin = write_plugin(tmp_path / "hooked.py", "Hooked", body)
    hparams = {"backbone": "resnet20", "image_size": 16, "data_augmentation": False}
    flags = "--algorithm Hooked --protocol paper --steps 40 --checkpoint_freq 99".split()
    call("train", *plugin, *flags, "--hparams", hparams, "--output_dir", tmp_path / "run")
    data, last = MiniDigits().load(), records(tmp_path / "run")[-1]
    model = dgfreq.load(tmp_path / "run", "last")
    assert predict(model, data, data.domains[0]).correct.mean() == pytest.approx(
        last["env0_in_acc"], abs=0.005
    )
    assert last["env0_in_acc"] > 0.2
    assert model.classes == list("0123456789")

    with monkeypatch.context() as patch:
        patch.setattr(ALGORITHMS.get("Hooked"), "shift", lambda self, _, __, output: output + 0.4)
        with pytest.raises(UserError, match=r"Hooked \(hooked.py\) as it was in training"):
            dgfreq.load(tmp_path / "run")
    forget(monkeypatch, "Hooked")
    with pytest.raises(UserError, match=r"needs the plugin that defines Hooked \(hooked.py\)"):
        dgfreq.load(tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "line", "needs_plugin"),
    [
        ("WithExtraHead", "self.network.extra = torch.nn.Linear(2, 2)", False),
        (
            "WithNoise",
            "self.network.register_forward_hook(lambda m, _, y: y + m.training * torch.randn(1))",
            False,
        ),
        ("WithOtherHead", "self.network.classifier = torch.nn.Linear(64, 2, bias=False)", True),
        ("WithScale", "self.network.featurizer.normalize.std.mul_(1.1)", True),
        (
            "WithDraws",
            "self.network.register_forward_hook(lambda m, _, y: y * torch.rand(2))",
            True,
        ),
    ],
)
@pytest.mark.slow
def test_a_plugin_is_needed_only_if_it_changes_predictions(
    call, tmp_path, monkeypatch, name, line, needs_plugin
):
    body = f"def build(self):\n    super().build()\n    {line}"
    plugin = write_plugin(tmp_path / f"{name}.py", name, body)
    call(*TINY, *plugin, "--algorithm", name, "--output_dir", tmp_path / "run")
    images = torch.rand(3, 3, 16, 16)
    with_plugin = dgfreq.load(tmp_path / "run")(images)
    forget(monkeypatch, name)
    if needs_plugin:
        with pytest.raises(UserError, match=f"{name}.py"):
            dgfreq.load(tmp_path / "run")
    else:
        assert_close(dgfreq.load(tmp_path / "run")(images), with_plugin)


@pytest.mark.slow
def test_a_frozen_module_stays_still_and_off_the_disk(call, tmp_path, monkeypatch):
    body = """
    SCALE = 1

    def build(self):
        super().build()
        self.reference = self.freeze(copy.deepcopy(self.network))
        self.reference.classifier.weight.mul_(self.SCALE)
        self.start = copy.deepcopy(self.reference.state_dict())
        self.dropout = torch.nn.Dropout().eval()

    def predict(self, images):
        return self.network(images) + self.reference(images)

    def after_step(self):
        assert not any(m.training for m in (*self.reference.modules(), self.dropout))
        assert self.network.training
        torch.testing.assert_close(self.reference.state_dict(), self.start)
        optimised = {p for group in self.optimizer.param_groups for p in group["params"]}
        assert optimised == set(self.network.parameters())
    """
    flags = *TINY, *write_plugin(tmp_path / "anchored.py", "Anchored", body), "--algorithm"
    flags += "Anchored", "--hparams", {"backbone": "resnet20", "swad": True}, "--output_dir"
    call(*flags, tmp_path / "whole")
    stop_at(monkeypatch, 2)
    call(*flags, tmp_path / "cut", status=130)
    saved = torch.load(tmp_path / "cut" / "resume.pt")["algorithm"]["weights"]
    with monkeypatch.context() as patch:
        patch.setattr(ALGORITHMS.get("Anchored"), "SCALE", 2)
        assert "frozen modules" in call(*flags, tmp_path / "cut", status=1)
    call(*flags, tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    assert {name.partition(".")[0] for name in (*saved, *weights(tmp_path / "cut"))} == {"network"}
    assert dgfreq.load(tmp_path / "cut").reference.training is False


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Puts made-up weights into a Hugging Face cache of the test's own."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    def publish(name, file):
        repository = tmp_path / "hub" / f"models--timm--{name}"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs" / "main").write_text("a" * 40)
        (snapshot := repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
        model = timm.create_model(name).eval()
        save_file(model.state_dict(), snapshot / file)
        return model

    return publish


@pytest.mark.parametrize("file", ["model.safetensors", "open_clip_model.safetensors"])
@pytest.mark.slow
def test_a_run_starts_from_the_weights_with_their_own_normalisation(call, tmp_path, hub, file):
    published = hub("test_convnext.r160_in1k", file)
    hparams = {
        "backbone": "test_convnext",
        "trainable": "head",
        "image_size": 32,
        "recipe": "cifar",
    }
    call(*TINY, "--hparams", hparams, "--output_dir", tmp_path / "run")
    images, config = torch.rand(2, 3, 32, 32), published.pretrained_cfg
    normalised = (images - torch.tensor(config["mean"])[:, None, None]) / 0.5
    expected = published.forward_head(published.forward_features(normalised), pre_logits=True)
    assert_close(dgfreq.load(tmp_path / "run").featurizer(images), expected, atol=1e-4, rtol=0)
    assert records(tmp_path / "run")[0]["weights"] == "test_convnext.r160_in1k"


@pytest.mark.slow
def test_a_real_vit_gives_timms_own_features(call, photos, tmp_path):
    try:
        architecture_named(VIT, True).make((3, 32, 32))
    except UserError as error:
        lacking("weights", str(error))
    hparams = {"backbone": VIT, "trainable": "head", "image_size": 64, "batch_size": 2}
    call(*TINY, "--steps", 1, "--hparams", hparams, "--output_dir", tmp_path)
    theirs = timm.create_model(VIT, pretrained=True, num_classes=0, img_size=64).eval()
    normalise = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    images = torch.from_numpy(photos[:, 80:144, 80:144]).permute(0, 3, 1, 2) / 255
    expected = theirs(normalise.transforms[-1](images))
    assert_close(dgfreq.load(tmp_path).featurizer(images), expected, atol=1e-3, rtol=0)


def test_every_set_of_weights_brings_its_normalisation():
    from dgfreq.networks.network import normalization_of

    names = {timm.get_pretrained_cfg(name).std: name for name in timm.list_pretrained()}
    assert len(names) > 5
    for name in names.values():
        config, hparams = timm.get_pretrained_cfg(name), hparams_of(backbone=name)
        assert normalization_of(hparams) == (config.mean, config.std)
    assert hparams_of(backbone=VIT, normalization="cifar")["normalization"] == "cifar"
    assert hparams_of("CIFAR10", backbone=VIT, pretrained=False)["normalization"] == "cifar"


def test_clip_gets_the_activation_that_it_was_trained_with():
    weights_name = architecture_named("vit_base_patch16_clip_224.openai", True).weights
    assert weights_name == "vit_base_patch16_clip_quickgelu_224.openai"


def test_weights_without_a_hub_id_come_from_their_url(monkeypatch, tmp_path):
    name = next(n for n in timm.list_pretrained() if not timm.get_pretrained_cfg(n).hf_hub_id)
    catalogue, config = (
        importlib.import_module("dgfreq.networks.catalogue"),
        timm.get_pretrained_cfg(name),
    )
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (cached := tmp_path / "hub" / "checkpoints" / config.url.rpartition("/")[2]).parent.mkdir(
        parents=True
    )
    cached.touch()
    assert catalogue._weights_file(config) == cached


@pytest.mark.parametrize(
    "backbone",
    ["hrnet_w18_small", "pit_ti_224", "xcit_nano_12_p16_224", "cait_xxs24_224", "mobileone_s0"],
)
def test_erm_trains_on_timm_networks_of_any_shape(backbone):
    hparams = {"backbone": backbone, "pretrained": False}
    algorithm = dgfreq.algorithms.ERM((3, 64, 64), 2, 1, hparams)
    assert algorithm.update([(torch.rand(2, 3, 64, 64), torch.arange(2))])["loss"] > 0


def test_only_a_method_that_needs_stages_asks_for_them(call, tmp_path):
    header = """
    import timm

    @timm.models.register_model
    def stageless(pretrained=False, **_):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 8))
    """
    flags = *TINY, *write_plugin(tmp_path / "flat.py", "Flat", "pass", header)
    flags += "--hparams", {"backbone": "stageless", "pretrained": False}, "--output_dir"
    call(*flags, tmp_path / "erm")
    assert records(tmp_path / "erm")[0]["code"].keys() == {"ERM", "stageless"}
    assert "needs the stages" in call(*flags, tmp_path / "b", "--algorithm", "PhaMa", status=1)


def test_freeze_bn_freezes_every_kind_of_batch_norm():
    hparams = {"backbone": "levit_128s", "pretrained": False, "freeze_bn": True}
    algorithm = dgfreq.algorithms.ERM((3, 64, 64), 2, 1, hparams).train()
    before = [buffer.clone() for buffer in algorithm.buffers()]
    algorithm.update([(torch.rand(2, 3, 64, 64), torch.arange(2))])
    assert any(isinstance(module, torch.nn.BatchNorm1d) for module in algorithm.modules())
    assert_close(list(algorithm.buffers()), before)


def test_domainbeds_small_networks_get_no_dropout():
    def drawn(**fixed):
        return {hparams_of("DigitsDG", draw=draw, **fixed)["resnet_dropout"] for draw in range(20)}

    assert drawn() == drawn(backbone="mnist_cnn") == drawn(resnet_dropout=0.5) == {0}
    assert drawn(backbone="convnet") == {0, 0.1, 0.5}
    assert drawn(protocol="paper", backbone="wrn16_2", resnet_dropout=0.5) == {0.5}


@pytest.mark.parametrize("protocol", ["domainbed", "paper"])
def test_the_imagenet_recipe_starts_from_scratch(protocol):
    assert hparams_of(protocol=protocol)["pretrained"]
    assert not hparams_of(protocol=protocol, recipe="imagenet")["pretrained"]
    assert hparams_of("RestrictedImageNet", protocol=protocol, recipe="photos")["pretrained"]


def test_mixstyle_and_fact_have_their_authors_settings_on_office_home():
    def mixed(dataset):
        hparams = hparams_of(dataset, "MixStyle", "paper", pretrained=False)
        body = dgfreq.algorithms.MixStyle(
            (3, 32, 32), 2, 1, hparams
        ).network.featurizer.backbone.body
        return [name for name, module in body.named_modules() if module._forward_hooks]

    assert mixed("OfficeHome") == ["layer1", "layer2"]
    assert mixed("PACS") == ["layer1", "layer2", "layer3"]
    for draw in (0, 1):
        pacs, home = (
            hparams_of(d, "FACT", draw=draw)["fact_weight"] for d in ("PACS", "OfficeHome")
        )
        assert home == pytest.approx(100 * pacs)


@pytest.mark.parametrize("backbone", ["resnet20", "test_vit"])
@pytest.mark.slow
def test_the_guides_example_trains_and_loads_without_its_plugin(call, tmp_path, backbone):
    example = ROOT / "algorithms" / "feature_hints.py"
    code = example.read_text().partition("\n\n")[2]
    assert code in (ROOT / "docs" / "adding-a-method.md").read_text()
    hparams = {"backbone": backbone, "pretrained": False, "image_size": 32, "optimizer": "adamw"}
    flags = "--plugin", example, "--algorithm", "FeatureHints", "--hparams_seed", 1, "--hparams"
    call(*TINY, *flags, hparams | {"batch_size": 4}, "--output_dir", tmp_path)
    assert records(tmp_path)[-1]["hint_loss"] > 0
    stored = weights(tmp_path)
    assert {name.partition(".")[0] for name in stored} == {"network", "regressors"}
    assert (stored["regressors.0.weight"].flatten(1).diagonal() != 1).all()
    if backbone == "resnet20":
        load = f"import dgfreq; assert dgfreq.load({str(tmp_path)!r}).classes == ['dark', 'light']"
        subprocess.run([sys.executable, "-c", load], check=True)


def test_a_forks_own_featurizer_is_said_to_be_unused(domainbed, tmp_path):
    import os
    import shutil

    from helpers import cli

    ignored = shutil.ignore_patterns("results", "test*", "misc")
    shutil.copytree(domainbed / "domainbed", tmp_path / "domainbed", ignore=ignored)
    flags = "launch --algorithms SD --dry_run --output_dir".split() + [tmp_path / "sweep"]
    env = os.environ | {"DOMAINBED_PATH": str(tmp_path)}
    assert "networks.py" not in cli("sweep", *flags, env=env).stdout
    with (tmp_path / "domainbed" / "networks.py").open("a") as file:
        file.write("\n\nclass SelfSupervised(ResNet):\n    pass\n")
    assert "its featurizers are not used" in cli("sweep", *flags, env=env).stdout

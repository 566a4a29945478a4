"""Against an unmodified checkout of DomainBed at b93c22a."""

import json
import os
import re
import struct

import numpy as np
import pytest
import torch
from helpers import DEVICES, PLUGIN, assert_same_run, cli, records
from PIL import Image
from torch.testing import assert_close

import dgfreq
from dgfreq import bridge
from dgfreq.bridge import checkout
from dgfreq.hparams import seed_hash
from dgfreq.reporting import dataframe
from dgfreq.signals import StopFlag
from dgfreq.spec import RunSpec, Site
from dgfreq.sweeps.config import Sweep
from dgfreq.sweeps.plan import plan
from dgfreq.training.experiment import Experiment
from dgfreq.training.settings import Settings

STEPPING = """
ERM Fish IRM GroupDRO Mixup MLDG CORAL MMD DANN CDANN MTL SagNet ARM VREx RSC SD
ANDMask SANDMask IGA SelfReg IB_ERM IB_IRM CAD CondCAD Transfer CausIRL_CORAL CausIRL_MMD EQRM
ADRMX URM
""".split()


@pytest.mark.slow
def test_without_a_checkout_the_message_says_how_to_get_one(tmp_path):
    env = {k: v for k, v in os.environ.items() if k not in ("DOMAINBED_PATH", "PYTHONPATH")}
    for command in (("train", "--algorithm", "DANN"), ("bridge", "train")):
        assert "set DOMAINBED_PATH" in cli(*command, env=env, cwd=tmp_path, status=1).stderr


@pytest.fixture(scope="module")
def mnist(unpack, tmp_path_factory):
    """A data folder with 300 real MNIST digits in the files that torchvision reads."""
    paths = sorted(unpack("digits").glob("digits/mnist/*/*"))
    (raw := tmp_path_factory.mktemp("data") / "MNIST" / "raw").mkdir(parents=True)
    for name, own in (("train", paths[::10]), ("t10k", paths[1::20])):
        pixels = np.stack([Image.open(path) for path in own]).tobytes()
        (raw / f"{name}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 2051, len(own), 28, 28) + pixels
        )
        labels = bytes(int(path.parent.name) for path in own)
        (raw / f"{name}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, len(own)) + labels)
    return raw.parent.parent


def test_their_algorithms_get_their_draws(domainbed):
    registry = checkout.module("hparams_registry")
    names, datasets = ["DANN", "ARM", "ADRMX"], ["PACS", "DomainNet", "ColoredMNIST"]
    theirs = checkout.module("scripts.sweep").make_args_list(
        2, datasets, names, 0, 3, None, "", "", 0.2, False, None
    )
    ours = plan(Sweep(datasets, names, n_hparams=3, n_trials=2), Site())
    assert sorted(spec.seed for spec in ours) == sorted(args["seed"] for args in theirs)
    for spec in (spec for spec in ours if spec.test_envs == (0,)):
        drawn = registry.random_hparams(
            spec.algorithm, spec.dataset, seed_hash(spec.hparams_seed, spec.trial_seed)
        )
        expected = (
            drawn if spec.hparams_seed else registry.default_hparams(spec.algorithm, spec.dataset)
        )
        resolved = Settings.of(spec, Site()).hparams
        if spec.dataset == "ColoredMNIST":
            expected["resnet_dropout"] = 0  # DomainBed draws it, and does not apply it.
        shared = resolved.keys() & expected.keys()
        assert {"lr", "batch_size", "weight_decay"} < shared
        assert {k: resolved[k] for k in shared} == {k: expected[k] for k in shared}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", STEPPING)
def test_theirs_trains_resumes_and_reloads(domainbed, call, tmp_path, monkeypatch, name, device):
    name = f"DomainBed.{name}"
    # So that each switch of optimiser or phase falls before or at the resume.
    declared = Settings.of(RunSpec("MiniDigits", name, (0,), "domainbed"), Site()).hparams
    hparams = {k: 2 for k in declared if re.search("anneal_iters|burnin_iters|linear_steps", k)}
    if name == "DomainBed.SANDMask":
        hparams["tau"] = 0.5  # Its default of 1 masks every gradient.
    flags = (
        "train",
        "--algorithm",
        name,
        *"--steps 6 --checkpoint_freq 4 --hparams".split(),
        hparams | {"batch_size": 8, "image_size": 16},
        *("--device", device),
    )
    call(*flags, "--output_dir", tmp_path / "whole")
    step, stop = Experiment.step, [False]
    with monkeypatch.context() as patch:
        patch.setattr(Experiment, "step", lambda self, n: stop.insert(0, n == 2) or step(self, n))
        patch.setattr(StopFlag, "__bool__", lambda _: stop[0])
        call(*flags, "--output_dir", tmp_path / "cut", status=130)
    call(*flags, "--output_dir", tmp_path / "cut")
    if device == "cpu":
        assert_same_run(tmp_path / "whole", tmp_path / "cut")
    assert [record["step"] for record in records(tmp_path / "cut")] == [0, 4, 5]
    assert records(tmp_path / "cut")[0]["backbone"] == "convnet"
    assert dgfreq.load(tmp_path / "cut")(torch.rand(8, 3, 16, 16)).shape == (8, 10)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--algorithm", "TRM"), "hard-codes CUDA"),
        (("--algorithm", "ERMPlusPlus"), "bridge train_autolr"),
        (("--algorithm", "DANN", "--protocol", "paper"), "cannot follow"),
        (("--algorithm", "DANN", "--hparams", {"optimizer": "sgd"}), "optimizer cannot be"),
        (("--algorithm", "DANN", "--hparams", {"lamda": 1}), "Did you mean 'lambda'"),
        (("--algorithm", "IGA", "--precision", "bf16"), "needs float32"),
        (("--dataset", "WILDSFMoW"), "dgfreq.bridge train"),
    ],
)
def test_what_cannot_be_honoured_is_refused(domainbed, call, tmp_path, flags, message):
    assert message in call("train", *flags, "--output_dir", tmp_path, status=1)


def test_their_datasets_inside_ours(domainbed, call, mnist, unpack, tmp_path):
    (tmp_path / "VLCS").symlink_to(unpack("pacs_sample") / "PACS")
    for dataset, data_dir in (("VLCS", tmp_path), ("ColoredMNIST", mnist), ("RotatedMNIST", mnist)):
        hparams = {"batch_size": 4, "backbone": "convnet", "image_size": 28}
        call(
            "train",
            "--dataset",
            dataset,
            *"--algorithm PhaMa --data_dir".split(),
            data_dir,
            *"--allow_partial_data --steps 2 --hparams".split(),
            hparams,
            "--output_dir",
            tmp_path / "runs" / dataset,
        )
        assert (
            records(tmp_path / "runs" / dataset)[0]["domains"]
            == getattr(checkout.module("datasets"), dataset).ENVIRONMENTS
        )


def test_registering_replaces_nothing(domainbed):
    modules = [checkout.module(name) for name in ("algorithms", "datasets")]
    registry = checkout.module("hparams_registry")
    before = [dict(vars(module)) for module in modules], registry.random_hparams("DANN", "PACS", 3)
    bridge.register()
    bridge.register()
    assert all(
        vars(m)[k] is v for m, old in zip(modules, before[0], strict=True) for k, v in old.items()
    )
    assert registry.random_hparams("DANN", "PACS", 3) == before[1]
    assert modules[0].ALGORITHMS.count("PhaMa") == modules[1].DATASETS.count("CIFAR10-HARS") == 1
    ours = Settings.of(RunSpec("PACS", "PhaMa", (0,), "domainbed", hparams_seed=4), Site()).hparams
    assert (
        registry.random_hparams("PhaMa", "PACS", seed_hash(4, 0))["phama_beta"]
        == ours["phama_beta"]
    )


@pytest.mark.parametrize("dataset", ["PACS", "RotatedMNIST", "ColoredMNIST"])
@pytest.mark.parametrize(
    ("name", "module", "function"),
    [
        ("PhaMa", "augment.partners", "mix_amplitude"),
        ("HARS", "algorithms.hars", "recombine"),
        ("CDES", "augment.cdes", "add_noise"),
    ],
)
def test_the_fourier_step_sees_true_pixels(
    domainbed, unpack, mnist, monkeypatch, dataset, name, module, function
):
    bridge.register()
    hparams = checkout.module("hparams_registry").default_hparams(name, dataset)
    hparams |= {"data_augmentation": False, "backbone": "convnet"}
    data = getattr(checkout.module("datasets"), dataset)(
        str(unpack("pacs_sample") if dataset == "PACS" else mnist), [0], hparams
    )
    x = pixels = data[1][0][0]
    if dataset == "PACS":
        resized = Image.open(data[1].samples[0][0]).resize((224, 224), Image.Resampling.BILINEAR)
        pixels = torch.from_numpy(np.array(resized)).permute(2, 0, 1) / 255
    seen, module = [], __import__(f"dgfreq.{module}", fromlist=[""])
    real = getattr(module, function)
    monkeypatch.setattr(
        module, function, lambda first, *rest: seen.append(first) or real(first, *rest)
    )
    algorithm = getattr(checkout.module("algorithms"), name)(
        data.input_shape, data.num_classes, 1, hparams
    )
    assert isinstance(
        algorithm.update([(torch.stack([x, x]), torch.tensor([0, 1]))])["loss"], float
    )
    assert_close(seen[0][0], pixels, atol=1e-6, rtol=0)


def table_of(text, title):
    """The ERM-or-other rows of the first table under a title of `collect_results`."""
    lines = text.partition(title)[2].partition("\n\n")[0].splitlines()[2:]
    return {line.split()[0]: re.findall(r"(\d+\.\d) \+/- (\d+\.\d)", line) for line in lines}


def test_collect_results_reads_our_sweep_and_agrees(domainbed, tmp_path):
    cli(
        *"sweep launch --plugin".split(),
        PLUGIN,
        *"--datasets Tiny --algorithms PhaMa DANN --n_hparams 2 --n_trials 2 --hparams".split(),
        {"batch_size": 4},
        "--output_dir",
        tmp_path,
    )
    text = cli("bridge", "collect_results", "--plugin", PLUGIN, "--input_dir", tmp_path).stdout
    for rule, title in (
        ("training_domain", "training-domain"),
        ("leave_one_out", "leave-one-domain"),
        ("oracle", "test-domain"),
    ):
        frame = dataframe(tmp_path, rules=[rule]).query("column in ['a', 'b', 'c']")
        ours = {
            k: [(f"{c.mean:.1f}", f"{c.stderr:.1f}") for c in own.itertuples()]
            for k, own in frame.groupby("algorithm")
        }
        theirs = table_of(text, f"Tiny, model selection method: {title}")
        assert ours.keys() == theirs.keys()
        assert all(
            np.allclose(np.array(ours[k], float), np.array(theirs[k], float), atol=0.11)
            for k in ours
        )
    assert (
        "phama_beta"
        in cli(
            *"bridge list_top_hparams --plugin".split(),
            PLUGIN,
            "--input_dir",
            tmp_path,
            *"--dataset Tiny --algorithm PhaMa --test_env 0".split(),
        ).stdout
    )


@pytest.mark.parametrize("launcher", ["local", "submitit"])
def test_their_sweep_runs_ours_in_every_worker(domainbed, tmp_path, launcher):
    (profile := tmp_path / "p.toml").write_text('command_launcher = "local"')
    hparams = {"backbone": "convnet", "batch_size": 4}
    flags = (
        *"--datasets Tiny --algorithms HARS --n_hparams 1 --n_trials 1 --single_test_envs".split(),
        *"--steps 2 --hparams".split(),
        hparams,
    )
    cli(
        *"bridge sweep launch --plugin".split(),
        PLUGIN,
        "--profile",
        profile,
        *flags,
        "--data_dir",
        tmp_path,
        "--output_dir",
        tmp_path / "s",
        "--command_launcher",
        launcher,
        "--skip_confirmation",
    )
    assert len(list(tmp_path.glob("s/*/done"))) == 3
    assert dataframe(tmp_path / "s", rules=["last"]).query("column == 'Avg'")["seeds"].tolist() == [
        1
    ]


@pytest.mark.parametrize("name", ["PhaMa", "Fish", "GroupDRO"])
def test_their_checkpoints_load_and_are_analysed_on_their_own_split(
    domainbed, mnist, tmp_path, name
):
    flags = (
        *"--dataset ColoredMNIST --data_dir".split(),
        mnist,
        *"--hparams_seed 1 --seed 3 --steps 4 --hparams".split(),
        {"batch_size": 8},
    )
    cli("bridge", "train", *flags, "--algorithm", name, "--output_dir", tmp_path)
    cli("analyze", "reliance", "--input_dir", tmp_path, "--precision", "fp32")
    import pandas as pd

    clean, last = (
        pd.read_csv(tmp_path / "analysis" / "reliance.csv").query("weight == 0"),
        records(tmp_path)[-1],
    )
    expected = [last[key] for key in ("env0_in_acc", "env1_out_acc", "env2_out_acc")]
    assert clean["phase"].tolist() == pytest.approx(expected), json.dumps(last)

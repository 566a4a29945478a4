"""What a GPU computes, against the CPU and against plain steps. Run with `--cuda`."""

import copy
import signal
import subprocess

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import BUILT_IN_METHODS, cli, command, records, run_folders, wait_for, weights
from torch.testing import assert_close

from dgfreq import fourier
from dgfreq.augment import apr_ops
from dgfreq.augment.pipeline import prepare
from dgfreq.datasets.stores import ArrayImages
from dgfreq.networks import BUILT_IN_BACKBONES
from dgfreq.protocols.inputs import AUGMENTATIONS
from dgfreq.registry import ALGORITHMS
from dgfreq.spec import RunSpec, Site
from dgfreq.training.acceleration import accelerate_updates, compile_augmentation
from dgfreq.training.experiment import Experiment
from dgfreq.training.resident import ResidentImages
from dgfreq.training.scores import evaluate
from dgfreq.training.settings import Settings

pytestmark = pytest.mark.cuda
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
REPLAYED = [name for name in BUILT_IN_METHODS if vars(ALGORITHMS.get(name)).get("REPLAYABLE")]


@pytest.fixture(autouse=True)
def repeatable():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.fixture(scope="module")
def pacs(unpack):
    return unpack("pacs_sample") / "PACS"


def experiment(folder, algorithm, precision="fp32", device=GPU, **hparams):
    hparams = {"image_size": 32, "batch_size": 48, "pretrained": False, "lr": 0.001} | hparams
    spec = RunSpec("Folder", algorithm, (0,), "paper", {"backbone": "resnet20"} | hparams)
    settings = Settings.of(spec, Site(str(folder)))
    return Experiment(settings, settings.dataset.load(), device, precision)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def test_a_default_run_compiles_its_augmentation_and_replays(call, pacs, tmp_path):
    hparams = {"backbone": "resnet18", "pretrained": False, "image_size": 64, "batch_size": 8}
    flags = "--dataset", "Folder", "--data_dir", pacs, "--hparams", hparams, "--steps", 1001
    call("train", *flags, "--checkpoint_freq", 500, "--output_dir", tmp_path)
    first, *_, last = records(tmp_path)
    assert (last["step_mode"], last["fallback"]) == ("replayed, augmentation compiled", "")
    assert last["loss"] < first["loss"]


def test_compiled_augmentation_is_the_cpus_at_any_batch_size(pacs):
    for batch_size in (48, 20):
        on_gpu, on_cpu = (
            experiment(pacs, "ERM", device=device, image_size=224, batch_size=batch_size)
            for device in (GPU, CPU)
        )
        compile_augmentation(on_gpu, "on")
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        found, expected = (
            run.batches.make(np.arange(batch_size), run.reseed(3))[0].cpu()
            for run in (on_gpu, on_cpu)
        )
        assert on_gpu.batches.compiles
        assert (found - expected).abs().amax((1, 2, 3)).quantile(0.9) < 1e-3
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs


@pytest.mark.parametrize("size", [64, 224, 227])
@pytest.mark.parametrize("recipe", AUGMENTATIONS)
def test_augmentation_is_the_cpus(photos, recipe, size):
    store, rows = ArrayImages(photos), np.array([7, 0, 3, 3, 5, 1])
    resident = ResidentImages(store, GPU)
    expected, *found = (
        prepare(*source.fetch(rows), size, device, AUGMENTATIONS[recipe])
        for source, device in ((store, CPU), (store, GPU), (resident, GPU))
    )
    for images in found:
        assert_close(images.cpu(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: fourier.mix_amplitude(x, x.roll(1, 0), 0.7),
        lambda x: fourier.mix_amplitude(x, x.roll(1, 0), 1.0, across_channels=True),
        lambda x: fourier.recombine(x, x.roll(1, 0), 12),
        lambda x: fourier.band_pass(x, 4, 30),
        lambda x: fourier.spectral_density(x, "image"),
        lambda x: fourier.spectral_density(x, "gradient"),
        *(lambda x, n=n: apr_ops.apply(n, x, np.linspace(-3, 3, 8)) for n in apr_ops.OPERATIONS),
    ],
)
def test_transforms_are_the_cpus(photos, function):
    images = torch.from_numpy(photos[:, :, :224]).permute(0, 3, 1, 2) / 255
    assert_close(function(images.to(GPU)).cpu(), function(images), atol=1 / 255, rtol=0)


@pytest.mark.parametrize(
    ("name", "precision", "hparams"),
    [(name, "fp32", {"resnet_dropout": 0.1}) for name in REPLAYED]
    + [("PhaMa", "bf16", {"backbone": b}) for b in (*BUILT_IN_BACKBONES, "resnet18", "resnet50")],
    ids=str,
)
def test_replayed_steps_are_plain_steps(pacs, name, precision, hparams):
    """Each step starts from the same state, across epochs of the ramp and drops of the rate."""
    hparams = hparams | {"epochs": 3, "lr_drops": [0.5]}
    replayed, plain = (experiment(pacs, name, precision, **hparams) for _ in range(2))
    accelerate_updates(replayed, compiles=False)
    tolerance = 1e-4 if precision == "fp32" else 0.05
    logged = []
    for step in range(replayed.schedule.steps):
        plain.algorithm.load_training_state(copy.deepcopy(replayed.algorithm.training_state()))
        before = flat(plain.algorithm.parameters())
        logged.append([run.step(step) for run in (replayed, plain)])
        ours, theirs = (flat(run.algorithm.parameters()) - before for run in (replayed, plain))
        assert (ours - theirs).norm() <= tolerance * theirs.norm() + 1e-6, step
        assert_close(*(list(run.algorithm.buffers()) for run in (replayed, plain)))
        if step % 5 == 0:
            assert "val_acc" in evaluate(replayed, False, last=False).scores
    assert_close(*zip(*logged, strict=True))
    assert replayed.fast.replay.graph is not None


def test_a_step_and_an_evaluation_are_the_cpus(pacs):
    found = []
    for device in (CPU, GPU):
        run = experiment(pacs, "ERM", device=device, backbone="resnet18", image_size=64)
        losses = [float(run.step(step)["loss"]) for step in range(4)]
        scores = evaluate(run, False, last=True).scores
        found.append((losses, {k: v for k, v in scores.items() if k.endswith(("acc", "loss"))}))
    assert found[1][0] == pytest.approx(found[0][0], rel=0.005)
    assert found[1][1] == pytest.approx(found[0][1], abs=0.02)


@pytest.mark.parametrize("name", BUILT_IN_METHODS)
def test_a_step_does_not_make_the_host_wait(pacs, name):
    run = experiment(pacs, name, "bf16", **{"cdes_fit_steps": 3} if name == "CDES" else {})
    accelerate_updates(run, compiles=False)
    for step in range(5):  # Steps 1, 2 and 4 of a graph are checked, which reads their losses.
        run.step(step)
    torch.cuda.set_sync_debug_mode("error")
    try:
        values = [run.step(step)["loss"] for step in range(5, 8)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(values).isfinite().all()


def test_a_sweep_shares_the_card_and_its_diagnostics_are_the_cpus(pacs, tmp_path):
    flags = "--datasets Folder --algorithms ERM CutMix --test_envs 0 --protocol paper --n_trials 1"
    flags += " --steps 60 --checkpoint_freq 30 --gradient_probe 32 --runs_per_gpu 2"
    hparams = {"image_size": 16, "backbone": "convnet", "batch_size": 32}
    paths = "--hparams", hparams, "--data_dir", pacs, "--output_dir", tmp_path / "sweep"
    assert "2 at a time" in cli("sweep", "launch", *flags.split(), *paths).stdout
    devices = [records(folder)[-1]["device"] for folder in run_folders(tmp_path / "sweep")]
    assert devices == [torch.cuda.get_device_name()] * 2
    flags = "report", "--input_dir", tmp_path / "sweep", "--precision", "fp32", "--max_images", 64
    reports = [
        subprocess.Popen(
            command("analyze", *flags, *device, "--output_dir", tmp_path / device[1]),
            stdin=subprocess.DEVNULL,
        )
        for device in (("--device", "cpu"), ("--device", "cuda", "--runs_per_gpu", 6))
    ]
    assert [report.wait() for report in reports] == [0, 0]
    # One prediction that rounds the other way changes the rows that these have.
    adaptive = {"heatmap", "shortcuts", "critical_band", "confusion"}
    for name in {path.stem for path in (tmp_path / "cpu").glob("*.csv")} - adaptive:
        cpu, gpu = (pd.read_csv(tmp_path / d / f"{name}.csv") for d in ("cpu", "cuda"))
        assert cpu.shape == gpu.shape, name
        if "tsne" not in name:  # A rounding error changes its whole layout.
            numbers = (table.select_dtypes("number") for table in (cpu, gpu))
            pd.testing.assert_frame_equal(*numbers, rtol=0.03, atol=0.07, obj=name)


def test_a_run_that_a_signal_stopped_on_the_gpu_ends_on_the_cpu(tmp_path):
    hparams = {"image_size": 16, "batch_size": 2}
    flags = "train", "--steps", 401, "--hparams", hparams, "--precision", "fp32"
    flags += "--algorithm", "PhaMa", "--output_dir", tmp_path
    with subprocess.Popen(command(*flags, "--device", "cuda")) as process:
        wait_for((tmp_path / "results.jsonl").exists)
        process.send_signal(signal.SIGTERM)
    assert process.returncode and not (tmp_path / "done").exists()
    cli(*flags, "--device", "cpu")
    found = records(tmp_path)
    assert [record["step"] for record in found] == [0, 100, 200, 300, 400]
    assert found[0]["device"] != found[-1]["device"] == "cpu"
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


@pytest.mark.parametrize(
    ("name", "hparams", "mode"),
    [
        ("ERM", {"optimizer": "adamw", "lr": 1e-3, "grad_clip": 1}, "compiled, replayed"),
        ("PhaMa", {"backbone": "test_vit", "pretrained": False}, "compiled"),
        ("MixStyle", {"backbone": "resnet20"}, "compiled"),
    ],
    ids=str,
)
def test_compiled_blocks_pass_their_check_and_learn_as_plain_ones(
    call, tmp_path, name, hparams, mode
):
    hparams = hparams | {"lr_schedule": "cosine", "warmup_steps": 5, "resnet_dropout": 0.1}
    flags = "train", "--algorithm", name, "--protocol", "paper", "--steps", 45, "--hparams", hparams
    for choice in ("off", "on"):
        call(*flags, "--compile", choice, "--output_dir", tmp_path / choice)
    plain, fast = (records(tmp_path / choice) for choice in ("off", "on"))
    assert fast[-1]["step_mode"] == f"{mode}, augmentation compiled"
    assert [r["loss"] for r in fast] == pytest.approx([r["loss"] for r in plain], rel=0.05)

"""Compiled steps and graphs, as far as they can be tested without a GPU."""

import copy
import subprocess
import sys
from types import SimpleNamespace

import graphs_on_cpu
import numpy as np
import pytest
import torch
from helpers import (
    BUILT_IN_METHODS,
    PLUGIN,
    ROOT,
    TINY,
    assert_same_run,
    cli,
    records,
    run_folders,
    stop_at,
    weights,
    write_plugin,
)
from torch.testing import assert_close

import dgfreq
from dgfreq.algorithms import ERM
from dgfreq.augment import geometry
from dgfreq.augment.pipeline import draw_uniform, prepare
from dgfreq.datasets.stores import RaggedImages
from dgfreq.protocols.inputs import AUGMENTATIONS
from dgfreq.registry import ALGORITHMS
from dgfreq.training import acceleration, batches, compiling
from dgfreq.training.resident import ResidentImages, nearest_store

TRAIN = ("train", "--plugin", PLUGIN, "--dataset", "Tiny", "--precision", "fp32")
REPLAYED = [name for name in BUILT_IN_METHODS if vars(ALGORITHMS.get(name)).get("REPLAYABLE")]
CPU, META = torch.device("cpu"), torch.device("meta")
# A first backward pass after compiling would start threads, and then no later test could fork.
torch.ones((), requires_grad=True).backward()


@pytest.fixture
def traced(monkeypatch):
    """Compiling that traces as usual but generates no code, which takes long. Counts the graphs."""
    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda function, **_: real(function, dynamic=False, backend=backend)
    )
    compiling.compiled.cache_clear()
    torch._dynamo.reset()
    yield graphs
    compiling.compiled.cache_clear()


def assert_close_runs(first, second, tolerance=1e-4):
    assert_close(weights(first), weights(second), atol=tolerance, rtol=0)
    losses = [[record["loss"] for record in records(run)] for run in (first, second)]
    assert losses[0] == pytest.approx(losses[1], abs=10 * tolerance)


@pytest.mark.slow
def test_a_compiled_run_is_the_plain_one_and_resumes_exactly(call, tmp_path, monkeypatch):
    hparams = {"optimizer": "sgd", "lr": 0.01, "batch_size": 4, "resnet_dropout": 0.5}
    # Generating code takes seconds for each block, so two of the four stand for all.
    monkeypatch.setattr(compiling, "blocks_of", lambda body: [body.stage1, body.stage2])
    flags = *TRAIN, "--steps", 8, "--hparams", hparams, "--output_dir"
    call(*flags, tmp_path / "plain")
    assert "compiled steps" in call(*flags, tmp_path / "whole", "--compile", "on")
    assert_close_runs(tmp_path / "plain", tmp_path / "whole")
    stop_at(monkeypatch, 5)
    call(*flags, tmp_path / "cut", "--compile", "on", status=130)
    call(*flags, tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    modes = [
        (r["step_mode"], r["fallback"])
        for name in ("plain", "cut")
        for r in records(tmp_path / name)[-1:]
    ]
    assert modes == [("plain", ""), ("compiled", "")]


def ragged(photos):
    images = [photo[: 20 + 3 * n, : 40 - 2 * n] for n, photo in enumerate(photos)]
    shapes = np.array([image.shape for image in images])
    return RaggedImages(np.concatenate([image.ravel() for image in images]), shapes)


def assert_makes_the_plain_batch(maker, store, rows):
    uniform = draw_uniform(np.random.default_rng(len(rows)), len(rows))
    expected = prepare(*store.fetch(rows), maker.size, CPU, maker.augmentation, uniform)
    found, _ = maker.make(rows, np.random.default_rng(len(rows)))
    assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["domainbed", "reflect_flip"])
def test_the_augmentation_compiles_once_for_all_batch_sizes(photos, traced, name):
    store = ragged(photos)
    data = SimpleNamespace(images=ResidentImages(store, CPU), labels=np.arange(8))
    maker = batches.Batches(data, CPU, 16, AUGMENTATIONS[name])
    maker.compiles = True
    for rows in ([7, 0, 3, 3], [1, 2, 4], [5, 6] * 9):
        assert_makes_the_plain_batch(maker, store, np.array(rows))
    assert maker.compiles and len(traced) == 1
    assert "embedding_bag" not in traced[0].code


def no_compiler(*inputs):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize("broken", [no_compiler, lambda *inputs: 0.99 * batches.augment(*inputs)])
@pytest.mark.slow
def test_compiled_augmentation_that_fails_or_differs_gives_way(call, tmp_path, monkeypatch, broken):
    flags = *TRAIN, "--algorithm", "MixStyle", "--steps", 2, "--output_dir"
    call(*flags, tmp_path / "plain")
    monkeypatch.setattr(acceleration, "_is_gpu", lambda device: True)
    monkeypatch.setattr(acceleration, "_STEPS_THAT_PAY", 2)
    monkeypatch.setattr(batches, "compiled", lambda function: broken)
    assert "goes on uncompiled" in call(*flags, tmp_path / "broken")
    assert_same_run(tmp_path / "plain", tmp_path / "broken")
    assert "uncompiled" not in call(*flags, tmp_path / "off", "--compile", "off")
    monkeypatch.setattr(batches, "compiled", lambda function: function)
    call(*flags, tmp_path / "works")
    assert records(tmp_path / "works")[-1]["step_mode"] == "augmentation compiled"


@pytest.mark.parametrize("size", [16, 224, 300])
def test_a_gpus_resize_for_evaluation_is_the_cpus(photos, size):
    pixels, sizes = photos[:3, :200], np.tile((200, 227), (3, 1))
    expected = prepare(pixels, sizes, size, CPU)
    assert_close(geometry.resized(torch.from_numpy(pixels), size), expected, atol=1e-4, rtol=0)
    with graphs_on_cpu.Graph() as graph:
        prepare(pixels, sizes, size, META)
    assert len(graph.operations) < 13


@pytest.mark.parametrize(("free_gb", "stays"), [(10.5, False), (15, True)])
def test_pixels_leave_a_small_card_to_the_model(photos, monkeypatch, free_gb, stays):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_gb * 2**30, 0))
    monkeypatch.setattr(ResidentImages, "__init__", lambda *_: None)
    assert isinstance(nearest_store(ragged(photos), torch.device("cuda")), ResidentImages) == stays


@pytest.mark.parametrize(("backbone", "count"), [("resnet18", 8), ("test_vit", 6), ("convnet", 4)])
def test_the_blocks_are_those_that_repeat(backbone, count):
    algorithm = ERM((3, 32, 32), 2, 1, {"backbone": backbone, "pretrained": False})
    assert len(compiling.CompiledBlocks(algorithm).forwards) == count


def test_hooks_and_copies_keep_working_in_a_compiled_vit(traced):
    algorithm = ERM((3, 32, 32), 2, 1, {"backbone": "test_vit", "pretrained": False})
    featurizer, images = algorithm.network.featurizer, torch.rand(2, 3, 32, 32)
    blocks = compiling.CompiledBlocks(algorithm)

    def assert_as_plain():
        expected = featurizer.with_stages(images)
        with blocks.active():
            assert_close(featurizer.with_stages(images), expected)

    assert_as_plain()
    assert len(traced) == 1
    featurizer.backbone.body.blocks[2].mlp.fc1.register_forward_hook(lambda _, __, out: out + 1)
    featurizer.backbone.body.blocks[3].register_forward_hook(lambda _, __, out: 2 * out)
    assert_as_plain()
    with blocks.active():
        twin = copy.deepcopy(featurizer)
        twin.backbone.body.blocks[0].mlp.fc2.bias.data[0] += 1
        assert not torch.allclose(twin(images), featurizer(images))
    assert not any("forward" in vars(module) for module in algorithm.modules())


@pytest.mark.parametrize("name", REPLAYED)
@pytest.mark.slow
def test_a_graph_gives_the_plain_run(call, tmp_path, monkeypatch, name):
    """Through a probe, a warm-up, a decay and the epochs of a ramp."""
    hparams = {"batch_size": 24, "lr_schedule": "cosine", "warmup_steps": 2, "probe_steps": 1}
    hparams |= {"grad_clip": 1, "head_lr_factor": 3, "resnet_dropout": 0.1}
    hparams |= {"optimizer": "adamw", "lr": 1e-4} if name == "ERM" else {}
    flags = *TRAIN, "--algorithm", name, "--protocol", "paper", "--steps", 10, "--hparams", hparams
    call(*flags, "--output_dir", tmp_path / "plain")
    graphs_on_cpu.install(monkeypatch)
    call(*flags, "--output_dir", tmp_path / "graph")
    last = records(tmp_path / "graph")[-1]
    assert (last["step_mode"], last["fallback"]) == ("replayed", "")
    assert graphs_on_cpu.Graph.replays == 8
    assert_close_runs(tmp_path / "plain", tmp_path / "graph")


def scaled_loss(folder, name, weight):
    body = f"""
    REPLAYABLE = True

    def replay_key(self):
        return self.steps > 5

    def losses(self, images, labels):
        return {{"loss": ({weight}) * super().losses(images, labels)["loss"]}}
    """
    return write_plugin(folder / f"{name}.py", name, body)


@pytest.mark.parametrize(
    ("name", "weight", "reason"),
    [
        ("DrawsOnTheHost", "1 + self.host_rng.random()", "the replayed loss is"),
        ("Ramps", "1 + 0.01 * self.steps", "Step 4 failed (ArithmeticError"),
        ("RampsLater", "max(1, self.steps - 6)", "Step 8 failed (ArithmeticError"),
        ("ReadsAValue", "1 + images.mean().item()", "Step 1 failed (RuntimeError: operation not"),
    ],
)
@pytest.mark.slow
def test_a_step_that_differs_or_fails_gives_way_to_the_plain_one(
    call, tmp_path, monkeypatch, name, weight, reason
):
    flags = *TRAIN, *scaled_loss(tmp_path, name, weight), "--algorithm", name
    flags += "--steps", 9, "--checkpoint_freq", 6, "--output_dir"
    call(*flags, tmp_path / "plain")
    graphs_on_cpu.install(monkeypatch)
    assert "Run the same command" in call(*flags, tmp_path / "graph", status=1)
    assert "takes plain steps" in call(*flags, tmp_path / "graph")
    last = records(tmp_path / "graph")[-1]
    assert last["step_mode"] == "plain" and reason in last["fallback"]
    assert_close_runs(tmp_path / "plain", tmp_path / "graph")


BROKEN_COMPILER = """
from dgfreq.training import compiling
compiling.compiled = lambda function: lambda *inputs: 2 * function(*inputs)
"""


@pytest.mark.slow
def test_a_failure_restarts_the_run_and_is_remembered_for_its_sweep(call, tmp_path):
    (plugin := tmp_path / "broken.py").write_text(BROKEN_COMPILER)
    flags = *TINY, "--plugin", plugin, "--algorithms", "ERM", "--n_trials", 2, "--test_envs", 0
    flags += "--steps", 2, "--compile", "on", "--max_parallel", 1, "--retries", 0
    call("sweep", "launch", *flags, "--output_dir", tmp_path / "s")
    runs = run_folders(tmp_path / "s")
    assert ["is off by 100%" in records(run)[-1]["fallback"] for run in runs] == [True, True]
    starts = sorted((run / "out.txt").read_text().count("hparams set or drawn") for run in runs)
    assert starts == [1, 2]


@pytest.mark.slow
def test_the_train_command_restarts_itself(tmp_path):
    (plugin := tmp_path / "broken.py").write_text(BROKEN_COMPILER)
    flags = "--plugin", plugin, "--steps", 2, "--compile", "on", "--output_dir", tmp_path / "run"
    assert "takes plain steps" in cli(*TRAIN, *flags).stdout
    assert records(tmp_path / "run")[-1]["step_mode"] == "plain"


@pytest.mark.slow
def test_the_gpu_benchmarks_steps_still_run(tmp_path):
    code = f"""
from pathlib import Path
from benchmarks import accelerated, harness
setting = harness.Setting(*[None] * 6, "cpu", False, 1, Path({str(tmp_path)!r}))
hparams = dict(backbone="convnet", image_size=16, batch_size=2)
accelerated._steps(setting, accelerated._noise_as_pacs(setting), "Plugin", hparams)
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_without_room_for_a_graph_records_say_plain(call, tmp_path, monkeypatch):
    graphs_on_cpu.install(monkeypatch)
    free = iter([0, 9])
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (next(free), 9))
    call(*TRAIN, "--steps", 4, "--output_dir", tmp_path)
    assert (records(tmp_path)[-1]["step_mode"], graphs_on_cpu.Graph.replays) == ("plain", 0)


def test_the_users_choice_of_float32_convolutions_stays(call, tmp_path):
    convolutions = torch.backends.cudnn.conv
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        call(*TRAIN, "--steps", 1, "--output_dir", tmp_path)
        assert dgfreq.load(tmp_path).num_classes and convolutions.fp32_precision == "ieee"
    finally:
        convolutions.fp32_precision = before


@pytest.mark.slow
def test_no_step_reads_a_value_or_has_a_stray_host_tensor():
    # Apart, since a backward pass on the meta device starts threads, after which none can fork.
    found = subprocess.check_output(
        [sys.executable, ROOT / "tests" / "steps_on_meta.py"], text=True
    )
    assert found.split() == BUILT_IN_METHODS

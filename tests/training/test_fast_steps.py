"""Compiled steps, graphs and lasting workers, as far as they can be tested without a GPU."""

import copy
import subprocess
import sys

import graphs_on_cpu
import numpy as np
import pytest
import torch
from helpers import (
    OWN,
    PLUGIN,
    ROOT,
    assert_same_run,
    records,
    stop_at,
    weights,
    write_plugin,
)
from torch.testing import assert_close

from dgfreq.algorithms import ERM
from dgfreq.augment.pipeline import draw_uniform, prepare
from dgfreq.datasets.stores import RaggedImages
from dgfreq.protocols.inputs import AUGMENTATIONS
from dgfreq.registry import ALGORITHMS
from dgfreq.spec import Site
from dgfreq.tasks import local
from dgfreq.tasks.child import Slot
from dgfreq.tasks.config import Launcher
from dgfreq.tasks.slots import make_slots
from dgfreq.tasks.work import Work
from dgfreq.training import acceleration, compiling
from dgfreq.training.batches import _from_resident
from dgfreq.training.resident import ResidentImages

TRAIN = ("train", "--plugin", PLUGIN, "--dataset", "Tiny", "--precision", "fp32")
REPLAYED = [name for name in OWN if vars(ALGORITHMS.get(name)).get("REPLAYABLE")]
CPU, META = torch.device("cpu"), torch.device("meta")


@pytest.fixture
def traced(monkeypatch):
    """Compiling that traces as usual but generates no code, which takes long. Counts the graphs."""
    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda own, **_: real(own, dynamic=False, backend=backend)
    )
    compiling.compiled.cache_clear()
    torch._dynamo.reset()
    yield graphs
    compiling.compiled.cache_clear()


def assert_close_runs(first, second, tolerance=1e-4):
    assert_close(weights(first), weights(second), atol=tolerance, rtol=0)
    losses = [[record["loss"] for record in records(run)] for run in (first, second)]
    assert losses[0] == pytest.approx(losses[1], abs=10 * tolerance)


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


@pytest.mark.parametrize("name", ["domainbed", "reflect_flip"])
def test_augmentation_compiles_as_one_graph(photos, name):
    images = [photo[: 20 + 3 * n, : 40 - 2 * n] for n, photo in enumerate(photos)]
    store = RaggedImages(
        np.concatenate([own.ravel() for own in images]), np.array([own.shape for own in images])
    )
    resident, rows = ResidentImages(store, CPU), np.array([7, 0, 3, 3])
    uniform, augmentation = draw_uniform(np.random.default_rng(0), 4), AUGMENTATIONS[name]
    whole = torch.compile(_from_resident, fullgraph=True, dynamic=False, backend="aot_eager")
    inputs = resident.flat, resident.layout, torch.from_numpy(rows), torch.from_numpy(uniform)
    expected = prepare(*store.fetch(rows), 16, CPU, augmentation, uniform)
    assert_close(whole(*inputs, (41, 40, 3), 16, augmentation, True), expected)
    on_meta = _from_resident(*(own.to(META) for own in inputs), (41, 40, 3), 16, augmentation, True)
    assert on_meta.shape == expected.shape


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


@pytest.mark.parametrize("untried", ["", "1"])
@pytest.mark.parametrize("name", REPLAYED)
def test_a_graph_gives_the_plain_run(call, tmp_path, monkeypatch, name, untried):
    """Through a probe, a warm-up, a decay and the epochs of a ramp."""
    hparams = {"batch_size": 24, "lr_schedule": "cosine", "warmup_steps": 2, "probe_steps": 1}
    hparams |= {"grad_clip": 1, "head_lr_factor": 3, "resnet_dropout": 0.1}
    hparams |= {"optimizer": "adamw", "lr": 1e-4} if name == "ERM" else {}
    flags = *TRAIN, "--algorithm", name, "--protocol", "paper", "--steps", 10, "--hparams", hparams
    call(*flags, "--output_dir", tmp_path / "plain")
    graphs_on_cpu.install(monkeypatch)
    monkeypatch.setenv("DGFREQ_UNTRIED_GPU_PATHS", untried)
    call(*flags, "--output_dir", tmp_path / "graph")
    last = records(tmp_path / "graph")[-1]
    assert (last["step_mode"], last["fallback"]) == ("graphed" if untried else "replayed", "")
    assert graphs_on_cpu.Graph.replays == 8
    assert_close_runs(tmp_path / "plain", tmp_path / "graph")


@pytest.mark.parametrize(
    ("name", "weight", "reason"),
    [
        ("DrawsOnTheHost", "1 + self.host_rng.random()", "differed from the plain one in loss"),
        ("ReadsAValue", "1 + images.mean().item()", "step 1 failed (RuntimeError: operation not"),
        ("FailsLater", "1 + images.mean().item() if self.replay_key() else 1", "step 7 failed"),
    ],
)
def test_a_step_that_differs_or_fails_gives_way_to_the_plain_one(
    call, tmp_path, monkeypatch, name, weight, reason
):
    body = f"""
    REPLAYABLE = True

    def replay_key(self):
        return self.steps > 5

    def losses(self, images, labels):
        return {{"loss": ({weight}) * super().losses(images, labels)["loss"]}}
    """
    flags = *TRAIN, *write_plugin(tmp_path / f"{name}.py", name, body), "--algorithm", name
    flags += "--steps", 9, "--checkpoint_freq", 4, "--output_dir"
    call(*flags, tmp_path / "plain")
    graphs_on_cpu.install(monkeypatch)
    monkeypatch.setenv("DGFREQ_UNTRIED_GPU_PATHS", "1")
    assert "goes on plainly" in call(*flags, tmp_path / "graph")
    last = records(tmp_path / "graph")[-1]
    assert last["step_mode"] == "plain" and reason in last["fallback"]
    assert_close_runs(tmp_path / "plain", tmp_path / "graph")


def test_a_wrong_rate_is_found_by_the_weights_alone(call, tmp_path, monkeypatch):
    from dgfreq.training.whole_step import WholeStep

    graphs_on_cpu.install(monkeypatch)
    monkeypatch.setenv("DGFREQ_UNTRIED_GPU_PATHS", "1")
    monkeypatch.setattr(WholeStep, "_rates_as_tensors", lambda self: torch.enable_grad())
    call(*TRAIN, "--hparams", {"warmup_steps": 4}, "--output_dir", tmp_path)
    assert "step 2 differed from the plain one in the weights" in records(tmp_path)[-1]["fallback"]


def test_what_has_not_run_on_a_gpu_is_not_its_default(monkeypatch):
    gpu, work = torch.device("cuda"), Work("", {}, Site(), kinds={"a": "b"})
    assert not acceleration.compiles("auto", gpu, 10**6)
    assert {slot.worker for slot in make_slots(work, Launcher(), ["0", "1"], 99)} == {None}
    monkeypatch.setenv("DGFREQ_UNTRIED_GPU_PATHS", "1")
    assert [acceleration.compiles("auto", gpu, steps) for steps in (5001, 20004)] == [False, True]
    assert not acceleration.compiles("auto", CPU, 10**6)
    slots = make_slots(work, Launcher(), ["4", "7"], 99)
    assert [(slot.gpu, slot.worker) for slot in slots] == [("4", 0), ("7", 1)] * 8


def test_no_step_reads_a_value_or_has_a_stray_host_tensor():
    # Apart, since a backward pass on the meta device starts threads, after which none can fork.
    found = subprocess.check_output(
        [sys.executable, ROOT / "tests" / "steps_on_meta.py"], text=True
    )
    assert found.split() == OWN


@pytest.fixture
def lanes(monkeypatch):
    """Sweeps get one lasting worker with three lanes, as a GPU would."""
    return lambda: monkeypatch.setattr(local, "make_slots", lambda *_: [Slot(None, 1, 0)] * 3)


WATCHED = """
def after_step(self):
    with open(os.environ["GATE"] + "/steps", "a") as file:
        print(os.getpid(), id(self), file=file)
"""

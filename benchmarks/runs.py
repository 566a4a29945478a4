"""Whole runs and sweeps through the commands, against DomainBed's with the same flags."""

import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Case, Extra, Setting, Side, Work, python
from dgfreq.datasets import PACS
from dgfreq.tasks.child import in_child
from dgfreq.training.hardware import choose_precision

# A standard run trains on 5001 x 96 images, and evaluates on PACS's 9991 images 18 times.
_TRAINED_PER_EVALUATED = 5001 * 96 / (18 * 9991)


def pacs_subset(setting: Setting, per_class: int) -> Path:
    """A data folder of links to the first images of each domain and class."""
    folder = setting.new_folder()
    for source in PACS(setting.data_dir).root().glob("*/*/"):
        (links := folder / "PACS" / source.parent.name / source.name).mkdir(parents=True)
        for image in sorted(source.iterdir())[:per_class]:
            (links / image.name).symlink_to(image)
    return folder


def _train(setting: Setting, *words: Any) -> Side:
    def work() -> Extra:
        output = setting.new_folder()
        python("-m", *words, "--output_dir", output, cwd=setting.domainbed)
        last = json.loads((output / "results.jsonl").read_text().splitlines()[-1])
        return Extra({", one step": last["step_time"]})

    return lambda: work


def _whole_runs(setting: Setting) -> Iterator[Case]:
    auto = in_child(lambda: choose_precision("auto", torch.device(setting.device)))
    for name, hparams, batch in (
        ("ResNet-18", {"resnet18": True, "resnet50_augmix": False}, 32),
        ("ResNet-50", {}, 32 if setting.full else 8),
    ):
        flags = ["--dataset", "PACS", "--hparams", json.dumps(hparams | {"batch_size": batch})]
        if setting.full:
            flags += ["--data_dir", str(setting.data_dir), "--steps", str(setting.steps)]
        else:
            # The least data on which DomainBed does not hang, for want of a whole batch, and steps
            # in proportion. The first and the last step evaluate.
            per_class = math.ceil(batch / 0.8 / 7)
            steps = round(2 * 28 * per_class * _TRAINED_PER_EVALUATED / (3 * batch))
            flags += ["--data_dir", str(pacs_subset(setting, per_class)), "--steps", str(steps)]
        for precision in dict.fromkeys((auto, "fp32")):
            extra = ("--allow_partial_data", "--precision", precision)
            yield Case(
                f"ERM run on PACS, {name}, {precision}",
                "DomainBed",
                1.68 if precision == "fp32" else 3.8,
                _train(setting, "dgfreq.train", *flags, *extra),
                _train(setting, "domainbed.scripts.train", *flags),
                repeats=1 if setting.full or name == "ResNet-50" else 2,
                commands=True,
            )


def _runs_in_a_sweep(setting: Setting) -> Iterator[Case]:
    """Four standard runs of ours, in one sweep, against one of DomainBed's."""
    for name, target, hparams in (
        ("ResNet-50", 4, {}),
        ("ResNet-18", 6, {"resnet18": True, "resnet50_augmix": False}),
    ):
        flags = (
            "--data_dir",
            setting.data_dir,
            "--steps",
            setting.steps,
            "--hparams",
            json.dumps(hparams),
        )
        plan = "--datasets PACS --algorithms ERM --n_hparams 1 --n_trials 4 --single_test_envs"
        sweep = "dgfreq.sweep", "launch", *plan.split(), "--test_envs", 0, *flags

        def ours(sweep: tuple[Any, ...] = sweep) -> Work:
            return lambda: python("-m", *sweep, "--output_dir", setting.new_folder())

        theirs = _train(setting, "domainbed.scripts.train", "--dataset", "PACS", *flags)
        yield Case(f"A run within a sweep, {name}", "DomainBed", target, ours, theirs, 1, 4, True)


def _noise_as_mnist(setting: Setting, count: int) -> Path:
    (raw := setting.new_folder() / "MNIST" / "raw").mkdir(parents=True)
    rng, count = np.random.default_rng(0), count // 2
    for name in ("train", "t10k"):
        header, labels = struct.pack(">4I", 2051, count, 28, 28), rng.integers(0, 10, count, "u1")
        (raw / f"{name}-images-idx3-ubyte").write_bytes(header + rng.bytes(count * 28 * 28))
        header = struct.pack(">2I", 2049, count)
        (raw / f"{name}-labels-idx1-ubyte").write_bytes(header + labels.tobytes())
    return raw.parent.parent


def _sweep(setting: Setting) -> Case:
    count, steps, batch = (70000, setting.steps, 64) if setting.full else (300, 10, 8)
    flags = ["--datasets", "ColoredMNIST", "--algorithms", "ERM", "--single_test_envs"]
    flags += ["--n_hparams", "1", "--n_trials", "8", "--steps", str(steps)]
    flags += ["--hparams", json.dumps({"batch_size": batch}), "--skip_confirmation"]
    flags += ["--command_launcher", "local", "--data_dir", str(_noise_as_mnist(setting, count))]

    def side(module: str, *extra: str) -> Side:
        def work() -> None:
            output = setting.new_folder()
            argv = (module, "launch", *flags, *extra, "--output_dir", output)
            python("-m", *argv, cwd=setting.domainbed)
            assert len(list(output.glob("*/done"))) == 24

        return lambda: work

    ours = side("dgfreq.sweep", "--runs_per_gpu", "8", "--allow_partial_data")
    sides = ours, side("domainbed.scripts.sweep")
    target = 10 if setting.device == "cuda" else 5
    return Case("Local sweep of 24 short runs", "DomainBed", target, *sides, 1, commands=True)


def cases(setting: Setting) -> Iterator[Case]:
    if setting.domainbed:
        yield from _whole_runs(setting) if setting.data_dir else ()
        yield from _runs_in_a_sweep(setting) if setting.data_dir and setting.full else ()
        yield _sweep(setting)

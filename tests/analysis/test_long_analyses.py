"""Diagnostics stay bounded, and can be stopped."""

import signal
import subprocess

import numpy as np
import psutil
import pytest
from helpers import PLUGIN, TINY, command, wait_for

from dgfreq.analysis import kde

ONE = (*TINY, "--n_trials", 1, "--test_envs", 0)
TRAIN = ("train", "--plugin", PLUGIN, "--dataset", "Tiny")


@pytest.mark.slow
def test_sigterm_ends_a_diagnostic_in_the_middle_of_its_work(call, tmp_path):
    call(*TRAIN, "--output_dir", tmp_path)
    (plugin := tmp_path / "endless.py").write_text(
        "import os, pathlib\n"
        "from dgfreq.analysis.diagnostics import variance\n"
        "def endless(*args):\n"
        f"    pathlib.Path({str(tmp_path)!r}, f'pid{{os.getpid()}}').touch()\n"
        "    while True: pass\n"
        "variance.interclass_variance = endless\n"
    )
    flags = ("variance", "--input_dir", tmp_path, "--plugin", PLUGIN, "--plugin", plugin)
    with subprocess.Popen(command("analyze", *flags), stdin=subprocess.DEVNULL) as shell:
        worker = psutil.Process(int(wait_for(lambda: list(tmp_path.glob("pid*")))[0].name[3:]))
        shell.send_signal(signal.SIGTERM)
        try:
            assert shell.wait(60) == 130
        finally:
            if worker.is_running():
                worker.kill()


def test_the_variance_of_many_classes_compares_a_bounded_sample(monkeypatch):
    rng, labels = np.random.default_rng(0), np.arange(450) % 150
    features = (
        rng.normal(size=(450, 60)) + (rng.normal(size=(150, 60)) * rng.random((150, 1)))[labels]
    )
    monkeypatch.setattr(kde, "_EXACT_CLASSES", 150)
    exact = kde.interclass_variance(features, labels)
    monkeypatch.undo()
    compared, densities = set(), kde._densities

    def counting(*args):
        result = densities(*args)
        compared.add(result[0].shape[1])
        return result

    monkeypatch.setattr(kde, "_densities", counting)
    monkeypatch.setattr(kde, "_SAMPLED_PAIRS", 1)
    assert kde.interclass_variance(features, labels) == pytest.approx(exact, abs=0.01)
    assert compared == {32}

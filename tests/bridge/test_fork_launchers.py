"""Launching with a fork of DomainBed."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from helpers import PLUGIN, TINY, cli

from dgfreq.bridge import checkout, launcher
from dgfreq.errors import UserError

ONE = (*TINY, "--n_trials", 1, "--test_envs", 0)
TRAIN = ("train", "--plugin", PLUGIN, "--dataset", "Tiny")


@pytest.fixture
def fork(domainbed, tmp_path):
    """Appends to a module of a copy of DomainBed, and returns the environment to use it."""
    ignored = shutil.ignore_patterns("results", "test*", "__pycache__")
    shutil.copytree(domainbed / "domainbed", tmp_path / "fork" / "domainbed", ignore=ignored)

    def append(module, text):
        with (tmp_path / "fork" / "domainbed" / f"{module}.py").open("a") as file:
            file.write(f"\n{text}\n")
        return os.environ | {"DOMAINBED_PATH": str(tmp_path / "fork")}

    return append


def test_a_forks_unlisted_class_runs_on_its_own_launcher(fork, call, counts, tmp_path):
    fork("algorithms", "class Unlisted(ERM):\n    pass")
    env = fork("command_launchers", "REGISTRY['MyLauncher'] = local_launcher")
    flags = (*ONE, "--algorithms", "Unlisted", "--output_dir", tmp_path / "s")
    cli("sweep", "launch", *flags, "--command_launcher", "MyLauncher", env=env)
    assert counts(tmp_path / "s") == {"done": 1}
    errors = call("sweep", "launch", *flags, "--command_launcher", "slurn", status=1)
    assert "Did you mean 'slurm'" in errors


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("from backpack.extensions import BatchGrad", "pip install backpack-for-pytorch$"),
        ("import absent_package", "pip install absent_package$"),
        ("from json import absent", "algorithms.py, line 1. ImportError"),
    ],
)
def test_what_a_fork_lacks_is_named(tmp_path, line, message):
    (tmp_path / "domainbed").mkdir()
    (tmp_path / "domainbed" / "__init__.py").touch()
    (tmp_path / "domainbed" / "algorithms.py").write_text(line)
    code = "from dgfreq.bridge import lookup; lookup.find('algorithm', 'Theirs')"
    env = os.environ | {"DOMAINBED_PATH": str(tmp_path)}
    errors = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert re.search(message, errors.stderr.splitlines()[-1])


def test_their_sweep_fails_if_its_runs_do(domainbed, tmp_path):
    launch = launcher.through_bridge(checkout.module("command_launchers").local_launcher)
    with pytest.raises(UserError, match="1 of 1 run failed"):
        launch([f"false --output_dir {tmp_path}"])

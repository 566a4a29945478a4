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
        ("import absent_package", "absent_package, which cannot be found. See the fork's"),
        ("import networks", "networks.py, add that file's folder to PYTHONPATH"),
        ("from json import absent", "algorithms.py, line 1. ImportError"),
    ],
)
def test_what_a_fork_lacks_is_named(tmp_path, line, message):
    (tmp_path / "domainbed").mkdir()
    (tmp_path / "domainbed" / "__init__.py").touch()
    (tmp_path / "domainbed" / "networks.py").touch()
    (tmp_path / "domainbed" / "algorithms.py").write_text(line)
    code = "from dgfreq.bridge import lookup; lookup.find('algorithm', 'Theirs')"
    env = os.environ | {"DOMAINBED_PATH": str(tmp_path)}
    errors = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert re.search(message, errors.stderr.splitlines()[-1])


def test_their_sweep_fails_if_its_runs_do(domainbed, tmp_path):
    launch = launcher.through_bridge(checkout.module("command_launchers").local_launcher)
    with pytest.raises(UserError, match="1 of 1 run failed"):
        launch([f"false --output_dir {tmp_path}"])


# The least that dgfreq takes for a checkout, with two methods that rely on its training script.
SMALL_FORK = {
    "networks.py": "Featurizer = ResNet = None",
    "hparams_registry.py": "def _hparams(*_):\n    return {}",
    "scripts/train.py": "hparams['width'] = 3\nalgorithm.active = True\nalgorithm.to(device)",
    "algorithms.py": """
import torch

class Algorithm(torch.nn.Module):
    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super().__init__()
        self.hparams, self.head = hparams, torch.nn.Linear(3, num_classes)

    def predict(self, x):
        return self.head(x.mean((2, 3)))

class Switched(Algorithm):
    def update(self, minibatches):
        return {"loss": 0.0}

class Handed(Algorithm):
    def update(self, minibatches):
        return {"loss": self.hparams["width"]}
""",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("Switched",), "weights are the same after 2 steps"),
        (("Handed",), "KeyError('width') in"),
        (("Handed", "--hparams", {"width": 3}), "Unknown hyperparameter 'width'"),
    ],
)
def test_a_method_that_relies_on_its_forks_script_is_sent_to_the_bridge(tmp_path, flags, cause):
    (tmp_path / "domainbed" / "scripts").mkdir(parents=True)
    for name, text in SMALL_FORK.items():
        (tmp_path / "domainbed" / name).write_text(text)
    env = os.environ | {"DOMAINBED_PATH": str(tmp_path)}
    flags = "--steps", 2, "--output_dir", tmp_path / "run", "--algorithm", *flags
    result = cli(*TRAIN, *flags, env=env, status=1)
    assert all(text in result.stderr for text in (cause, "train.py", "dgfreq.bridge train"))
    assert "--hparams" in flags or "script uses algorithm.active." in result.stdout

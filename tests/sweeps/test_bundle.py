"""`sweep bundle`: what it holds, what it must not, and repeating a sweep from it."""

import json
import os
import re
import shutil
import socket
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, cli, warm_python
from PIL import Image

import dgfreq
from dgfreq.tasks.config import Launcher
from dgfreq.tasks.work import new_submission

USER, ACCOUNT, HOST = "zebedee", "quaggalab", "okapi7"
METHOD = """\
from pathlib import Path

from dgfreq.algorithms import ERM
from dgfreq.hparams import Fixed
from dgfreq.registry import ALGORITHMS
from scaling import scaled


@ALGORITHMS.register
class Mine(ERM):
    HPARAMS = ERM.HPARAMS | {"factor_file": Fixed(default="")}

    def losses(self, images, labels):
        factor = float(Path(self.hparams["factor_file"]).read_text())
        return super().losses(scaled(images, factor), labels)
"""
SWEEP = """\
datasets = ["Folder"]
algorithms = ["Mine"]
plugins = ["src/method.py"]
test_envs = [0]
single_test_envs = true
n_hparams = 1
n_trials = 1
steps = 3
hparams = {{ backbone = "convnet", image_size = 16, batch_size = 4, Mine.factor_file = {} }}
"""


def all_bytes(folder):
    """Every name and every byte, with archives unpacked."""
    parts = []
    for path in folder.rglob("*"):
        parts.append(str(path.relative_to(folder)).encode())
        if path.is_file():
            parts.append(path.read_bytes())
        if path.suffix in (".npz", ".pt"):
            with zipfile.ZipFile(path) as archive:
                parts += map(archive.read, archive.namelist())
    return b"\n".join(parts)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A home folder with a sweep that has paths wherever it can, and a baseline added later."""
    (home := tmp_path_factory.mktemp("homes") / USER).mkdir()
    (home / "src").mkdir()
    (home / "src" / "method.py").write_text(METHOD)
    (home / "src" / "scaling.py").write_text("def scaled(x, by):\n    return x * by\n")
    (factor := home / "my fáctor.txt").write_text("0.5")
    (home / "sweep.toml").write_text(SWEEP.format(json.dumps(str(factor))))
    rng, lines = np.random.default_rng(0), ["path,domain,label"]
    for n in range(60):
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(home / f"{n}.png")
        lines.append(f"{home}/{n}.png,{'abc'[n % 3]},{'xy'[n % 2]}")
    (table := home / f"{USER}_photos.csv").write_text("\n".join(lines))
    for flags in ([home / "sweep.toml", "--data_dir", table], ["--algorithms", "ERM"]):
        cli("sweep", "launch", *flags, "--output_dir", home / "out")
    new_submission(home / "out", [], Launcher("slurm", account=ACCOUNT)).save()
    return home


@pytest.fixture
def as_author(study, monkeypatch):
    monkeypatch.setenv("HOME", str(study))
    monkeypatch.setenv("LOGNAME", USER)
    monkeypatch.setattr(socket, "gethostname", lambda: HOST)


@pytest.mark.slow
def test_no_byte_names_the_author_and_the_tables_are_the_same(call, study, as_author, tmp_path):
    to = tmp_path / "bundle"
    said = call("sweep", "bundle", "--output_dir", study / "out", "--to", to, "--models")
    assert "warning" not in said and "fáctor.txt is now external/1.txt" in said
    contents = all_bytes(to)
    assert USER.encode() in all_bytes(study / "out")
    for private in (USER, ACCOUNT, study.parent, tmp_path, ROOT, HOST):
        assert str(private).encode() not in contents

    flags = "--tables", "all", "--metric", "macro_f1"
    original = call("leaderboard", "--input_dir", study / "out", *flags, "--format", "csv")
    original = original.replace(str(study / "my fáctor.txt"), "external/1.txt")
    bundled = call("leaderboard", "--input_dir", to, *flags, "--format", "csv")
    assert bundled == original.replace(USER, "anonymous")
    assert (to / "tables/leaderboard.txt").read_text() == call("leaderboard", "--input_dir", to)

    images = torch.rand(2, 3, 16, 16)
    assert len(models := list(to.glob("runs/*/*.pt"))) == 2
    for model in models:
        run = study / "out" / model.parent.name
        assert torch.equal(dgfreq.load(model)(images), dgfreq.load(run)(images))
        assert dgfreq.predictions(model.parent)["loss"].equals(dgfreq.predictions(run)["loss"])


@pytest.mark.slow
def test_its_readme_repeats_the_runs_elsewhere(call, study, as_author, tmp_path):
    call("sweep", "bundle", "--output_dir", study / "out", "--to", (to := tmp_path / "bundle"))
    assert [path.name for path in to.glob("*.toml")] == ["sweep.toml"]
    assert not list(to.rglob("*.pt"))
    refusal = call("sweep", "launch", "--output_dir", to / "runs", status=1)
    assert Path(refusal.split()[-1]).read_text() == METHOD
    (to / "external").mkdir()
    (to / "external" / "1.txt").write_text("0.5")
    script = "\n".join(re.findall(r"```sh\n(.*?)```", (to / "README.md").read_text(), re.S))
    env = {"HOME": str(tmp_path), "DATA": str(study / f"{USER}_photos.csv")}
    env["PATH"] = f"{warm_python().parent}:{os.environ['PATH']}"
    subprocess.run(
        ["bash", "-e"], input=script, text=True, cwd=to, env=os.environ | env, check=True
    )
    for run in to.glob("runs/*/done"):
        first = dgfreq.predictions(run.parent)
        again = (dgfreq.predictions(other.parent) for other in to.glob("repeat/*/done"))
        assert any(first["loss"].equals(other["loss"]) for other in again)


@pytest.mark.slow
def test_it_says_where_the_users_source_gives_them_away(call, study, as_author, tmp_path):
    root = shutil.copytree(study / "out", tmp_path / "out")
    for kept in root.glob(".dgfreq/code/*/scaling.py"):
        lines = f'# By {USER.title()} on {HOST}\nCACHE = "/scratch/q7/cache"\n'
        lines += f"# {ACCOUNT}, z@uni.example\n"
        kept.write_text(kept.read_text() + lines)
    said = call("sweep", "bundle", "--output_dir", root, "--to", tmp_path / "bundle")
    places = {"Zebedee": 3, HOST: 3, "/scratch/q7/cache": 4, ACCOUNT: 5, "z@uni.example": 5}
    for text, line in places.items():
        assert f"{text!r} may identify you. It is in code/scaling.py:{line}." in said


@pytest.mark.parametrize("name", ["version1_unfinished", "version2"])
def test_a_sweep_of_an_older_release(call, tmp_path, name):
    sweep, to = ROOT / "tests" / "stored" / name, tmp_path / "bundle"
    call("sweep", "bundle", "--output_dir", sweep, "--to", to)
    assert call("leaderboard", "--input_dir", to) == call("leaderboard", "--input_dir", sweep)
    assert b"/tmp" not in all_bytes(to)


def test_nothing_is_overwritten(call, tmp_path):
    sweep = shutil.copytree(ROOT / "tests" / "stored" / "version1", tmp_path / "sweep")
    for to in (tmp_path, sweep / "bundle"):
        assert "new or empty" in call(
            "sweep", "bundle", "--output_dir", sweep, "--to", to, status=1
        )
    assert [path.name for path in tmp_path.iterdir()] == ["sweep"]

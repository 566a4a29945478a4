"""What many tests share: running commands, and reading the runs that they leave."""

import atexit
import functools
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from textwrap import dedent, indent

import pytest
import torch

from dgfreq.registry import ALGORITHMS

ROOT = Path(__file__).parent.parent
# As it is before any test changes it.
ENVIRONMENT = {}


# CI has the real data and SLURM, so there a test that lacks them fails instead of skipping.
REQUIRED = os.environ.get("DGFREQ_TEST_REQUIRE", "").split(",")


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def lacking(what, reason):
    (pytest.fail if what in REQUIRED else pytest.skip)(reason)


def command(name, *args):
    args = [json.dumps(a) if isinstance(a, dict) else str(a) for a in args]
    return [sys.executable, "-m", f"dgfreq.{name}", *args]


@functools.cache
def warm_python():
    """A program called `python` that starts dgfreq's commands quickly. See warm_python.py."""
    folder, script = Path(tempfile.mkdtemp()), Path(__file__).with_name("warm_python.py")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := str(folder / "socket"))
        listener.listen()
        words = sys.executable, script, "serve", str(listener.fileno())
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "env": ENVIRONMENT}
        server = subprocess.Popen(words, pass_fds=[listener.fileno()], **options)
    atexit.register(shutil.rmtree, folder)
    atexit.register(server.kill)
    client = shlex.join([sys.executable, "-IS", str(script), address])
    (program := folder / "python").write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    program.chmod(0o755)
    return program


def cli(name, *args, status=0, **options):
    """Run a command as a user would, in its own process."""
    words = [warm_python(), *command(name, *args)[1:]]
    result = subprocess.run(
        words, capture_output=True, text=True, stdin=subprocess.DEVNULL, **options
    )
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def records(folder):
    return [json.loads(line) for line in (Path(folder) / "results.jsonl").read_text().splitlines()]


def results(folder):
    """The records without what depends on the clock or the path."""
    varying = {"args", "step_time", "seconds", "mem_gb"}
    return [{k: v for k, v in record.items() if k not in varying} for record in records(folder)]


def weights(folder, name="last"):
    return torch.load(Path(folder) / f"{name}.pt", weights_only=True)["weights"]


def assert_same_run(first, second):
    assert results(first) == results(second)
    for name in ("last", "selected"):
        torch.testing.assert_close(weights(first, name), weights(second, name), rtol=0, atol=0)


def wait_for(condition, seconds=120):
    import time

    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


PLUGIN = ROOT / "tests" / "plugin.py"


TINY = ("--plugin", PLUGIN, "--datasets", "Tiny", "--n_hparams", 1, "--single_test_envs")


def run_folders(sweep):
    return sorted(path.parent for path in Path(sweep).glob("*/run.json"))


def sweep_status(sweep):
    return json.loads(cli("sweep", "status", "--output_dir", sweep, "--format", "json").stdout)


def open_in_browser(page):
    """The page's DOM after headless Chromium has run it, with no console message and no request."""
    if not (browser := shutil.which("chromium")):
        lacking("browser", "needs chromium")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --enable-logging=stderr --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    # Any request, even for a local file, breaks this policy, and the console says so.
    policy = (
        "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
    )
    guard = f'<head><meta http-equiv="Content-Security-Policy" content="{policy}">'
    (guarded := page.with_suffix(".guarded.html")).write_text(
        page.read_text().replace("<head>", guard, 1)
    )
    own = (f"--user-data-dir={page.parent / 'browser'}", "--host-resolver-rules=MAP * ~NOTFOUND")
    result = subprocess.run(
        [browser, *flags.split(), *own, guarded.as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    )
    assert ":CONSOLE" not in result.stderr, result.stderr
    return result.stdout


def write_plugin(path, name, body, header=""):
    """A plugin file with one subclass of ERM. Returns the flags that load it."""
    imports = "import copy\nimport torch\nfrom dgfreq.algorithms import ERM\n"
    imports += "from dgfreq.registry import ALGORITHMS\n"
    source = f"@ALGORITHMS.register\nclass {name}(ERM):\n{indent(dedent(body), '    ')}\n"
    Path(path).write_text(f"{imports}{dedent(header)}\n{source}")
    return "--plugin", path


def stop_at(monkeypatch, *steps):
    """Make in-process runs act as if a signal came during each of these steps."""
    from dgfreq.signals import StopFlag
    from dgfreq.training.experiment import Experiment

    real, pending = Experiment.step, set(steps)

    def step(self, number):
        if number in pending:
            pending.remove(number)
            flags[-1].received.add(15)
        return real(self, number)

    flags, install = [], StopFlag.install
    monkeypatch.setattr(StopFlag, "install", lambda self: flags.append(self) or install(self))
    monkeypatch.setattr(Experiment, "step", step)


# The built-in methods that train.
BUILT_IN_METHODS = [
    n
    for n in ALGORITHMS.names()
    if ALGORITHMS.get(n).__module__.startswith("dgfreq.algorithms") and ALGORITHMS.get(n).TRAINS
]

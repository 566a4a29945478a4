import json
import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent, indent

import numpy as np
import pytest
import torch
from PIL import Image
from samples import Lacking, make_sample

ROOT = Path(__file__).parent.parent
# CI has the real data and SLURM, so there a test that lacks them fails instead of skipping.
REQUIRED = os.environ.get("DGFREQ_TEST_REQUIRE", "").split(",")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]

torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="run the tests that need a GPU, alone")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU, and runs only with --cuda")
    if not config.getoption("cuda"):
        # The others expect exact repeats, and fork after training in their own process.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(config, items):
    wanted = config.getoption("cuda")
    items[:] = [item for item in items if bool(item.get_closest_marker("cuda")) == wanted]


def lacking(what, reason):
    (pytest.fail if what in REQUIRED else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DGFREQ_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(autouse=True)
def seeded():
    """So that a test draws the same numbers whatever ran before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def unpack(tmp_path_factory):
    """The folder that holds a sample of real data. Tests must not change it."""
    folders = {}

    def get(name):
        if name not in folders:
            try:
                make_sample(name, folder := tmp_path_factory.mktemp(name))
            except Lacking as reason:
                lacking("data", str(reason))
            folders[name] = folder
        return folders[name]

    return get


@pytest.fixture(scope="session")
def photos(unpack):
    """Eight real PACS images, uint8, (8, 227, 227, 3)."""
    paths = sorted(unpack("pacs_sample").glob("PACS/*/*/*"))[::70]
    return np.stack([Image.open(path).convert("RGB") for path in paths])


@pytest.fixture(scope="session")
def cifar(unpack):
    """Real CIFAR-10 images in [0, 1] and their labels, shuffled, by split."""

    def read(split):
        paths = sorted((unpack("cifar10_sample") / "cifar10" / split).glob("*/*.png"))
        paths = [paths[i] for i in np.random.default_rng(0).permutation(len(paths))]
        classes = sorted({path.parent.name for path in paths})
        pixels = torch.from_numpy(np.stack([Image.open(path) for path in paths]))
        labels = torch.tensor([classes.index(path.parent.name) for path in paths])
        return pixels.permute(0, 3, 1, 2).contiguous() / 255, labels

    return {split: read(split) for split in ("train", "test")}


@pytest.fixture(scope="session")
def domainbed():
    path = os.environ.get("DOMAINBED_PATH")
    if not path:
        lacking("domainbed", "needs a DomainBed checkout in DOMAINBED_PATH")
    return Path(path)


def command(name, *args):
    args = [json.dumps(a) if isinstance(a, dict) else str(a) for a in args]
    return [sys.executable, "-m", f"dgfreq.{name}", *args]


def cli(name, *args, status=0, **options):
    """Run a command as a user would, in its own process."""
    result = subprocess.run(
        command(name, *args), capture_output=True, text=True, stdin=subprocess.DEVNULL, **options
    )
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


@pytest.fixture
def call(capfd):
    """Run a command's `main` in this process, which spares the start-up. Returns its output."""
    import importlib
    import signal

    def run(name, *args, status=0):
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
        handlers = {number: signal.getsignal(number) for number in numbers}
        capfd.readouterr()
        try:
            code = importlib.import_module(f"dgfreq.{name}").main(command(name, *args)[3:])
        except SystemExit as error:
            code = error.code
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        output = capfd.readouterr()
        assert code == status, output.out + output.err
        return output.err if status else output.out

    return run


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


@pytest.fixture
def gate(tmp_path, monkeypatch):
    """The folder through which a test steers the algorithms of plugin.py."""
    (folder := tmp_path / "gate").mkdir()
    monkeypatch.setenv("GATE", str(folder))
    return folder


def run_folders(sweep):
    return sorted(path.parent for path in Path(sweep).glob("*/run.json"))


def sweep_status(sweep):
    return json.loads(cli("sweep", "status", "--output_dir", sweep, "--format", "json").stdout)


def open_in_browser(page):
    """The page's DOM after headless Chromium has run it, with no console message and no request."""
    import shutil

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

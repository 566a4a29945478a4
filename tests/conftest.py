import gc
import importlib
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ENVIRONMENT, command, lacking
from PIL import Image
from samples import Lacking, make_sample, stand_in_pacs
from warm_python import LIBRARIES

torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="run the tests that need a GPU, alone")


def pytest_configure(config):
    os.environ["OMP_NUM_THREADS"] = "1"  # Before the workers start, and load their BLAS.
    # The hub's HTTP client overflows on a timeout above 24 days, which may be set to mean "never".
    timeout = int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10))
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(timeout, 24 * 3600))
    config.addinivalue_line("markers", "cuda: needs a GPU, and runs only with --cuda")
    if not config.getoption("cuda"):
        # The others expect exact repeats, and fork after training in their own process.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    ENVIRONMENT.update(os.environ)


def pytest_collection_modifyitems(config, items):
    wanted = config.getoption("cuda")
    items[:] = [item for item in items if bool(item.get_closest_marker("cuda")) == wanted]
    if wanted:  # The default path comes first, since time on a GPU may run out.
        items.sort(key=lambda item: (item.path.name != "test_cuda.py", "blocks" in item.name))
    else:  # The longest files come first, so that no worker is left alone with one.
        longest = "test_slurm.py", "test_report.py", "test_docs.py"
        items.sort(key=lambda item: item.path.name not in longest)
    if wanted and not os.environ.get("DOMAINBED_PATH"):
        items[:] = [item for item in items if "domainbed" not in item.fixturenames]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With --cuda, a skip is a failure, and each traceback is printed at once."""
    report = yield
    if item.config.getoption("cuda") and not report.passed:
        if report.skipped:
            report.outcome, report.longrepr = "failed", f"It was skipped: {report.longrepr[2]}"
        print(f"\nFAILED {item.nodeid}\n{report.longreprtext}", file=sys.__stderr__, flush=True)
    return report


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    for library in LIBRARIES:  # Or each child that a command forks would import them again.
        importlib.import_module(library)
    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DGFREQ_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    """So that a test draws the same numbers whatever ran before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def unpack(tmp_path_factory, pytestconfig):
    """The folder that holds a sample of real data. Tests must not change it."""
    folders = {}

    def get(name):
        if name not in folders:
            try:
                make_sample(name, folder := tmp_path_factory.mktemp(name))
            except Lacking as reason:
                if not (name == "pacs_sample" and pytestconfig.getoption("cuda")):
                    lacking("data", str(reason))
                stand_in_pacs(folder)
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


@pytest.fixture
def call(capfd):
    """Run a command's `main` in this process, which spares the start-up. Returns its output."""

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


@pytest.fixture
def gate(tmp_path, monkeypatch):
    """The folder through which a test steers the algorithms of plugin.py."""
    (folder := tmp_path / "gate").mkdir()
    monkeypatch.setenv("GATE", str(folder))
    return folder


@pytest.fixture
def counts(call):
    def of(sweep, *flags):
        report = call("sweep", "status", "--output_dir", sweep, "--format", "json", *flags)
        return {state: n for state, n in json.loads(report)["counts"].items() if n}

    return of

"""Locks on a file system whose flock does not reach other hosts."""

import fcntl
import multiprocessing
import os
import socket
import time

import numpy as np
import pytest
from helpers import TINY, run_folders

from dgfreq import files
from dgfreq.datasets import Data, cache
from dgfreq.files import is_locked, lock_on

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def on_host():
    """Starts a function in a process that has another host name, and sees nobody's flock."""
    processes = []

    def start(name, function):
        def main():
            socket.gethostname, fcntl.flock = lambda: name, lambda *_: None
            function()

        processes.append(FORK.Process(target=main))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()


def hold(on_host, folder, host="far"):
    ready = FORK.Event()

    def main():
        with lock_on(folder):
            ready.set()
            time.sleep(600)

    process = on_host(host, main)
    assert ready.wait(60)
    return process


@pytest.mark.slow
def test_a_holder_on_another_host_counts_until_its_lease_runs_out(on_host, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_RENEWAL", 0.02)
    holder = hold(on_host, tmp_path)
    os.utime(tmp_path / ".lock.far", (0, 0))
    while not (tmp_path / ".lock.far").stat().st_mtime:  # Until it is renewed.
        assert holder.is_alive()
    assert is_locked(tmp_path)
    with pytest.raises(TimeoutError), lock_on(tmp_path, timeout=0):
        pass
    holder.kill()
    holder.join()
    assert is_locked(tmp_path)
    monkeypatch.setattr(files, "_LEASE", 0.2)
    with lock_on(tmp_path, timeout=30):
        assert is_locked(tmp_path)
    assert not is_locked(tmp_path)


def test_a_holder_that_was_killed_on_this_host_is_gone_at_once(on_host, tmp_path):
    holder = hold(on_host, tmp_path, socket.gethostname())
    holder.kill()
    holder.join()
    assert not is_locked(tmp_path)
    with lock_on(tmp_path, timeout=0):
        pass
    assert not list(tmp_path.glob(".lock.*"))


@pytest.mark.slow
def test_one_of_several_hosts_builds_a_cache_entry(on_host, tmp_path):
    def build():
        with (tmp_path / "builders").open("a") as file:
            print(socket.gethostname(), file=file)
        time.sleep(0.3)
        return Data.from_arrays([(np.ones((2, 4, 4, 3), np.uint8), np.arange(2))], "ab")

    hosts = [on_host(name, lambda: cache.cached([str(tmp_path)], build)) for name in "abcd"]
    for host in hosts:
        host.join()
    assert [host.exitcode for host in hosts] == [0] * 4
    assert len((tmp_path / "builders").read_text().split()) == 1


@pytest.mark.slow
def test_what_is_alive_on_another_host_is_not_deleted(on_host, call, counts, tmp_path, monkeypatch):
    flags = *TINY, "--algorithms", "ERM", "--n_trials", 1, "--test_envs", 0, "--steps", 1
    call("sweep", "launch", *flags, "--output_dir", tmp_path)
    (run,), (launch,) = run_folders(tmp_path), tmp_path.glob(".dgfreq/jobs/*")
    (run / "done").unlink()
    assert counts(tmp_path) == {"stopped": 1}
    for folder, state in ((launch, "queued"), (run, "running")):
        holder = hold(on_host, folder)
        assert counts(tmp_path) == {state: 1}
        call("sweep", "delete_incomplete", "--output_dir", tmp_path, "--skip_confirmation")
        assert run.exists()
        holder.kill()
    monkeypatch.setattr(files, "_LEASE", 0)
    call("sweep", "delete_incomplete", "--output_dir", tmp_path, "--skip_confirmation")
    assert not run.exists()

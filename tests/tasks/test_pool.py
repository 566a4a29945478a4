"""The local pool: devices, threads, plugins and progress."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest
import torch
from helpers import PLUGIN, TINY, command, wait_for

from dgfreq.errors import UserError
from dgfreq.files import is_locked, lock_on
from dgfreq.spec import Site
from dgfreq.tasks import local
from dgfreq.tasks.config import Launcher
from dgfreq.tasks.slots import make_slots, visible_gpus
from dgfreq.tasks.work import Work
from dgfreq.training import hardware

ONE = (*TINY, "--n_trials", 1, "--test_envs", 0)
TRAIN = ("train", "--plugin", PLUGIN, "--dataset", "Tiny")


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS"])
@pytest.mark.slow
def test_a_given_gpu_is_used_or_the_command_fails(call, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, "GPU-absent")
    for words in (TRAIN, ("sweep", "launch", *ONE, "--algorithms", "ERM")):
        assert "cannot use the GPU" in call(*words, "--output_dir", tmp_path / words[0], status=1)
    assert not list(tmp_path.rglob("results.jsonl"))
    call(*TRAIN, "--device", "cpu", "--output_dir", tmp_path / "train")


def test_a_card_that_is_too_old_is_found_before_training(monkeypatch):
    def no_kernel(*args, **kwargs):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(UserError, match="no kernel image.*Install a build"):
        hardware.choose_device("auto")


@pytest.mark.slow
def test_a_plugin_runs_only_in_processes_that_will_not_fork(tmp_path):
    (plugin := tmp_path / "eager.py").write_text(
        "import atexit, multiprocessing, os\n"
        "multiprocessing.set_start_method('spawn')\n"
        "def note(word):\n"
        f"    with open({str(tmp_path / 'seen')!r}, 'a') as file:\n"
        "        print(word, os.getpid(), file=file)\n"
        "note('imported')\n"
        "atexit.register(note, 'flushed')\n"
        "os.register_at_fork(before=lambda: note('forked'))\n"
    )
    sweep = tmp_path / "s"
    for words in (
        ("sweep", "launch", *ONE, "--algorithms", "ERM", "--output_dir", sweep),
        ("analyze", "reliance", "--plugin", PLUGIN, "--input_dir", sweep),
    ):
        subprocess.run(command(*words, "--plugin", plugin), stdin=subprocess.DEVNULL, check=True)
    seen = (tmp_path / "seen").read_text().split()[::2]
    assert set(seen) == {"imported", "flushed"}
    assert seen.count("imported") == seen.count("flushed")


@pytest.mark.parametrize(("value", "threads"), [("1", 1), ("3,2", 3), ("99", 8), ("", 8)])
def test_the_users_cap_on_threads_holds(monkeypatch, value, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    (slot,) = make_slots(Work("", {}, Site()), Launcher(max_parallel=1), [], tasks=9)
    assert slot.threads == threads


def test_each_listed_mig_slice_is_used(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for listed, used in (("MIG-a,MIG-b", ["MIG-a", "MIG-b"]), ("0,9", ["0"])):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
        assert visible_gpus("auto", in_job=False) == used


TASKS = """
import os
from pathlib import Path
import torch
from dgfreq.errors import Restart
from dgfreq.signals import StopFlag
from dgfreq.spec import Site
from dgfreq.tasks.pool import run_pool
from dgfreq.tasks.slots import Slot
from dgfreq.tasks.config import Launcher
from dgfreq.tasks.work import Work, new_submission

def run_task(payload, site, folder, stop):
    with open("starts", "a") as file:
        print(folder.name, os.getpid(), file=file)
    if payload == "compile":
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    if payload == "restart" and not (folder / "tried").exists():
        (folder / "tried").touch()
        raise Restart

for plugins in ((), ("json",)):
    payloads = dict(a1="compile", b1="plain", a2="plain", a3="restart", b2="plain")
    kinds = {task: task[0] for task in payloads}
    work = Work("__main__", payloads, Site(plugins=plugins), imports=["torch._dynamo"], kinds=kinds)
    (root := Path(f"root{len(plugins)}")).mkdir()
    (submission := new_submission(root, [list(payloads)], Launcher(retries=0))).save()
    rounds = run_pool(work, submission, list(payloads), [Slot(None, 1)], StopFlag())
    assert sorted(task for _, ended in rounds for task in ended) == sorted(payloads)
    assert not list(root.glob("*/failure.json"))
"""


@pytest.mark.slow
def test_a_worker_stays_only_to_save_compiling_and_never_with_a_plugin(tmp_path):
    subprocess.run([sys.executable, "-c", TASKS], cwd=tmp_path, check=True)
    by_process = {}
    for line in (tmp_path / "starts").read_text().splitlines():
        task, process = line.split()
        by_process.setdefault(process, []).append(task)
    without_plugin, with_plugin = ["a1 a2 a3", "a3", "b1", "b2"], "a1 b1 a2 a3 a3 b2".split()
    assert list(map(" ".join, by_process.values())) == without_plugin + with_plugin


@pytest.mark.slow
def test_a_log_hears_from_long_tasks(call, tmp_path, gate, monkeypatch):
    (gate / "closed").touch()
    monkeypatch.setattr(local, "_SILENCE", 0)
    text = call("sweep", "launch", *ONE, "--algorithms", "Gated", "--output_dir", tmp_path / "s")
    assert " of 1 after 0:00:" in text


@pytest.mark.slow
def test_a_folder_that_is_moved_during_a_launch(tmp_path, gate, call, counts):
    (gate / "closed").touch()
    flags = ("launch", *TINY, "--algorithms", "Gated", "--n_trials", 1, "--steps", 60)
    flags += ("--max_parallel", 1, "--output_dir")
    shell = subprocess.Popen(
        command("sweep", *flags, tmp_path / "old"),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    wait_for(lambda: list(gate.glob("pid*")))
    (tmp_path / "old").rename(tmp_path / "new")
    out, errors = shell.communicate()
    assert (shell.returncode, len(errors.splitlines())) == (1, 1)
    assert "was moved" in errors and "ended" not in out
    assert not (tmp_path / "old").exists()
    assert counts(tmp_path / "new") == {"stopped": 1, "todo": 2}


def test_a_file_system_without_locks_is_refused(call, tmp_path, monkeypatch):
    def no_locks(*args):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    for words in (TRAIN, ("sweep", "launch", *ONE, "--algorithms", "ERM")):
        assert "no file locks" in call(*words, "--output_dir", tmp_path / words[0], status=1)


def test_asking_about_a_lock_writes_nothing(tmp_path, monkeypatch):
    def read_only(path, mode="r", *args, **kwargs):
        assert mode == "rb"
        return open(path, mode)

    with lock_on(tmp_path), monkeypatch.context() as patch:
        patch.setattr(type(tmp_path), "open", read_only)
        patch.setattr(os, "open", None)
        assert is_locked(tmp_path)
    assert not is_locked(tmp_path)

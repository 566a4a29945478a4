"""A launch works, or says why not and how to go on. Those that need SLURM are in test_slurm.py."""

import errno
import fcntl
import importlib
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import psutil
import pytest
import torch
from conftest import PLUGIN, TINY, cli, command, results, run_folders, wait_for

from dgfreq.analysis import kde
from dgfreq.bridge import checkout, launcher
from dgfreq.errors import DatasetError, UserError
from dgfreq.files import is_locked, lock_on
from dgfreq.reporting.runs import collect
from dgfreq.spec import Site
from dgfreq.tasks import local
from dgfreq.tasks.config import Launcher
from dgfreq.tasks.slots import make_slots
from dgfreq.tasks.work import Work
from dgfreq.training import hardware

ONE = (*TINY, "--n_trials", 1, "--test_envs", 0)
TRAIN = ("train", "--plugin", PLUGIN, "--dataset", "Tiny")


@pytest.fixture
def counts(call):
    def of(sweep, *flags):
        report = call("sweep", "status", "--output_dir", sweep, "--format", "json", *flags)
        return {state: n for state, n in json.loads(report)["counts"].items() if n}

    return of


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS"])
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


@pytest.mark.parametrize(("value", "threads"), [("1", 1), ("3,2", 3), ("99", 8), ("", 8)])
def test_the_users_cap_on_threads_holds(monkeypatch, value, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    (slot,) = make_slots(Work("", {}, Site()), Launcher(max_parallel=1), [], tasks=9)
    assert slot.threads == threads


@pytest.mark.parametrize(
    ("table", "flags", "wanted", "unwanted"),
    [
        ('A = "lab"\nmem = 0', ("--mem_gb", 8), ("account=lab", "mem=0"), "8G"),
        ('"-C" = "a|b"\nnice = 0\nexclusive = false', (), ("constraint='a|b'", "nice=0"), "excl"),
        ("G = 2\nc = 6", (), ("gpus=2", "cpus-per-task=6"), "gpu:1|task=4"),
        ('gres = "tmp:9G"', (), ("gres=gpu:1,tmp:9G",), "--gpus"),
        ("", ("--device", "cpu"), ("cpus-per-task=4",), "gpu:1"),
    ],
)
def test_options_mean_what_sbatch_means(
    call, tmp_path, monkeypatch, table, flags, wanted, unwanted
):
    monkeypatch.setenv("PATH", "")
    (profile := tmp_path / "p.toml").write_text(f"[sbatch]\n{table}")
    flags += ("--algorithms", "ERM", "--profile", profile, "--dry_run", "--output_dir", tmp_path)
    script = call("sweep", "launch", *ONE, *flags).partition("#!")[2]
    assert all(f"#SBATCH --{option}\n" in script for option in wanted)
    assert not any(word in script for word in unwanted.split("|"))


# SLURM's commands for two clusters, which a real one cannot show without its database.
# Each cluster is a file of job names, and the commands print what the real ones do.
CLUSTERS = r"""#!/bin/bash
cluster=${SLURM_CLUSTERS:-home}
for word; do
    case $word in --clusters=*) cluster=${word#*=};; --name=*) name=${word#*=};; esac
done
case ${0##*/}-$1 in
sbatch--*) ;;
sbatch-*)
    cluster=$(sed -n 's/^#SBATCH --clusters=//p' "$1" | grep . || echo "$cluster")
    sed -n 's/^#SBATCH --job-name=//p' "$1" >>"$0.$cluster"
    echo "Submitted batch job 7 on cluster $cluster";;
squeue-*)
    echo "CLUSTER: $cluster"
    grep -sx "$name" "${0%/*}/sbatch.$cluster" | sed 's|$| N/A 7 PENDING Priority|';;
scancel-*) : >"${0%/*}/sbatch.$cluster";;
esac
"""


@pytest.mark.parametrize("way", ["clusters", "M", "SLURM_CLUSTERS", "SBATCH_CLUSTERS"])
def test_jobs_are_sought_on_their_own_cluster(call, counts, tmp_path, monkeypatch, way):
    for name in ("sbatch", "squeue", "scancel", "scontrol"):
        (tmp_path / name).write_text(CLUSTERS)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (profile := tmp_path / "p.toml").write_text("" if "_" in way else f'[sbatch]\n{way} = "far"')
    launch = ("sweep", "launch", *ONE, "--algorithms", "ERM", "--profile", profile, "--output_dir")
    with monkeypatch.context() as shell:
        shell.setenv(way, "far")
        call(*launch, tmp_path / "s")
    assert "0 to do" in call(*launch, tmp_path / "s")
    assert [path.name for path in tmp_path.glob("sbatch.*")] == ["sbatch.far"]
    assert "(Priority)" in call("sweep", "status", "--output_dir", tmp_path / "s")
    assert "Cancelled 1 job" in call("sweep", "cancel", "--output_dir", tmp_path / "s")
    assert counts(tmp_path / "s") == {"stopped": 1}


def test_a_log_hears_from_long_tasks(call, tmp_path, gate, monkeypatch):
    (gate / "closed").touch()
    monkeypatch.setattr(local, "_SILENCE", 0)
    text = call("sweep", "launch", *ONE, "--algorithms", "Gated", "--output_dir", tmp_path / "s")
    assert " of 1 after 0:00:" in text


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


def stop_at_step_3(call, gate, *words):
    """Run a command whose `Gated` runs are all told to stop as they reach step 3."""
    (gate / "stop").touch()
    call(*words, status=1)
    (gate / "stop").unlink()


def test_deleting_needs_a_yes_and_keeps_to_the_launchs_flags(
    call, counts, tmp_path, gate, monkeypatch
):
    sweep = tmp_path / "s"
    flags = (*TINY, "--algorithms", "Gated", "--n_trials", 1, "--output_dir", sweep)
    flags += ("--data_dir", tmp_path, "--command_launcher", "multi_gpu")
    stop_at_step_3(call, gate, "sweep", "launch", *flags)
    for answer in ("", "n\n", "\n"):
        monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
        assert "Nothing was deleted" in call("sweep", "delete_incomplete", *flags, status=1)
    sure = ("sweep", "delete_incomplete", *flags, "--skip_confirmation")
    assert "describe none of the 3 runs" in call(*sure, "--hparams", {"lr": 0.5}, status=1)
    assert len(list(sweep.glob("*/resume.pt"))) == 3
    assert counts(sweep, *flags, "--test_envs", 0, 1) == {"stopped": 2}
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    assert "Deleted 1" in call("sweep", "delete_incomplete", *flags, "--test_envs", 1)
    assert len(list(sweep.glob("*/resume.pt"))) == 2
    assert "Cancelled 0 jobs" in call("sweep", "cancel", *flags)
    assert "Deleted 2" in call(*sure)


def tabled(sweep):
    """The states of the runs as the leaderboard has them."""
    found = collect([sweep])
    return Counter(run.state for run in (*found.runs, *found.incomplete, *found.unrecorded))


def overwrite_the_middle(data):
    middle = len(data) // 2
    return data[:middle] + b"x" * 999 + data[middle + 999 :]


def test_damaged_records_are_one_state_and_a_launch_repairs_them(call, counts, tmp_path):
    flags = (*TINY, "--algorithms", "ERM", "--n_trials", 2, "--output_dir", tmp_path)
    call("sweep", "launch", *flags)
    folders = run_folders(tmp_path)
    before = [results(folder) for folder in folders]
    edits = (
        lambda data: data[:-40],
        lambda data: data.splitlines(keepends=True)[0],
        lambda data: b"",
        lambda data: b"\0" * 30 + data[30:],
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"),  # This one is whole.
    )
    written = []
    for folder, edit in zip(folders, edits, strict=False):
        written.append(edit((folder / "results.jsonl").read_bytes()))
        (folder / "results.jsonl").write_bytes(written[-1])
    (folders[0] / "done").touch()
    (folders[5] / "progress.json").write_text("{")
    assert counts(tmp_path) == tabled(tmp_path) == {"done": 2, "damaged": 4}
    assert "2 done, 0 queued or running, 0 diverged, 4 to do" in call("sweep", "launch", *flags)
    assert [results(folder) for folder in folders[:4]] == before[:4]
    for folder, data in zip(folders[:4], written, strict=False):
        assert (folder / ".damaged-1" / "results.jsonl").read_bytes() == data
        assert (folder / ".damaged-1" / "selected.pt").exists()
    assert counts(tmp_path) == {"done": 6}


def test_a_damaged_checkpoint_is_set_aside_and_its_run_starts_anew(call, counts, tmp_path, gate):
    launch = ("sweep", "launch", *TINY, "--algorithms", "Gated", "--n_trials", 1, "--output_dir")
    stop_at_step_3(call, gate, *launch, tmp_path / "s")
    cut, flipped, unnamed = run_folders(tmp_path / "s")
    (cut / "resume.pt").write_bytes((cut / "resume.pt").read_bytes()[:999])
    (flipped / "resume.pt").write_bytes(overwrite_the_middle((flipped / "resume.pt").read_bytes()))
    (unnamed / "run.json").write_text("")
    assert counts(tmp_path / "s") == {"damaged": 2, "stopped": 1}  # It tests no checksums.
    assert tabled(tmp_path / "s") == {"damaged": 2, "unfinished": 1}
    call(*launch, tmp_path / "s")
    assert counts(tmp_path / "s") == {"done": 3}
    assert len(list(tmp_path.glob("s/*/.damaged-1/resume.pt"))) == 3
    assert len((gate / "starts").read_text().splitlines()) == 6


def test_train_does_not_call_a_damaged_run_finished(call, tmp_path):
    call(*TRAIN, "--output_dir", tmp_path)
    before = results(tmp_path)
    (tmp_path / "results.jsonl").unlink()
    assert "trains anew" in call(*TRAIN, "--output_dir", tmp_path)
    assert results(tmp_path) == before


def test_a_bfloat16_run_does_not_resume_on_a_card_without_it(call, tmp_path, gate, monkeypatch):
    flags = ("sweep", "launch", *ONE, "--algorithms", "Gated", "--precision", "bf16")
    stop_at_step_3(call, gate, *flags, "--output_dir", tmp_path / "s")
    (folder,) = run_folders(tmp_path / "s")
    saved = (folder / "resume.pt").read_bytes()
    monkeypatch.setattr(
        hardware, "choose_device", lambda name: torch.device(name.replace("auto", "cuda"))
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    message = call(*flags, "--output_dir", tmp_path / "s", status=1)
    assert "1 failed: This run computes in bfloat16" in message
    assert str(folder) in message and (folder / "resume.pt").read_bytes() == saved


def test_status_in_an_ascii_locale(tmp_path, call, gate):
    call(
        "sweep",
        "launch",
        *ONE,
        "--algorithms",
        "Faulty",
        "--retries",
        0,
        "--output_dir",
        tmp_path / "s",
        status=1,
    )
    (file,) = tmp_path.glob("s/*/failure.json")
    file.write_text(json.dumps({"kind": "crash", "cause": "\u03b2 is too large"}))
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "is too large" in cli("sweep", "status", "--output_dir", tmp_path / "s", env=env).stdout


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


def test_a_launch_that_names_no_dataset_takes_domainbeds_in_its_data_dir(call, unpack, tmp_path):
    flags = ("--data_dir", unpack("pacs_sample"), "--output_dir", tmp_path / "s")
    # The sample is refused as it is not the whole of PACS, which shows that it was chosen.
    assert "PACS" in call("sweep", "launch", *flags, "--command_launcher", "dummy", status=1)
    flags = ("--data_dir", tmp_path, "--output_dir", tmp_path / "s")
    assert "Name the --datasets" in call("sweep", "launch", *flags, status=1)


def test_a_download_that_names_no_dataset_tries_each_of_domainbeds(call, tmp_path, monkeypatch):
    def download(dataset, *args):
        tried.append(dataset.name)
        if dataset.name == "VLCS":
            raise DatasetError("No source gave VLCS.")
        return ""

    tried = []
    monkeypatch.setattr(importlib.import_module("dgfreq.datasets.download"), "download", download)
    assert "No source gave VLCS" in call("download", f"--data_dir={tmp_path}", status=1)
    assert tried == ["VLCS", "PACS", "OfficeHome", "TerraIncognita", "DomainNet"]

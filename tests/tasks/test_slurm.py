"""Against a real one-node SLURM with two fake GPUs, which the fixture starts on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter

import pytest
from helpers import ROOT, TINY, assert_same_run, cli, lacking, run_folders, sweep_status, wait_for

pytestmark = pytest.mark.slow
PLAIN = ("launch", *TINY, "--algorithms", "Gated", "--n_trials", 1)
GATED = (*PLAIN, "--plugin", ROOT / "tests" / "fake_gpu.py")
SLURM = ("--command_launcher", "slurm", "--cpus", 1)


@pytest.fixture(scope="module", autouse=True)
def cluster():
    if not os.environ.get("DGFREQ_TEST_SLURM"):
        lacking("slurm", "needs root on Debian, and DGFREQ_TEST_SLURM=1 to install and start SLURM")
    script, folder = ROOT / "tests" / "local-slurm", tempfile.mkdtemp(prefix="slurm", dir="/tmp")
    limits = "MaxArraySize=3\nMaxJobCount=40\nMinJobAge=5\n"
    limits += "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\n"
    limits += "PartitionName=urgent Nodes=node0 PriorityTier=9 State=UP\n"
    limits += "PartitionName=short Nodes=node0 MaxTime=10 MaxMemPerNode=2048 State=UP\n"
    limits += "PartitionName=closed Nodes=node0 State=DOWN"
    subprocess.run(
        [script, "start", folder], check=True, env=os.environ | {"LOCAL_SLURM_CONF": limits}
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        yield
    subprocess.run([script, "stop", folder], check=True)
    shutil.rmtree(folder)


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()


def jobs():
    return slurm("squeue", "-h", "-r", "-o", "%i")


def drain():
    wait_for(lambda: not jobs(), 240)


def counts(sweep):
    return {state: n for state, n in sweep_status(sweep)["counts"].items() if n}


def test_more_than_max_array_size_from_inside_an_allocation(tmp_path, gate):
    sweep = tmp_path / "my sweep; $HOME"
    inherited = {
        "SLURM_JOB_ID": "77",
        "SLURM_NTASKS": "9",
        "SLURM_MEM_PER_NODE": "1",
        "SBATCH_TIMELIMIT": "1",
        "SBATCH_PARTITION": "gpu",
        "SQUEUE_STATES": "S",
    }
    flags = (
        *GATED,
        *SLURM,
        *"--n_trials 7 --test_envs 0 --max_parallel 2 --output_dir".split(),
        sweep,
    )
    text = cli("sweep", *flags, env=os.environ | inherited).stdout
    assert text.count("Submitted job") == 3
    assert "SBATCH_PARTITION=gpu from the environment applies" in text
    assert set(slurm("squeue", "-h", "-o", "%l")) == {"4:00:00"}
    assert "0 to do" in cli("sweep", *flags, env=os.environ | inherited).stdout
    drain()
    assert counts(sweep) == {"done": 7}
    seen = Counter((gate / "starts").read_text().split())
    assert (seen.total(), set(seen)) == (7, {"0", "1"})


def test_packed_runs_share_gpus_and_survive_a_neighbours_death(tmp_path, gate):
    flags = (
        *"--algorithms Gated Faulty --hparams".split(),
        {"fault": "kill"},
        *"--gpus 2 --runs_per_gpu 2 --runs_per_task 6".split(),
    )
    cli("sweep", *GATED, *SLURM, *flags, "--output_dir", tmp_path / "s")
    assert len(jobs()) == 1
    drain()
    assert counts(tmp_path / "s") == {"done": 3, "failed": 3}
    assert Counter((gate / "starts").read_text().split()) == {"0": 2, "1": 1}


def test_every_disturbance_ends_as_the_undisturbed_run(tmp_path, gate):
    flags = (
        *GATED,
        *SLURM,
        *"--test_envs 0 --steps 150 --checkpoint_freq 50 --save_interval".split(),
        0.2,
        *("--hparams", {"batch_size": 2}),
        "--output_dir",
    )
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    cli("sweep", *flags, whole)
    drain()
    (gate / "closed").touch()
    seen = set()

    def next_worker():
        (path,) = wait_for(lambda: set(gate.glob("pid*")) - seen, 180)
        seen.add(path)
        return int(path.name[3:])

    def hurry(job):  # A requeued job would wait before it may start again.
        wait_for(lambda: slurm("squeue", "-h", "-j", job, "-o", "%T") == ["PENDING"])
        time.sleep(1.1)  # slurmd refuses a start in the same second as the job's last end.
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now")

    cli("sweep", *flags, cut)
    (job,) = jobs()
    next_worker()
    for disturb in (
        ("scancel", "--signal=USR2", job),
        ("scontrol", "requeue", job),
        ("srun", "--partition=urgent", "--gres=gpu:2", "true"),
    ):
        slurm(*disturb)
        hurry(job)
        worker = next_worker()
    for kill in (False, True):
        if kill:
            for pid in (int(slurm("ps", "-o", "ppid=", "-p", str(worker))[0]), worker):
                os.kill(pid, signal.SIGKILL)
        else:
            slurm("scancel", job)
        drain()
        assert counts(cut) == {"stopped": 1}
        cli("sweep", *flags, cut)
        worker = next_worker()
    (gate / "closed").unlink()
    drain()
    assert_same_run(*run_folders(whole), *run_folders(cut))
    assert len((gate / "starts").read_text().splitlines()) == 2


def test_a_real_time_limit_and_the_requeue_cap(tmp_path, gate):
    (gate / "closed").touch()
    cli(
        "sweep",
        *GATED,
        *SLURM,
        *"--test_envs 0 --steps 9999 --timeout_min 1 --max_requeues 0 --output_dir".split(),
        tmp_path / "s",
    )
    drain()
    assert "requeued 0 times" in sweep_status(tmp_path / "s")["failures"][0]["cause"]


def test_cancel_touches_only_this_sweep_and_a_failed_squeue_means_unknown(tmp_path, gate):
    (profile := tmp_path / "held.toml").write_text("[sbatch]\nhold = true")
    flags = (*GATED, "--profile", profile, "--output_dir")
    for name in "ab":
        cli("sweep", *flags, tmp_path / name)
    shutil.copytree(tmp_path / "b", tmp_path / "copy")
    (broken := tmp_path / "squeue").write_text("#!/bin/sh\necho Socket timed out >&2; exit 1")
    broken.chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert "3 unknown" in cli("sweep", "status", "--output_dir", tmp_path / "a", env=env).stdout
    for refused in (
        (*flags, tmp_path / "a"),
        ("delete_incomplete", "--output_dir", tmp_path / "a"),
    ):
        assert "Cannot tell" in cli("sweep", *refused, env=env, status=1).stderr
    for name in ("a", "copy"):
        cli("sweep", "cancel", "--output_dir", tmp_path / name)
    assert (counts(tmp_path / "a"), counts(tmp_path / "b")) == ({"stopped": 3}, {"queued": 3})
    cli("sweep", "cancel", *flags[1:], tmp_path / "b", "--test_envs", 1)
    assert counts(tmp_path / "b") == {"queued": 2, "stopped": 1}
    cli("sweep", "cancel", "--output_dir", tmp_path / "b")
    assert not jobs()


@pytest.mark.parametrize("limit", ["submit", "count"])
def test_limits_are_reported_and_a_second_launch_adds_the_rest(tmp_path, gate, limit):
    (profile := tmp_path / "held.toml").write_text("[sbatch]\nhold = true")
    # Submit limits need accounting, so a wrapper refuses as SLURM would beyond four jobs.
    (wrapper := tmp_path / "sbatch").write_text(
        '#!/bin/sh\n[ -f "$1" ] || exit 0\n'
        'n=$(sed -n "s/.*--array=0-\\([0-9]*\\).*/\\1/p" -- "$1" 2>/dev/null)\n'
        "if [ $(($(squeue -h -r | wc -l) + ${n:-0})) -ge 4 ]; then\n"
        "echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1; fi\n"
        f'exec {shutil.which("sbatch")} "$@"'
    )
    wrapper.chmod(0o755)
    env = os.environ | ({"PATH": f"{tmp_path}:{os.environ['PATH']}"} if limit == "submit" else {})
    flags = (
        *GATED,
        "--n_trials",
        2 if limit == "submit" else 15,
        "--profile",
        profile,
        "--output_dir",
        tmp_path / "s",
    )
    message = cli("sweep", *flags, env=env, status=1).stderr
    taken = len(jobs())
    assert f"SLURM took {taken} runs" in message
    assert counts(tmp_path / "s")["queued"] == taken
    if limit == "submit":
        cli("sweep", *flags)
        assert (taken, len(jobs())) == (4, 6)
    cli("sweep", "cancel", "--output_dir", tmp_path / "s")
    wait_for(lambda: len(slurm("squeue", "-h", "-r", "-t", "all", "-o", "%i")) < 20)


def test_a_job_that_cannot_work_fails_with_its_cause(tmp_path, gate, call):
    flags = ("sweep", *PLAIN, *SLURM, "--test_envs", 0, "--output_dir")
    call(*flags, tmp_path / "gpu")
    call(*flags, tmp_path / "setup", "--setup", "source 'no such env' # mine", "--setup", "true")
    call(*flags, tmp_path / "exit", "--setup", "echo No licence; exit 3")
    call(*flags, tmp_path / "python", "--setup", "set -e", "--setup", "export PYTHONHOME=/none")
    drain()
    for name, words in {
        "gpu": ("cannot use the GPU", "--device cpu"),
        "setup": ("`source 'no such env' # mine` failed with status 1", "No such file"),
        "exit": ("failed with status 3", "No licence"),
        "python": ("Starting dgfreq in the job failed",),
    }.items():
        text = call("sweep", "status", "--output_dir", tmp_path / name)
        assert all(word in text for word in ("1 failed", *words)), text
        assert os.path.isfile(text.split()[-1])
    assert not (gate / "starts").exists()


def test_a_job_that_sbatch_took_before_it_timed_out_runs(tmp_path, gate, call, monkeypatch):
    (wrapper := tmp_path / "sbatch").write_text(
        f'#!/bin/sh\n{shutil.which("sbatch")} "$@" >/dev/null; [ "$1" = --version ] && exit\n'
        "echo 'sbatch: error: Batch job submission failed: Socket timed out' >&2; exit 1"
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (profile := tmp_path / "p.toml").write_text('[sbatch]\nmem = 0\nA = "lab"\nH = true')
    flags = ("--test_envs", 0, "--profile", profile, "--device", "cpu", "--output_dir")
    assert "Submitted job" in call("sweep", *PLAIN, *flags, tmp_path / "s")
    assert slurm("squeue", "-h", "-o", "%a %m %b") == ["lab", "0", "N/A"]
    assert "(JobHeldUser)" in call("sweep", "status", "--output_dir", tmp_path / "s")
    slurm("scontrol", "release", *jobs())
    drain()
    assert counts(tmp_path / "s") == {"done": 1}


def test_what_would_fail_silently_or_never_start_is_refused(tmp_path, gate, call, monkeypatch):
    (profile := tmp_path / "p.toml").write_text("[sbatch]\nt = 5")
    launch = ("sweep", *PLAIN, *SLURM, "--output_dir", tmp_path / "s")
    for flags, message in (
        (("--output_dir", tmp_path / "100%"), "cannot write logs"),
        (("--profile", profile), "timeout_min"),
        (("--partition", "nowhere"), "nvalid partition"),
        (("--partition", "a\nrm x"), "partition"),
        (("--gpus", 3, "--dry_run"), "node configuration is not available"),
        (("--partition", "short", "--dry_run"), "Give --timeout_min 10"),
        (("--partition", "short", "--timeout_min", 10, "--mem_gb", 3), "never start"),
    ):
        assert message in call(*launch, *flags, status=1)
        assert not jobs()
    assert "(PartitionDown)" in call(*launch, "--partition", "closed")
    call("sweep", "cancel", "--output_dir", tmp_path / "s")
    monkeypatch.setenv("PATH", "")
    assert "Cannot run sbatch" in call(*launch, "--output_dir", tmp_path / "new", status=1)


def test_diagnostics_go_through_the_same_launcher(tmp_path):
    cli("train", "--steps", 2, "--hparams", {"image_size": 16}, "--output_dir", tmp_path)
    flags = ("bands", "reliance", "--input_dir", tmp_path, "--max_images", 20, "--device", "cpu")
    assert "Submitted job" in cli("analyze", *flags, *SLURM).stdout
    assert len((tmp_path / "analysis" / "bands.csv").read_text().splitlines()) == 1 + 4 * 12

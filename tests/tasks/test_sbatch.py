"""What a profile means to SLURM, without a cluster."""

import os

import pytest
from helpers import TINY

from dgfreq.spec import Site
from dgfreq.tasks import job, sbatch
from dgfreq.tasks.config import Launcher
from dgfreq.tasks.slots import make_slots
from dgfreq.tasks.slurm import batch_text
from dgfreq.tasks.work import Work, new_submission

ONE = (*TINY, "--n_trials", 1, "--test_envs", 0)


@pytest.mark.parametrize(
    ("table", "flags", "wanted", "unwanted"),
    [
        ('A = "lab"\nmem = 0', ("--mem_gb", 8), ("account=lab", "mem=0"), "8G"),
        ('"-C" = "a|b"\nnice = 0\nexclusive = false', (), ("constraint='a|b'", "nice=0"), "excl"),
        ("G = 2\nc = 6", (), ("gpus=2", "cpus-per-task=6"), "gpu:1|task=4"),
        ('gres = "tmp:9G"', (), ("gres=gpu:1,tmp:9G",), "--gpus"),
        ("cpus-per-gpu = 6", (), ("cpus-per-gpu=6", "gres=gpu:1"), "cpus-per-task"),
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


@pytest.mark.parametrize(
    ("table", "wanted", "unwanted"),
    [
        ({"c": False, "gres": False}, ("nodes=1", "ntasks=1"), "--cpus-per|--gres"),
        ({"t": False, "N": False, "n": False}, ("requeue",), "--time|--nodes|--ntasks|--wckey"),
        ({"mem-per-cpu": False, "G": False}, ("mem=8G", "gres=gpu:1"), "--mem-per"),
        ({"mem-per-gpu": "9G"}, ("mem-per-gpu=9G", "time=240"), "--mem="),
        ({"tres-per-task": "cpu=2,gres/gpu=1"}, ("signal=USR2@120",), "--cpus-per|--gres"),
    ],
)
def test_a_default_can_be_left_out_or_replaced(tmp_path, table, wanted, unwanted):
    sbatch.check(launcher := Launcher("slurm", mem_gb=8, sbatch=table))
    script = batch_text(new_submission(tmp_path, [["a"]], launcher))
    assert all(f"#SBATCH --{option}\n" in script for option in wanted)
    assert not any(word in script for word in ("False", *unwanted.split("|")))


def test_two_options_that_exclude_each_other_are_refused(call, tmp_path):
    (profile := tmp_path / "p.toml").write_text("[sbatch]\nc = 2\ncpus-per-gpu = 6")
    flags = "--algorithms", "ERM", "--profile", profile, "--dry_run", "--output_dir", tmp_path
    assert "cpus-per-gpu and cpus-per-task" in call("sweep", "launch", *ONE, *flags, status=1)


@pytest.mark.parametrize(("table", "threads"), [({"cpus-per-gpu": 3}, 3), ({"c": False}, 4)])
def test_a_job_without_cpus_per_task_shares_out_its_cores(monkeypatch, table, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS")
    slots = make_slots(Work("", {}, Site()), Launcher("slurm", sbatch=table), ["0", "1"], 9)
    assert [slot.threads for slot in slots] == [threads] * 2


def test_the_installed_submitit_writes_an_array_as_its_logs_are_sought(tmp_path):
    """This is what to run before the bound on submitit is raised."""
    submission = new_submission(tmp_path, [["a"], ["b"], ["c"]], Launcher("slurm", 2))
    script, submission.job_id = batch_text(submission, after=["5", "6"]), "%A"
    log = str(submission.job_log(1)).replace("%A_1", "%A_%a")
    for option in ("array=0-2%2", "dependency=afterany:5:6", f"output={log}", "open-mode=append"):
        assert f"#SBATCH --{option}\n" in script
    assert script.split("\nsrun ")[1].count(job.command(submission)) == 1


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
    grep -sx "$name" "${0%/*}/sbatch.$cluster" | sed 's|$| N/A 7 PENDING '"${REASON:-Priority}|";;
scancel-*) : >"${0%/*}/sbatch.$cluster";;
esac
"""


@pytest.fixture
def clusters(tmp_path, monkeypatch):
    for name in ("sbatch", "squeue", "scancel", "scontrol"):
        (tmp_path / name).write_text(CLUSTERS)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")


@pytest.mark.parametrize(
    ("reason", "partition", "stays"),
    [
        ("InvalidAccount", "a", True),
        ("MaxMemPerLimit", "a,b", True),
        ("MaxMemPerLimit", "a", False),
    ],
)
@pytest.mark.slow
def test_only_jobs_that_can_never_start_are_cancelled(
    call, clusters, tmp_path, monkeypatch, reason, partition, stays
):
    monkeypatch.setenv("REASON", reason)
    flags = "--algorithms", "ERM", "--command_launcher", "slurm", "--partition", partition
    call("sweep", "launch", *ONE, *flags, "--output_dir", tmp_path / "s", status=int(not stays))
    assert bool((tmp_path / "sbatch.home").read_text()) == stays


@pytest.mark.parametrize("way", ["clusters", "M", "SLURM_CLUSTERS", "SBATCH_CLUSTERS"])
@pytest.mark.slow
def test_jobs_are_sought_on_their_own_cluster(call, counts, clusters, tmp_path, monkeypatch, way):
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

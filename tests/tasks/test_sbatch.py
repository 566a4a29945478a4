"""What a profile means to SLURM, without a cluster."""

import os

import pytest
from helpers import PLUGIN, TINY

ONE = (*TINY, "--n_trials", 1, "--test_envs", 0)
TRAIN = ("train", "--plugin", PLUGIN, "--dataset", "Tiny")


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

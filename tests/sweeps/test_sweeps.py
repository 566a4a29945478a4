import json
import os
import pty
import re
import signal
import subprocess

import pytest
from helpers import ROOT, TINY, assert_same_run, cli, command, run_folders, sweep_status, wait_for

from dgfreq.errors import UserError
from dgfreq.registry import load_plugins
from dgfreq.spec import Site
from dgfreq.sweeps.config import Sweep
from dgfreq.sweeps.plan import describe, plan
from dgfreq.sweeps.request import requests_from
from dgfreq.tasks.config import Launcher, convert, read_toml
from dgfreq.tasks.slots import make_slots
from dgfreq.tasks.work import Work
from dgfreq.training.settings import Settings

GATED = ("launch", *TINY, "--algorithms", "Gated", "--n_trials", 1)


def starts(gate):
    return len((gate / "starts").read_text().splitlines())


def test_the_plan_shows_both_counts():
    runs = list(plan(Sweep(["PACS"], ["ERM"]), Site()))
    assert "600 runs" in describe(runs)
    assert "240 hold out one domain" in describe(runs)
    assert len(plan(Sweep(["PACS", "CIFAR10"], ["ERM"], "paper"), Site())) == 12 + 3


def test_grids_variants_and_flags():
    sweep = Sweep(
        ["PACS"], ["ERM", "PhaMa"], "paper", n_trials=1, test_envs=[0],
        hparams={"lr": 0.1, "mix_eta": 0.5, "ERM": {"lr": 0.2}},
        grid={"phama_beta": [0.1, 1.0]},
        variants={"PhaMa": [{}, {"phama_teacher": False}]},
    )  # fmt: skip
    rows = [spec.hparams for spec in plan(sweep, Site())]
    assert (rows[0], len(rows)) == ({"lr": 0.2}, 5)
    assert rows[-1] == {"lr": 0.1, "mix_eta": 0.5, "phama_beta": 1, "phama_teacher": False}
    flagged = plan(sweep.overridden(sweep.hparams, {"lr": 0.3, "phama_beta": 2}), Site())
    assert [(s.hparams["lr"], s.hparams.get("phama_beta")) for s in flagged] == [
        (0.3, None),
        (0.3, 2),
        (0.3, 2),
    ]


def test_naming_some_of_a_files_algorithms_keeps_their_runs(tmp_path):
    text = 'datasets = ["MiniDigits"]\nalgorithms = ["ERM", "PhaMa"]\n[hparams]\nramp_epochs = 1\n'
    (file := tmp_path / "sweep.toml").write_text(text + "lr = 0.1\n[grid]\nmix_eta = [0.1, 1]")
    requests = (requests_from(tmp_path, Site(), file, f)[0] for f in ({}, {"algorithms": ["ERM"]}))
    whole, part = (request.runs(request.sweep()) for request in requests)
    assert part == [spec for spec in whole if spec.algorithm == "ERM"]


def test_an_absurd_sweep_is_refused_at_once():
    with pytest.raises(UserError, match="1,000,000"):
        plan(Sweep(["PACS"], ["ERM"], n_trials=10**9), Site())


@pytest.mark.parametrize("path", sorted((ROOT / "sweeps").rglob("*.toml")), ids=lambda p: p.stem)
@pytest.mark.slow
def test_shipped_files_are_valid(path, tmp_path):
    if path.parent.name == "profiles":
        flags, no_slurm = ("launch", "--profile", path, "--dry_run"), os.environ | {"PATH": ""}
        assert "#SBATCH --partition" in cli("sweep", *flags, cwd=tmp_path, env=no_slurm).stdout
        assert not list(tmp_path.iterdir())
        return
    for name in "abc":
        (tmp_path / name / "class").mkdir(parents=True)
        (tmp_path / name / "class" / "0.png").touch()
    site = requests_from(tmp_path, Site(str(tmp_path)), path, {})[0].site
    load_plugins(site.plugins)
    runs = plan(convert(read_toml(path), Sweep, path), site)
    assert [Settings.of(spec, site) for spec in runs if spec.searched or not spec.hparams_seed]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("datasets = ['MiniDigits']\nn_trails = 2", "Did you mean 'n_trials'"),
        ("datasets = 'MiniDigits'", "Expected `array`"),
        ("datasets = [", "not valid TOML"),
        ("datasets = ['MiniDigits']\n[hparams]\nphama_bta = 1", "phama_bta"),
        ("datasets = ['MiniDigits']\n[grid.Phama]\nlr = [1]", "Did you mean 'PhaMa'"),
    ],
)
@pytest.mark.slow
def test_a_bad_file_is_refused_before_anything_starts(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    assert message in cli("sweep", "launch", "s.toml", status=1, cwd=tmp_path).stderr
    assert not list(tmp_path.glob("sweep_output/*"))


@pytest.mark.slow
def test_the_demo_ends_in_intervals_the_reliance_on_phase_and_a_next_command(tmp_path):
    assert "Plan: 24 runs" in cli("sweep", "launch", "--dry_run", cwd=tmp_path).stdout
    text = cli("sweep", "launch", "--steps", 21, "--test_envs", 1, cwd=tmp_path).stdout
    assert re.search(r"^PhaMa .* 3 +1 +[+-]\d+\.\d \[", text, re.M)
    assert "backbone=convnet32" in text
    for output in (text, cli("sweep", "launch", cwd=tmp_path).stdout):
        assert "Phase reliance. " in output
        assert "python -m dgfreq.analyze report --input_dir sweep_output" in output


@pytest.mark.slow
@pytest.mark.parametrize("first", [(), ("--datasets", "MiniDigits", "--n_hparams", 1)])
def test_a_demo_folder_keeps_the_settings_that_it_began_with(call, tmp_path, first):
    """With a named dataset, the run is what the demo of earlier releases trained."""
    flags = "sweep launch --algorithms ERM --steps 1 --n_trials 1 --test_envs 0".split()
    flags += "--single_test_envs", "--skip_confirmation", "--output_dir", tmp_path
    call(*flags, *first)
    assert "1 done, 0 queued or running, 0 diverged, 0 to do" in call(*flags, "--dry_run")


@pytest.mark.slow
def test_launching_again_adds_only_what_is_missing(tmp_path, gate):
    first, moved = tmp_path / "first", tmp_path / "moved here"
    shells = [
        subprocess.Popen(command("sweep", *GATED, "--output_dir", first), stdin=subprocess.DEVNULL)
        for _ in range(2)
    ]
    assert [shell.wait() for shell in shells] == [0, 0]
    assert starts(gate) == 3
    first.rename(moved)
    assert (
        "3 done, 0 queued or running, 0 diverged, 3 to do"
        in cli("sweep", *GATED, "--n_trials", 2, "--output_dir", moved).stdout
    )
    assert (starts(gate), sweep_status(moved)["counts"]["done"]) == (6, 6)


@pytest.mark.slow
def test_ctrl_c_cancel_and_delete_incomplete(tmp_path, gate):
    flags = (*GATED, "--steps", 60, "--checkpoint_freq", 30, "--hparams", {"batch_size": 2})
    flags += ("--max_parallel", 2, "--output_dir")
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    cli("sweep", *flags, whole)
    (gate / "closed").touch()
    for way in ("ctrl-c", "cancel", "kill"):
        for path in gate.glob("pid*"):
            path.unlink()
        shell = subprocess.Popen(
            command("sweep", *flags, cut), stdin=subprocess.DEVNULL, start_new_session=True
        )
        wait_for(lambda: len(list(gate.glob("pid*"))) == 2)
        if way == "ctrl-c":
            os.killpg(shell.pid, signal.SIGINT)
        elif way == "cancel":
            report = sweep_status(cut)
            assert (report["counts"]["running"], report["counts"]["queued"]) == (2, 1)
            assert 0 < report["progress"] < 0.25 and report["seconds_left"] is None
            assert "Deleted 0" in cli("sweep", "delete_incomplete", "--output_dir", cut).stdout
            cli("sweep", "cancel", "--output_dir", cut)
        else:
            shell.kill()
        assert shell.wait() == (-9 if way == "kill" else 130)
        wait_for(lambda: sweep_status(cut)["counts"]["stopped"] == 3)
    (gate / "closed").unlink()
    cli("sweep", *flags, cut)
    for pair in zip(run_folders(whole), run_folders(cut), strict=True):
        assert_same_run(*pair)
    assert starts(gate) == 6


@pytest.mark.slow
def test_failures_are_retried_grouped_and_isolated(tmp_path, gate):
    (file := tmp_path / "s.toml").write_text("[grid]\nfault = ['raise', 'kill', 'nan']")
    flags = (
        "launch",
        file,
        *TINY,
        *"--algorithms ERM Faulty --n_trials 2 --test_envs 0 --retries 1 --output_dir".split(),
        tmp_path / "s",
    )
    errors = cli("sweep", *flags, status=1).stderr
    assert all(
        words in errors
        for words in ("2 failed: RuntimeError: planted fault", "2 failed: Killed", "2 diverged")
    )
    attempts = [json.loads(p.read_text()) for p in tmp_path.glob("s/*/failure.json")]
    assert {(f["kind"], f["attempts"]) for f in attempts} == {("crash", 2), ("diverged", 1)}
    logs = [log for group in sweep_status(tmp_path / "s")["failures"] for log in group["logs"]]
    assert len(logs) == 6 and all(map(os.path.exists, logs))
    assert (
        "Deleted 4"
        in cli(
            "sweep", "delete_incomplete", "--skip_confirmation", "--output_dir", tmp_path / "s"
        ).stdout
    )
    (gate / "mended").touch()
    assert "2 diverged" in cli("sweep", *flags, status=1).stdout
    assert sweep_status(tmp_path / "s")["counts"]["done"] == 6


@pytest.mark.slow
def test_other_data_does_not_pass_as_done(tmp_path, unpack):
    flags = (
        *"launch --datasets Folder --algorithms ERM --protocol paper --test_envs 0".split(),
        *"--n_trials 1 --steps 1".split(),
    )
    flags += ("--hparams", {"image_size": 16}, "--output_dir", tmp_path, "--data_dir")
    cli("sweep", *flags, unpack("pacs_sample") / "PACS")
    assert "other Folder data" in cli("sweep", *flags, unpack("digits") / "digits", status=1).stderr


@pytest.mark.slow
def test_a_terminal_is_asked_first(tmp_path, gate):
    ours, theirs = pty.openpty()
    os.write(ours, b"n\n")
    result = subprocess.run(
        command("sweep", *GATED, "--output_dir", tmp_path / "s"),
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
    )
    assert (result.returncode, run_folders(tmp_path / "s")) == (1, [])
    assert b"Launch 3 runs? [y/N]" in os.read(ours, 4096)


def test_slots_spread_over_the_visible_gpus():
    work = Work("", {}, Site())
    slots = make_slots(work, Launcher(runs_per_gpu=2), ["4", "7"], tasks=9)
    assert [slot.gpu for slot in slots] == ["4", "7", "4", "7"]
    assert len(make_slots(work, Launcher(max_parallel=3), [], tasks=9)) == 3

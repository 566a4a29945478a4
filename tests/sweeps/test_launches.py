"""A launch works, or says why not and how to go on."""

import io
import json
import os
import sys
from collections import Counter

import pytest
import torch
from helpers import PLUGIN, TINY, cli, results, run_folders

from dgfreq.runs.collect import collect
from dgfreq.training import hardware

ONE = (*TINY, "--n_trials", 1, "--test_envs", 0)
TRAIN = ("train", "--plugin", PLUGIN, "--dataset", "Tiny")


def stop_at_step_3(call, gate, *words):
    """Run a command whose `Gated` runs are all told to stop as they reach step 3."""
    (gate / "stop").touch()
    call(*words, status=1)
    (gate / "stop").unlink()


@pytest.mark.slow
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
    return Counter(run.state for run in found.runs)


def overwrite_the_middle(data):
    middle = len(data) // 2
    return data[:middle] + b"x" * 999 + data[middle + 999 :]


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_a_launch_that_names_no_dataset_takes_domainbeds_in_its_data_dir(call, unpack, tmp_path):
    flags = ("--data_dir", unpack("pacs_sample"), "--output_dir", tmp_path / "s")
    # The sample is refused as it is not the whole of PACS, which shows that it was chosen.
    assert "PACS" in call("sweep", "launch", *flags, "--command_launcher", "dummy", status=1)
    flags = ("--data_dir", tmp_path, "--output_dir", tmp_path / "s")
    assert "Name the --datasets" in call("sweep", "launch", *flags, status=1)

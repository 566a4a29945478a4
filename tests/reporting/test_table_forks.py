"""Sweeps as DomainBed's users and its forks leave them."""

import json
import shutil

import pytest
from made_up_runs import cells, column, write_run

from dgfreq.analysis.subjects import find_models

FULL = (0, 2500, 5000)


@pytest.fixture
def real(unpack, tmp_path):
    """A copy of DomainBed's own sweep, and the texts of its table."""
    sweep = shutil.copytree(unpack("domainbed_sweep") / "domainbed_sweep", tmp_path / "a" / "b")
    return sweep, [cell.text for cell in cells(sweep).values()]


def rewrite(sweep, change):
    for file in sweep.glob("*/results.jsonl"):
        records = [json.loads(line) for line in file.read_text().splitlines()]
        for record in records:
            change(record)
        file.write_text("".join(json.dumps(record) + "\n" for record in records))


def test_a_sweep_further_down_and_without_done_files_is_read(real, tmp_path):
    sweep, expected = real
    for marker in sweep.glob("*/done"):
        marker.unlink()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    (tmp_path / "a" / "other").mkdir()
    (tmp_path / "a" / "other" / "run.json").write_text("[]")
    assert [cell.text for cell in cells(tmp_path).values()] == expected


def test_runs_below_another_run_are_read(tmp_path):
    write_run(write_run(tmp_path, [0]) / "more", [1])
    assert cells(tmp_path)["ERM", "Avg (A, C)"].mean == 80


def test_what_a_fork_adds_to_its_records_changes_nothing(real):
    def add(record):
        args = record["args"]
        record |= {"val_acc": [1], "device": 0, "protocol": 3, "split": {}, "loss": [0.1, 0.2]}
        record["hparams"] |= {"test_envs": args["test_envs"], "save_dir": args["output_dir"]}
        record["extra"] = [float("nan"), float("-inf")]
        args |= {"gpu": args["seed"] % 4, "precision": 16, "hparams": {}}

    sweep, expected = real
    rewrite(sweep, add)
    assert [cell.text for cell in cells(sweep).values()] == expected


@pytest.mark.parametrize("where", ["hparams", "args"])
def test_two_searches_that_differ_in_one_recorded_setting_are_two_rows(real, where):
    sweep, _ = real
    expected = cells(sweep)["ERM", "C"].mean
    other = shutil.copytree(sweep, sweep.with_name("other"))
    rewrite(sweep, lambda record: record[where].update(width=16))
    rewrite(other, lambda record: (record[where].update(width=64), record.update(env0_in_acc=0.5)))
    found = cells(sweep.parent)
    assert (found["ERM (width=16)", "C"].mean, found["ERM (width=64)", "C"].mean) == (expected, 50)
    assert column(found, "Draws") == {"ERM (width=16)": "2", "ERM (width=64)": "2"}


def test_trials_with_other_settings_never_share_a_cell(tmp_path):
    for trial, width in enumerate((16, 64)):
        write_run(tmp_path, args={"trial_seed": trial}, hparams={"width": width})
    assert list(column(cells(tmp_path), "A")) == ["ERM (width=16)", "ERM (width=64)"]


def test_a_setting_that_follows_the_target_stays_in_one_row_and_is_named(tmp_path):
    for env in range(4):
        write_run(tmp_path, [env], hparams={"weight": env % 2})
    cell = cells(tmp_path)["ERM", "Avg"]
    assert cell.mean == 80
    assert "weight=by target" in cell.setting


def test_the_default_length_may_be_spelled_out(tmp_path):
    for trial, steps in enumerate((None, 5001)):
        write_run(tmp_path, args={"trial_seed": trial, "steps": steps}, evaluated=FULL)
    assert column(cells(tmp_path), "Seeds") == {"ERM": "2"}


@pytest.mark.parametrize(
    ("evaluated", "steps", "sibling", "finished"),
    [
        (FULL, None, None, True),
        ((0, 2500), None, None, False),
        ((0, 300, 600, 700), None, None, True),
        ((0, 100, 200), 201, None, True),
        (FULL, 15001, None, False),
        (FULL, None, (0, 5000, 15000), False),
        ((0, 3400, 6800), None, None, False),
    ],
)
def test_without_done_a_run_counts_if_it_reached_its_end(
    tmp_path, evaluated, steps, sibling, finished
):
    write_run(tmp_path, args={"steps": steps}, evaluated=evaluated, done=False)
    if sibling:
        write_run(tmp_path, args={"algorithm": "DANN"}, evaluated=sibling)
    assert (
        "80.0" in [cell.text for cell in cells(tmp_path).values() if cell.algorithm == "ERM"]
    ) == finished


def test_only_what_the_records_say_of_the_network_is_stated(call, tmp_path):
    write_run(tmp_path, hparams={"resnet18": False, "model_type": "ViT-S"})
    write_run(tmp_path, args={"algorithm": "DANN"}, hparams={"resnet18": False})
    text = call("leaderboard", "--input_dir", tmp_path)
    assert "ERM (model_type=ViT-S)" in text
    assert [word for word in ("resnet", "backbone", "fp32", "vs ERM") if word in text] == []


def test_commands_that_shared_a_folder_are_all_read(tmp_path):
    parts = [
        write_run(tmp_path / "parts", [0], 0.5, evaluated=FULL),
        write_run(tmp_path / "parts", [1], 0.6, evaluated=FULL),
        write_run(tmp_path / "parts", [1], 0.9, evaluated=FULL[:2]),
    ]
    folder = write_run(tmp_path / "sweep")
    (folder / "results.jsonl").write_text("".join((p / "results.jsonl").read_text() for p in parts))
    found = cells(folder)
    assert [found["ERM", name].text for name in "AC"] == ["50.0", "60.0"]
    # The folder's checkpoint is that of the later command.
    assert [model.columns["target"] for model in find_models([folder], None, True, False)] == ["C"]


def test_files_that_cannot_be_read_are_named_once(call, tmp_path):
    write_run(tmp_path)
    for _ in range(44):
        write_run(tmp_path / "swad", args={"test_envs": [[0], [1]], "real_test_envs": [0]})
        (write_run(tmp_path / "other") / "results.jsonl").write_text('{"accuracy": 1}\n')
    notes = json.loads(call("leaderboard", "--input_dir", tmp_path, "--format", "json"))["notes"]
    damaged, swad = (note for note in notes if "and 43 others" in note)
    assert "damaged" in damaged
    assert "SWAD's format" in swad
    assert len(notes) == 3


def test_records_that_log_only_their_source_and_target(tmp_path):
    for target in (1, 3):
        scores = {"env0_out_acc": 0.9, f"env{target}_in_acc": 0.7 + target / 100}
        write_run(tmp_path, [target], envs=0, args={"train_envs": [0]}, **scores)
    found = cells(tmp_path)
    assert [found["ERM", name].mean for name in "CS"] == pytest.approx([71, 73])

"""What a cell rests on is shown in every table and format."""

import csv
import html
import io
import json
import os
import re
import shutil

import pandas as pd
import pytest
from helpers import TINY, cli, run_folders, sweep_status
from made_up_runs import cells, column, write_ours

from dgfreq.analysis.subjects import find_models
from dgfreq.reporting import KINDS, dataframe
from dgfreq.reporting.diagnostics import INDICATORS

MEASURED = {"band_acc": {"low_4": 0.5}, "mce": 20.0, "corruption_acc": {"fog_1": 0.8}}
ONE_SOURCE = {"args": {"test_envs": [1, 2, 3]}}
# By the mark's name: its sign, and what one more run of the row has to be for the row to get it.
CAUSES = {
    "unfinished": ("*", {"stop": 100}),
    "diverged": ("!", {"loss": float("nan")}),
    "damaged": ("?", {"evaluated": (0, 100)}),
    "chance": ("~", {"accuracy": 0.14}),
    "unequal_search": ("#", {}),
    "resumed": ("@", {"resumed_from": ["Mine=old"]}),
    "vouched": ("=", {"vouched": True}),
    "partial_data": ("(a)", {"partial_data": True}),
    "some_new_kind": ("(a)", {"caveats": {"some_new_kind": "Something is odd."}}),
}


def sweep_with(folder, mark, **keys):
    keys |= MEASURED
    for algorithm, fixed in (("ERM", None), ("Mine", None), ("Mine", {"normalization": "half"})):
        write_ours(folder, algorithm, fixed=fixed, **keys)
        write_ours(folder, algorithm, trial=1, fixed=fixed, **keys)
    if mark == "unequal_search":
        write_ours(folder, "ERM", draw=1, **keys)
    else:
        write_ours(folder, "Mine", trial=2, **keys | CAUSES[mark][1])


def every_table(folder):
    """Asked for by name, since the table of datasets is otherwise left out for one dataset."""
    return pd.concat(dataframe(folder, rules=["training_domain"], kinds=[k]) for k in KINDS)


@pytest.mark.parametrize("mark", CAUSES)
def test_every_table_carries_every_mark(tmp_path, mark):
    sweep_with(tmp_path, mark)
    sweep_with(tmp_path, mark, **ONE_SOURCE)
    frame = every_table(tmp_path)
    own = frame["row"].isin(["Mine", "Mine - ERM", "Mine from A"])
    marked = frame[frame["flags"].str.contains(mark) & own]
    assert set(marked["table"]) == set(KINDS) - {"classes"}
    assert "vs ERM" in set(marked["column"])
    assert all(text.endswith(CAUSES[mark][0]) for text in marked["text"])
    if mark != "unequal_search":
        assert set(frame[frame["row"] == "ERM"]["flags"]) == {""}


def test_a_row_whose_runs_all_diverged_stays_in_every_table(tmp_path):
    for keys in ({}, ONE_SOURCE):
        for algorithm in ("ERM", "Mine"):
            write_ours(tmp_path, algorithm, **MEASURED | keys)
        write_ours(tmp_path, "Mine", fixed={"lr": 9}, stop=100, loss=float("inf"), **keys)
    frame = every_table(tmp_path)
    marked = frame[frame["row"].str.startswith("Mine (lr=9)") & (frame["flags"] == "diverged")]
    assert set(marked["table"]) == set(KINDS) - {"classes"}


@pytest.mark.parametrize("style", ["text", "markdown", "latex", "csv", "json", "html"])
def test_every_format_shows_and_explains_the_baselines_marks_once(capsys, tmp_path, style):
    from dgfreq.leaderboard import main

    write_ours(tmp_path, accuracy=0.5, caveats={"leak": "Nine images leak."})
    write_ours(tmp_path, trial=1, loss=float("nan"))
    write_ours(tmp_path, "Mine", accuracy=0.7)
    assert not main(["--input_dir", str(tmp_path), "--tables", "differences", "--format", style])
    output = capsys.readouterr()
    assert html.unescape(output.out).count("+20.0 (too few seeds) !(a)") == 3
    for note in ("Nine images leak.", "diverged: 1 of ERM."):
        # Each of the three LaTeX tables can be pasted alone, and so has its own notes.
        assert (output.out + output.err).count(note) == (3 if style == "latex" else 1)
    if style == "csv":
        assert next(csv.DictReader(io.StringIO(output.out)))["flags"] == "diverged leak"


def test_a_caveat_marks_only_the_targets_that_it_concerns(tmp_path):
    write_ours(tmp_path, env=0, caveats={"missing_classes": "The sources lack dogs."})
    write_ours(tmp_path, env=1, caveats={"leak": "Some leak."})
    write_ours(tmp_path, env=2)
    found = cells(tmp_path)
    assert [found["ERM", name].text for name in ("A", "C", "P", "Avg (A, C, P)")] == [
        *("80.0 (b)", "80.0 (a)", "80.0", "80.0 (a)(b)")
    ]


def test_classes_that_the_sources_lack_reach_the_table(call, unpack, tmp_path):
    for domain, classes in (("mnist", "01"), ("usps", "0123")):
        for name in classes:
            (folder := tmp_path / "data" / domain / name).mkdir(parents=True)
            for image in sorted((unpack("digits") / "digits" / domain / name).iterdir())[:10]:
                shutil.copy(image, folder)
    flags = "--dataset", "Folder", "--data_dir", tmp_path / "data", "--test_envs", 1, "--steps", 2
    hparams = {"backbone": "convnet", "image_size": 16, "batch_size": 4}
    call("train", *flags, "--hparams", hparams, "--output_dir", tmp_path / "run")
    assert "missing_classes" in cells(tmp_path / "run")["ERM", "usps"].flags
    assert "(a) The sources lack 2" in call("leaderboard", "--input_dir", tmp_path / "run")


def test_only_comparisons_between_unequal_searches_are_marked(tmp_path):
    for algorithm, draws in (("ERM", 2), ("Equal", 2), ("More", 3)):
        for draw in range(draws):
            write_ours(tmp_path, algorithm, draw=draw)
    found = cells(tmp_path)
    assert column(found, "Draws") == {"ERM": "2", "Equal": "2", "More": "3"}
    assert column(found, "A") == {"ERM": "80.0 #", "Equal": "80.0 #", "More": "80.0"}
    assert [found[row, "vs ERM"].flags for row in ("Equal", "More")] == ["", "unequal_search"]
    assert (found["More", "A"].draws_min, found["More", "A"].difference_flags) == (
        *(3, "unequal_search"),
    )
    # A draw that diverged was searched all the same.
    write_ours(tmp_path, draw=2, loss=float("nan"))
    assert cells(tmp_path)["More", "vs ERM"].flags == "diverged"


def test_a_search_that_was_split_by_precision_shows_it(tmp_path):
    for draw in range(4):
        write_ours(tmp_path, draw=draw, precision="fp32" if draw else "bf16")
    found = cells(tmp_path)
    assert column(found, "Draws") == {"ERM (precision=bf16)": "1", "ERM (precision=fp32)": "3"}
    cell = found["ERM (precision=bf16)", "A"]
    assert (cell.flags, cell.precision, cell.code) == ("unequal_search", "bf16", "ERM=revision 1")


def test_a_clean_table_has_no_notes(call, tmp_path):
    for algorithm in ("ERM", "Mine"):
        write_ours(tmp_path, algorithm)
    flags = "--input_dir", tmp_path, "--selection", "training_domain", "--format", "json"
    assert json.loads(call("leaderboard", *flags))["notes"] == []


@pytest.mark.slow
def test_status_and_the_leaderboard_agree_on_damage(call, tmp_path):
    flags = "--algorithms", "ERM", "--n_trials", 4, "--test_envs", 0, "--output_dir", tmp_path
    cli("sweep", "launch", *TINY, *flags, "--skip_confirmation")
    cut, gone, stopped, *_ = run_folders(tmp_path)
    (cut / "results.jsonl").write_bytes((cut / "results.jsonl").read_bytes()[:-50])
    (gone / "results.jsonl").unlink()
    (stopped / "done").rename(stopped / "resume.pt")
    assert sweep_status(tmp_path)["counts"]["damaged"] == 3
    text = call("leaderboard", "--input_dir", tmp_path)
    assert "? Left out as damaged: 3 of ERM. `dgfreq sweep launch" in text


@pytest.mark.parametrize("style", ["text", "html"])
@pytest.mark.slow
def test_an_ascii_locale(tmp_path, style):
    for trial in range(2):
        write_ours(tmp_path, "名", accuracy=0.6 + trial / 5, trial=trial)
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}
    flags = "--input_dir", tmp_path, "--format", style
    text = cli("leaderboard", *flags, env=os.environ | locale, encoding="utf-8").stdout
    assert re.search(r"\\u540d +70.0\+/-7.1" if style == "text" else "名.*>70.0 ± 7.1", text)


def write_indicators(sweep, value_of, without=None):
    """What `analyze indicators` would write for the sweep, with `value_of` a model's columns."""
    rows = [
        model.columns | dict.fromkeys(INDICATORS, value_of(model.columns)) | {"images": 9}
        for model in find_models([sweep], None, False, False)
    ]
    (sweep / "analysis").mkdir()
    with (sweep / "analysis" / "indicators.csv").open("w", newline="") as file:
        names = [name for name in rows[0] if name != without]
        writer = csv.DictWriter(file, names, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)


@pytest.mark.parametrize("without", [None, "run_digest"])
def test_each_model_shows_its_own_indicators(tmp_path, without):
    for name, accuracy in (("a", 0.5), ("b", 0.7)):
        for trial in range(3):
            score = accuracy + trial / 100
            write_ours(tmp_path / name, accuracy=score, trial=trial, dataset_fingerprint=name)
        write_indicators(tmp_path / name, lambda model: model["target_accuracy"], without)
    write_ours(tmp_path / "b", trial=3, dataset_fingerprint="b")
    frame = dataframe([tmp_path / "b", tmp_path / "a"], rules=["usual"], diagnostics=True)
    assert frame.query("column == 'Phase reliance'")["mean"].tolist() == pytest.approx([0.51, 0.71])
    assert frame.query("column == 'Analysed'")["text"].tolist() == ["3 of 3", "3 of 4"]
    frame = dataframe(tmp_path, rules=["usual"], diagnostics=tmp_path / "a" / "analysis")
    assert frame.query("column == 'Analysed'")["text"].tolist() == ["3 of 3", "0 of 4"]


def test_seeds_in_folders_of_one_name_are_separate_models(tmp_path):
    for trial in range(3):
        write_ours(tmp_path / "sweep" / f"seed{trial}", trial=trial)
    write_indicators(tmp_path / "sweep", lambda model: model["trial"])
    models = find_models([tmp_path], None, False, False)
    assert [model.columns["run"] for model in models] == [f"seed{n}/run0" for n in range(3)]
    moved = shutil.move(tmp_path / "sweep", tmp_path / "moved")
    (moved / "seed0").rename(moved / "other")
    assert cells(moved, diagnostics=True)["ERM", "Phase reliance"].text == "1.000 ± 0.471"

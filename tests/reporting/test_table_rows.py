"""Which runs share a row, what the row is called, and which columns it has."""

import json
import random
import shutil

import pytest
from helpers import TINY, records
from made_up_runs import cells, column, resolved_run, write_ours, write_run

from dgfreq.analysis.subjects import find_models
from dgfreq.reporting import dataframe
from dgfreq.runs.manifest import Manifest


def save_manifest(sweep, runs, **standing):
    (sweep / ".dgfreq").mkdir(exist_ok=True)
    Manifest(runs=runs, **standing).save(sweep)


def test_runs_that_stored_large_images_differently_never_share_a_cell(tmp_path):
    write_ours(tmp_path, accuracy=0.6, format_version=2, downscaled_images=9)
    write_ours(tmp_path, accuracy=0.7, trial=1, format_version=2)
    write_ours(tmp_path, accuracy=0.8, trial=2, downscaled_images=9, downscaling="decoded smaller")
    write_ours(tmp_path, accuracy=0.7, trial=3, downscaling="decoded smaller")
    assert {row: text[:4] for row, text in column(cells(tmp_path), "A").items()} == {
        "ERM (large images=9 resized)": "60.0",
        "ERM (large images=whole)": "70.0",
        "ERM (large images=9 decoded smaller)": "80.0",
    }


def test_spelling_does_not_split_a_row(tmp_path):
    write_ours(tmp_path, accuracy=0.6)
    write_ours(tmp_path, accuracy=0.8, trial=1, fixed={"normalization": "imagenet", "decay": 0})
    write_ours(tmp_path, accuracy=0.7, trial=2, resolved={"warmup_steps": 0})
    assert column(cells(tmp_path), "A") == {"ERM": "70.0 ± 4.7"}


@pytest.mark.parametrize(
    ("other", "labels"),
    [
        (
            {"resolved": {"normalization": "half"}},
            ["ERM (normalization=imagenet)", "ERM (normalization=half)"],
        ),
        ({"code": {"ERM": "0123456789abcdef"}}, ["ERM (code=revision 1)", "ERM (code=01234567)"]),
        ({"code": {"ERM": "revision 1", "swad": "2"}}, ["ERM", "ERM (swad code=2)"]),
        ({"fixed": {"lr": 0.5}}, ["ERM", "ERM (lr=0.5)"]),
        ({"evaluate_every": 50}, ["ERM (checkpoint_freq=100)", "ERM (checkpoint_freq=50)"]),
        ({"precision": "bf16"}, ["ERM (precision=fp32)", "ERM (precision=bf16)"]),
        ({"algorithm": "Mine"}, ["ERM", "Mine"]),
    ],
    ids=str,
)
def test_a_label_names_what_sets_its_row_apart(tmp_path, other, labels):
    write_ours(tmp_path, accuracy=0.6)
    write_ours(tmp_path, accuracy=0.8, trial=1, **other)
    assert column(cells(tmp_path), "A") == dict(zip(labels, ["60.0", "80.0"], strict=True))


def test_draw_0_serves_every_search_that_starts_from_it(tmp_path):
    write_ours(tmp_path, accuracy=0.9)
    for fixed, accuracy in ((None, 0.5), ({"lr": 0.1}, 0.6), ({"lr": 0.3}, 0.7)):
        write_ours(tmp_path, accuracy=accuracy, draw=1, fixed=fixed)
    found = cells(tmp_path)
    assert column(found, "A") == {"ERM": "90.0", "ERM (lr=0.1)": "90.0", "ERM (lr=0.3)": "70.0 #"}
    assert column(found, "Draws") == {"ERM": "2", "ERM (lr=0.1)": "2", "ERM (lr=0.3)": "1"}


def test_version_1_searches_keep_their_own_draw_0(tmp_path):
    old = {"format_version": 1, "protocol": "paper", "steps": 201}
    for fixed, accuracy in ((None, 0.7), ('{"lr": 0.1}', 0.8)):
        for draw, score in enumerate((accuracy, 0.5)):
            args = {"hparams": fixed, "hparams_seed": draw}
            write_run(tmp_path, accuracy=score, args=args, val_acc=score, **old)
    assert column(cells(tmp_path), "A") == {"ERM": "70.0", "ERM (lr=0.1)": "80.0"}


def test_the_baseline_has_the_rows_own_settings_and_other_differences_are_named(call, tmp_path):
    for algorithm, fixed, accuracy in (
        *(("ERM", None, 0.5), ("ERM", {"lr": 0.3}, 0.6)),
        *(("Mine", None, 0.7), ("Mine", {"lr": 0.3}, 0.9)),
    ):
        write_ours(tmp_path, algorithm, accuracy=accuracy, fixed=fixed)
    write_ours(tmp_path, "Other", resolved={"normalization": "half"})
    write_ours(tmp_path, "Longer", steps=101)
    gaps = {row: cell.difference for (row, c), cell in cells(tmp_path).items() if c == "A"}
    assert {row: round(gap) for row, gap in gaps.items() if gap == gap} == {
        "Mine (steps=201)": 20,
        "Mine (lr=0.3, steps=201)": 30,
        "Other (steps=201)": 30,
    }
    assert "Other (steps=201) in normalization" in call("leaderboard", "--input_dir", tmp_path)


def test_superseded_runs_keep_a_row_that_nothing_current_relies_on(tmp_path):
    old = [write_ours(tmp_path, name, accuracy=0.4, code={name: "old"}) for name in ("ERM", "Mine")]
    old.append(write_ours(tmp_path, "Mine", trial=1, code={"Mine": "old"}, stop=100))
    new = write_ours(tmp_path, "Mine", accuracy=0.6)
    runs = {folder.name: resolved_run("Mine", code={"Mine": "old"}) for folder in old} | {
        "next": resolved_run()
    }
    save_manifest(tmp_path, runs, superseded={folder.name for folder in old})
    found = cells(tmp_path)
    assert list(column(found, "A").items()) == [
        *(("ERM", "- *"), ("ERM (superseded)", "40.0")),
        *(("Mine", "60.0"), ("Mine (superseded)", "40.0")),
    ]
    assert found["Mine (superseded)", "A"].flags == "superseded"
    assert found["Mine", "vs ERM"].text == ""
    assert [subject.model.run for subject in find_models([tmp_path], None, False, False)] == [
        str(new)
    ]
    assert len(find_models([tmp_path], None, True, False)) == 3


def test_a_planned_run_marks_its_own_row_until_it_is_withdrawn(call, tmp_path):
    for fixed in (None, {"lr": 0.3}):
        write_ours(tmp_path, fixed=fixed)
    runs = {f"seed{n}": resolved_run(fixed={"lr": 0.3}, trial=n) for n in range(1, 30)}
    runs |= {"target": resolved_run(env=3), "method": resolved_run("Mine")}
    save_manifest(tmp_path, runs)
    found = cells(tmp_path)
    assert column(found, "A") == {"ERM": "80.0", "ERM (lr=0.3)": "80.0 *", "Mine": "- *"}
    assert column(found, "S") == {"ERM": "- *", "ERM (lr=0.3)": "-", "Mine": "-"}
    text = call("leaderboard", "--input_dir", tmp_path)
    assert "29 of ERM (lr=0.3)" in text
    assert "dgfreq sweep withdraw --output_dir" in text

    call("sweep", "withdraw", "--output_dir", tmp_path)
    found = cells(tmp_path)
    assert column(found, "A") == {"ERM": "80.0", "ERM (lr=0.3)": "80.0"}
    assert column(found, "S") == {}


def test_an_earlier_copy_of_a_sweep_leaves_nothing_unfinished(tmp_path):
    write_ours(tmp_path / "early", stop=100)
    write_ours(tmp_path / "late")
    assert column(cells(tmp_path), "A") == {"ERM": "80.0"}


def test_averages_and_differences_are_over_the_planned_targets(tmp_path):
    for env, accuracy in ((0, 0.5), (3, 0.7)):
        write_ours(tmp_path, env=env, accuracy=accuracy)
        for lr in (0.2, 0.3):
            write_ours(tmp_path, "Mine", env, accuracy + lr, fixed={"lr": lr})
    expected = {"Mine (lr=0.2)": "80.0", "Mine (lr=0.3)": "90.0"}
    assert column(cells(tmp_path, kind="ablation"), "Avg (A, S)") == expected
    assert column(cells(tmp_path), "Avg (A, S)") == {"ERM": "60.0"} | expected
    assert column(cells(tmp_path), "Avg") == {}

    for env in (1, 2):
        write_ours(tmp_path, env=env, accuracy=0.2)
    found = cells(tmp_path)
    assert (found["ERM", "Avg"].mean, found["Mine (lr=0.2)", "Avg"].text) == (40, "-")
    assert found["Mine (lr=0.2)", "vs ERM"].text == "+20.0 (too few seeds) on A, S"


def test_a_run_that_holds_out_several_domains_has_a_table(call, tmp_path):
    flags = "--dataset", "Tiny", "--test_envs", 1, 2, "--output_dir", tmp_path / "run"
    call("train", *TINY[:2], *flags)
    best = max(records(tmp_path / "run"), key=lambda record: record["env0_out_acc"])
    scores = [100 * best[f"env{env}_in_acc"] for env in (1, 2)]
    found = cells(tmp_path)
    assert [found["ERM", c].mean for c in ("b", "c", "Avg")] == [*scores, sum(scores) / 2]
    assert "after training on a" in call("leaderboard", "--input_dir", tmp_path)
    assert [model.columns["target"] for model in find_models([tmp_path], None, False, False)] == [
        "b+c"
    ]


def test_single_source_runs_have_a_column_per_source(tmp_path):
    for source in range(4):
        scores = {f"env{env}_in_acc": 0.3 + source / 10 + env / 100 for env in range(4)}
        write_run(tmp_path, [env for env in range(4) if env != source], **scores)
    found = cells(tmp_path)
    means = [found["ERM", name].mean for name in ("from A", "from S", "Avg")]
    assert means == pytest.approx([32, 61, 46.5])


@pytest.mark.parametrize("write", [write_ours, write_run])
def test_rival_runs_get_a_row_each_in_either_order(call, tmp_path, write):
    for name, accuracies in (("old", (0.3, 0.6)), ("new", (0.7, 0.5))):
        for trial, accuracy in enumerate(accuracies):
            write(tmp_path / name, accuracy=accuracy, args={"trial_seed": trial})
    old, new = tmp_path / "old", tmp_path / "new"
    text = call("leaderboard", "--input_dir", old, new)
    assert text == call("leaderboard", "--input_dir", new, old)
    assert sorted(column(cells(old, new), "A").values()) == ["45.0 ± 10.6 &", "60.0 ± 7.1 &"]
    assert text.count("& Conflict") == 1


def random_runs(folder, rng):
    """Runs of both trainers, with variants, gaps, ties, copies and rivals."""
    for _ in range(50):
        env, algorithm = rng.randrange(3), rng.choice(["ERM", "Mine"])
        args = {"algorithm": algorithm, "trial_seed": rng.randrange(2), "seed": rng.randrange(2)}
        keys = {"accuracy": rng.choice([0.5, 0.6, 0.7]), "stop": rng.choice([None] * 9 + [100])}
        keys["step_time"], draw = rng.random(), rng.randrange(2)
        if rng.random() < 0.5:
            fixed = rng.choice([None, {"lr": 0.1}, {"lr": 0.3}])
            write_ours(folder, algorithm, env, draw=draw, fixed=fixed, args=args, **keys)
        else:
            hparams = {"lr": draw, "width": rng.choice([16, 64])}
            write_run(folder, [env], args=args | {"hparams_seed": draw}, hparams=hparams, **keys)
    return sorted(folder.iterdir())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_no_result_depends_on_the_names_or_the_order_of_folders(call, tmp_path, seed):
    rng = random.Random(seed)
    sweeps = [random_runs(tmp_path / "made" / str(number), rng) for number in range(3)]

    def board_of(root):
        folders = []
        for runs in sweeps:
            folders.append(root / f"{rng.random()}")
            for run in runs:
                shutil.copytree(run, folders[-1] / f"{rng.random()}")
        rng.shuffle(folders)
        flags = "--tables", "all", "--format", "json"
        board = json.loads(call("leaderboard", "--input_dir", *folders, *flags))
        return [cell for cell in board["cells"] if cell["column"] != "Run"], board["notes"]

    assert board_of(tmp_path / "first") == board_of(tmp_path / "second")


@pytest.mark.parametrize("seed", range(4))
def test_no_run_is_dropped_for_looking_like_another(tmp_path, seed):
    rng = random.Random(seed)
    accuracies = [number / 100 for number in range(30, 70)]
    for accuracy in accuracies:
        args = {"trial_seed": rng.randrange(2), "seed": rng.randrange(2)}
        sweep, width = tmp_path / rng.choice("ab"), rng.choice([16, 64])
        if rng.random() < 0.5:
            write_ours(sweep, accuracy=accuracy, args=args, resolved={"width": width})
        else:
            write_run(sweep, accuracy=accuracy, args=args, hparams={"width": width})
    frame = dataframe(tmp_path, rules=["last"], kinds=["choices"]).query("column == 'Accuracy'")
    assert sorted(frame["mean"] / 100) == pytest.approx(accuracies)


def test_an_ablation_and_other_methods_are_compared_with_the_plain_method(tmp_path):
    write_ours(tmp_path, "ERM", accuracy=0.5)
    write_ours(tmp_path, "Mine", accuracy=0.8, resolved={"teacher": True})
    write_ours(tmp_path, "Mine", accuracy=0.7, fixed={"teacher": False})
    write_ours(tmp_path, "Other", accuracy=0.6, fixed={"ramp": 1})
    gaps = column(cells(tmp_path, baseline="Mine"), "vs Mine")
    assert (gaps["ERM"][:5], gaps["Mine (teacher=false)"][:5]) == ("-30.0", "-10.0")
    # ERM has no ramp, so that setting cannot stand in the way.
    assert column(cells(tmp_path, baseline="Other"), "vs Other")["ERM"][:5] == "-10.0"

"""The tables that go into a paper: all datasets, single sources, named rows and LaTeX."""

import itertools
import json
import re
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pandas as pd
import pytest
from helpers import PLUGIN, TINY, cli, lacking, records, run_folders, write_plugin
from made_up_runs import cells, column, write_ours, write_run
from scipy import stats

from dgfreq.reporting import history


def write_grid(root, datasets, rows, trials=3, seed=0):
    """Random accuracies, as (row, dataset, trial, target). `rows` gives each one's fixed values."""
    values = np.random.default_rng(seed).uniform(0.4, 0.9, (len(rows), len(datasets), trials, 2))
    for (row, dataset, trial, env), value in np.ndenumerate(values):
        algorithm, fixed = rows[row](datasets[dataset])
        args = {"dataset": datasets[dataset]}
        write_ours(root, algorithm, env, value, trial=trial, fixed=fixed, args=args, envs=2)
    return 100 * values


@pytest.mark.parametrize("seed", range(3))
def test_the_overall_mean_and_its_paired_interval(tmp_path, seed):
    rows = [lambda _: ("ERM", None), lambda _: ("Mine", None)]
    values = write_grid(tmp_path, ["A", "B", "C"], rows, 4, seed)
    found = cells(tmp_path, kind="overall")
    assert found["Mine", "B"].mean == pytest.approx(values[1, 1].mean())
    by_trial = values.mean((1, 3))
    average = found["Mine", "Avg"]
    assert [average.mean, average.stderr] == pytest.approx(
        [by_trial[1].mean(), by_trial[1].std() / 2]
    )
    interval = stats.ttest_rel(by_trial[1], by_trial[0]).confidence_interval()
    assert [average.difference_low, average.difference_high] == pytest.approx(interval)
    assert found["Mine", "vs ERM"].text.startswith(f"{np.diff(by_trial.mean(1))[0]:+.1f} [")


def test_a_method_that_was_tuned_for_each_dataset_is_one_row(call, tmp_path):
    rows = [
        lambda _: ("ERM", None),
        lambda _: ("ERM", {"swad": True}),
        lambda name: ("Mine", {"lr": len(name), "beta": 1}),
        lambda name: ("Mine", {"lr": len(name), "beta": 2}),
    ]
    values = write_grid(tmp_path, ["A", "BB"], rows)
    means = column(cells(tmp_path, kind="overall"), "Avg")
    assert list(means) == ["ERM", "ERM + SWAD", "Mine (beta=1)", "Mine (beta=2)"]
    assert [text[:4] for text in means.values()] == [f"{own.mean():.1f}" for own in values]
    assert "differ between datasets: Mine (beta=1) in lr" in call(
        "leaderboard", "--input_dir", tmp_path
    )


def test_other_code_or_a_missing_dataset_gives_no_mean(tmp_path):
    for dataset, env in itertools.product("AB", (0, 1)):
        own = {"env": env, "args": {"dataset": dataset}, "envs": 2}
        write_ours(tmp_path, **own)
        write_ours(tmp_path, "Mine", code={"Mine": f"version {dataset}"}, **own)
    means = column(cells(tmp_path, kind="overall"), "Avg")
    assert means == {"ERM": "80.0", "Mine (code=version A)": "-", "Mine (code=version B)": "-"}


def test_the_overall_table_is_collect_results(domainbed, tmp_path):
    rng = np.random.default_rng(0)
    names = itertools.product(("PACS", "VLCS"), ("ERM", "CORAL"), range(3), range(2), range(4))
    for dataset, algorithm, trial, draw, env in names:
        args = {
            "dataset": dataset,
            "algorithm": algorithm,
            "trial_seed": trial,
            "hparams_seed": draw,
        }
        write_run(tmp_path, [env], rng.random, args=args)
    script = [sys.executable, "-m", "domainbed.scripts.collect_results", "--input_dir", tmp_path]
    text = subprocess.check_output(script, cwd=domainbed, text=True).partition("Averages")[2]
    ours = cells(tmp_path, kind="overall")
    for name in ("ERM", "CORAL"):
        shown = [ours[name, column].text.rstrip(" ~") for column in ("VLCS", "PACS", "Avg")]
        theirs = re.search(f"{name}(.*)", text)[1].replace("+/-", "±").split()
        assert theirs == " ".join(shown).split()[:-2]


def test_latex_is_a_table_to_input_with_the_best_in_bold(call, tmp_path):
    for name, scores in {"ERM": (0.5, 0.7), "My_1 & 50%": (0.6, 0.7004), "Old": (0.4, 0.1)}.items():
        for env, score in enumerate(scores):
            write_ours(tmp_path / "s", name, env, score, envs=2)
    flags = "leaderboard", "--input_dir", tmp_path / "s", "--selection", "training_domain"
    table = call(*flags, "--format", "latex")
    assert re.findall(r"textbf\{(.*?)\}", table) == ["70.0", "60.0", "70.0", "65.0"]
    assert "documentclass" not in table and "documentclass" in call(*flags, "--latex")
    if not shutil.which("pdflatex"):
        lacking("latex", "needs pdflatex")
    (tmp_path / "table.tex").write_text(table)
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}\input{table}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_single_sources(call, tmp_path):
    flags = "sweep", "launch", "--plugin", PLUGIN, "--datasets", "Tiny", "--algorithms", "ERM"
    flags += (
        "--n_hparams",
        2,
        "--n_trials",
        1,
        "--hparams",
        {"backbone": "convnet", "batch_size": 4},
    )
    flags += "--output_dir", tmp_path
    out = call(*flags, "--single_source")
    assert "Plan: 6 runs" in out and "leave-one" not in out
    assert re.search(
        r"ended: ERM on Tiny, target a\+c, seed 0, draw 1: \d+\.\d% on the target", out
    )
    runs = [records(folder) for folder in run_folders(tmp_path)]
    # With three domains, runs with one target make these look like leave-one-out's helpers.
    call(*flags, "--single_test_envs", "--test_envs", 0, "--n_hparams", 1)
    found = cells(tmp_path, kind="sources")
    for source, name in enumerate("abc"):
        own = [run for run in runs if source not in run[0]["args"]["test_envs"]]
        own.sort(key=lambda run: -run[0]["args"]["hparams_seed"])
        best = max(itertools.chain(*own), key=lambda record: record[f"env{source}_out_acc"])
        scores = {"abc"[env]: 100 * best[f"env{env}_in_acc"] for env in range(3) if env != source}
        for target, score in (scores | {"Avg": np.mean(list(scores.values()))}).items():
            assert found[f"ERM from {name}", target].mean == pytest.approx(score)
    call("analyze", "confusion", "tsne", "parts", "--plugin", PLUGIN, "--input_dir", tmp_path)
    classes = pd.read_csv(tmp_path / "analysis" / "class_accuracy.csv").query("target == 'b+c'")
    right = (classes["accuracy"] * classes["images"]).groupby(classes["domain"]).sum()
    assert (100 * right / 32).tolist() == pytest.approx([found["ERM from a", t].mean for t in "bc"])


SEARCH = """
datasets = ["Tiny"]
algorithms = ["ERM", "AmplitudeMix"]
n_hparams = 2
n_trials = 1
test_envs = [0, 1]
single_test_envs = true
hparams = { backbone = "convnet", batch_size = 4 }
[variants]
AmplitudeMix = [{ name = "Ours", mix_eta = 0.5 }]
"""


@pytest.fixture
def search(call, tmp_path):
    (tmp_path / "s.toml").write_text(SEARCH)
    call("sweep", "launch", tmp_path / "s.toml", "--plugin", PLUGIN, "--output_dir", tmp_path / "s")
    return tmp_path / "s"


@pytest.mark.slow
def test_names_winners_curves_and_pruning(call, search, tmp_path, monkeypatch):
    table = call("leaderboard", "--input_dir", search, "--tables", "all")
    assert "Ours is AmplitudeMix (mix_eta=0.5)." in table
    (tmp_path / "s.toml").write_text(SEARCH.replace("Ours", "Renamed"))
    flags = "sweep", "launch", "--plugin", PLUGIN, "--output_dir"
    assert "8 done" in call(*flags, search, tmp_path / "s.toml")
    table = call("leaderboard", "--input_dir", search, "--tables", "all")
    assert "Renamed" in table and "Ours" not in table

    curves = history(search)
    assert len(curves) == sum(len(records(folder)) for folder in run_folders(search))
    chosen = curves[curves["selected"]].drop_duplicates("run")
    for row in chosen.itertuples():
        rivals = curves[(curves["algorithm"] == row.algorithm) & (curves["target"] == row.target)]
        own = records(search / row.run)
        assert max(record["val_acc"] for record in own) == pytest.approx(rivals["val_acc"].max())
        assert row.loss == own[0]["loss"]

    monkeypatch.chdir(tmp_path)
    (tmp_path / "best.toml").write_text(text := call("sweep", "best", "--output_dir", search))
    (erm,) = tomllib.loads(text)["variants"]["ERM"]
    for row in chosen.query("algorithm == 'ERM'").itertuples():
        assert erm[row.target]["lr"] == records(search / row.run)[0]["hparams"]["lr"]
    # The two targets surely differ now, and must still make one row.
    (tmp_path / "best.toml").write_text(re.sub(r"lr = .*", "lr = 0.00123", text, count=1))
    assert "Plan: 8 runs" in call(
        "sweep", "launch", "best.toml", "--n_trials", 2, "--output_dir", "more"
    )
    assert column(cells("more"), "Seeds") == {"ERM": "2", "Renamed": "2"}
    rates = {records(folder)[0]["hparams"]["lr"] for folder in run_folders("more")}
    assert {0.00123, erm["b"]["lr"]} <= rates

    call("analyze", "sensitivity", "training", "--input_dir", search)
    drawn = pd.read_csv(search / "analysis" / "sensitivity.csv").query("hyperparameter == 'lr'")
    expected = {folder.name: records(folder)[0]["hparams"]["lr"] for folder in run_folders(search)}
    assert dict(zip(drawn["run"], drawn["value"], strict=True)) == pytest.approx(expected)
    assert set(pd.read_csv(search / "analysis" / "training.csv")["run"]) == set(chosen["run"])

    before, prune = set(search.glob("*/*.pt")), ("sweep", "prune", "--output_dir", search)
    assert "checkpoints" in call(*prune, "--dry_run")
    monkeypatch.setattr(sys, "stdin", None)
    assert "Nothing was deleted" in call(*prune, status=1)
    assert set(search.glob("*/*.pt")) == before
    call(*prune, "--skip_confirmation")
    assert (
        {search / run / "selected.pt" for run in chosen["run"]}
        <= set(search.glob("*/*.pt"))
        < before
    )
    assert call("leaderboard", "--input_dir", search, "--tables", "all") == table
    assert "nothing to prune" in call(*prune)


@pytest.mark.slow
def test_pruning_empties_superseded_runs_and_keeps_their_records(tmp_path):
    flags = "launch", *TINY, "--algorithms", "Mine", "--n_trials", 1, "--test_envs", 0
    flags += "--hparams", {"backbone": "convnet"}, "--output_dir", tmp_path / "s"
    cli("sweep", *flags, *write_plugin(tmp_path / "mine.py", "Mine", "X = 1"))
    (old,) = run_folders(tmp_path / "s")
    cli("sweep", *flags, *write_plugin(tmp_path / "mine.py", "Mine", "X = 22"))
    out = cli("sweep", "prune", "--output_dir", tmp_path / "s", "--skip_confirmation").stdout
    assert "2 checkpoints of superseded runs" in out
    assert records(old) and not list(old.glob("*.pt"))
    assert len(list((tmp_path / "s").glob("*/selected.pt"))) == 1


def test_sensitivity_over_a_grid_has_a_line_for_each_other_setting(call, tmp_path):
    points = list(itertools.product((0, 0.1, 10), ("x", "y")))
    rows = [lambda _, a=a, b=b: ("Mine", {"alpha": a, "kind": b}) for a, b in points]
    values = write_grid(tmp_path, ["A"], rows)
    call("analyze", "sensitivity", "--input_dir", tmp_path)
    table = pd.read_csv(tmp_path / "analysis" / "sensitivity.csv").query(
        "hyperparameter == 'alpha'"
    )
    means = 100 * table.groupby(["value", "algorithm"])["target_acc"].mean()
    assert set(table["algorithm"]) == {"Mine (kind=x)", "Mine (kind=y)"}
    assert means.tolist() == pytest.approx(values.mean((1, 2, 3)))
    assert (tmp_path / "analysis" / "sensitivity.pdf").exists()


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ([{"name": "A"}, {"name": "A", "lr": 1}], "2 variants are named 'A'"),
        ([{"name": 3}], "name must be text"),
        ([{"d": {"lr": 1}}], "no target 'd'"),
        ([{"datasets": ["Tiyn"]}], "Did you mean 'Tiny'"),
    ],
)
def test_bad_variants_are_refused(call, tmp_path, variants, message):
    inline = json.dumps(variants).replace('":', '" =')
    (file := tmp_path / "s.toml").write_text(f"algorithms = ['ERM']\nvariants.ERM = {inline}")
    assert message in call("sweep", "launch", file, *TINY, "--output_dir", tmp_path / "s", status=1)

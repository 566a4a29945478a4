"""A sweep file's `[search]`, and what tables then show."""

import math
import tomllib

import numpy as np
import pytest
from helpers import PLUGIN, records, run_folders
from scipy import stats

from dgfreq.reporting import dataframe
from dgfreq.spec import Site
from dgfreq.sweeps.config import Sweep
from dgfreq.sweeps.plan import plan
from dgfreq.tasks.config import convert
from dgfreq.training.settings import Settings

HEAD = 'datasets = ["MiniDigits"]\nalgorithms = ["PhaMa", "ERM"]\nn_trials = 1\n'
HEAD += "test_envs = [0]\nsingle_test_envs = true\n"


def planned(text, algorithm="PhaMa", flags=None):
    sweep = convert(tomllib.loads(HEAD + text), Sweep, None)
    specs = plan(sweep.overridden(sweep.hparams, flags or {}), Site())
    return [spec for spec in specs if spec.algorithm == algorithm]


def test_lists_give_every_combination_and_leave_the_rest_at_their_defaults():
    text = "n_hparams = 3\n[search.PhaMa]\nphama_beta = [0.2, 0.7]\nlr = [0.1, 0.01]"
    runs = [Settings.of(spec, Site()).run for spec in planned(text)]
    tried = [(run.hparams["phama_beta"], run.hparams["lr"]) for run in runs]
    assert tried == [(0.2, 0.1), (0.2, 0.01), (0.7, 0.1), (0.7, 0.01)]
    assert len({run.hparams["mix_eta"] for run in runs}) == len({run.row_id for run in runs}) == 1
    assert [spec.hparams_seed for spec in planned(text, "ERM")] == [0, 1, 2]
    assert [spec.searched for spec in planned(text, flags={"lr": 1})] == [("phama_beta",)] * 2


def test_ranges_follow_their_distributions():
    text = "n_hparams = 400\n[search]\nlr = { log_uniform = [1e-5, 1e-3] }\n"
    text += "mix_eta = { uniform = [0, 1] }\nbatch_size = { uniform = [4, 9] }\nsma = [true, false]"
    drawn = {k: [spec.hparams[k] for spec in planned(text)] for k in planned(text)[0].searched}
    assert len(drawn["lr"]) == 400
    assert stats.kstest(np.log10(drawn["lr"]), stats.uniform(-5, 2).cdf).pvalue > 0.01
    assert stats.kstest(drawn["mix_eta"], stats.uniform(0, 1).cdf).pvalue > 0.01
    assert set(drawn["batch_size"]) == set(range(4, 10)) and set(drawn["sma"]) == {True, False}
    assert planned(text, "ERM")[0].searched == ("batch_size", "lr", "sma")


@pytest.mark.parametrize(
    "line",
    [
        'backbone = ["convnet", "resnet18"]',
        "swad = [true, false]",
        'lr_schedule = ["steps", "cosine"]',
        "image_size = [16, 32]",
    ],
)
def test_what_follows_from_a_value_does_not_split_the_row(line):
    text = f'protocol = "paper"\n[hparams]\npretrained = false\n[search]\n{line}'
    first, second = (Settings.of(spec, Site()).run for spec in planned(text))
    assert first.row_id == second.row_id and first.run_id != second.run_id


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[search]\nlr = 0.1", "must be a list"),
        ("[search]\nlr = { log_uniform = [0, 1] }", "both above 0"),
        ("[search]\nlr = { uniform = [2, 1] }", "[low, high]"),
        ("[search.PhaMa]\nlr = { loguniform = [1, 2] }", "a range is written"),
        ("[search.PhaMa]\nphama_bet = [1, 2]", "phama_beta"),
        ("[search.Phama]\nlr = [1, 2]", "PhaMa"),
        ("[search]\nlr = [0.1, -1]", "lr must be"),
        ("[grid]\nlr = { uniform = [1, 2] }", "belongs under [search]"),
        ("[grid]\nlr = [1]\n[search]\nlr = [2]", "Keep one"),
        ('[search]\nselect_by = ["nll", "ece"]', "cannot be searched"),
        ('[search]\nrecipe = ["digits", "photos"]', "cannot share a row"),
    ],
)
def test_a_wrong_search_is_refused(call, tmp_path, text, message):
    (file := tmp_path / "sweep.toml").write_text(HEAD + text)
    flags = "--output_dir", tmp_path / "out", "--dry_run"
    assert message in call("sweep", "launch", file, *flags, status=1)


@pytest.mark.slow
def test_a_search_is_one_row_that_validation_chooses_and_a_grid_shows_validation(call, tmp_path):
    text = HEAD.replace("MiniDigits", "Tiny").replace("PhaMa", "CORAL")
    text += "n_hparams = 1\n[hparams]\nbatch_size = 4\n[hparams.CORAL]\nmmd_gamma = 0.5\n"
    text += "[grid.ERM]\nlr = [0.01, 1e-07]\n[search.CORAL]\nlr = [1e-07, 0.003]\n"
    (file := tmp_path / "sweep.toml").write_text(text)
    launch = "launch", file, "--plugin", PLUGIN, "--output_dir", (root := tmp_path / "out")
    call("sweep", *launch)

    def best(algorithm, rates):
        lines = [line for folder in run_folders(root) for line in records(folder)]
        lines = [line for line in lines if line["args"]["algorithm"] == algorithm]
        lines = [line for line in lines if line["hparams"]["lr"] in rates]
        top = max(line["val_acc"] for line in lines)
        return 100 * top, [100 * line["env0_in_acc"] for line in lines if line["val_acc"] == top]

    rows = {"CORAL": [1e-7, 0.003], "ERM (lr=0.01)": [0.01], "ERM (lr=1e-07)": [1e-7]}
    frame = dataframe(root, rules=["usual"], kinds=["accuracy"])
    assert list(frame["row"].unique()) == list(rows)
    assert "mmd_gamma=0.5" in frame["setting"][0]
    means = frame.set_index(["row", "column"])["mean"]
    for label, rates in rows.items():
        validation, targets = best(label.split()[0], rates)
        assert means[label, "Validation"] == pytest.approx(validation)
        assert any(math.isclose(means[label, "a"], target) for target in targets)
    assert "Validation" in set(dataframe(root, kinds=["ablation"])["column"])
    assert tomllib.loads(call("sweep", "best", "--output_dir", root))["variants"]["CORAL"][0]["a"]

    # A wider search keeps its runs, and the file's new order is the table's.
    text = text.replace("[1e-07, 0.003]", "[0.1, 1e-07, 0.003]")
    file.write_text(text.replace('"CORAL", "ERM"', '"ERM", "CORAL"'))
    assert "4 done, 0 queued or running, 0 diverged, 1 to do" in call("sweep", *launch)
    draws = dataframe(root, rules=["usual"], kinds=["accuracy"]).query("column == 'Draws'")
    assert draws["text"].tolist() == ["1", "1", "3"]

"""Tables show the metric that they name, selected by the one that they name."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import PLUGIN, ROOT, cli, records, run_folders, stop_at, write_plugin
from made_up_runs import cells, column, write_ours, write_run
from PIL import Image
from scipy import stats
from sklearn.metrics import f1_score, log_loss, recall_score

import dgfreq
from dgfreq.reporting import dataframe, leaderboard, render
from dgfreq.training.swad import Swad

TRAIN = "train", "--plugin", PLUGIN, "--dataset", "Tiny", "--test_envs", 0


@pytest.fixture(scope="module")
def study(unpack, tmp_path_factory):
    """A search of two draws on imbalanced real digits, whose description names macro-F1."""
    root, digits = tmp_path_factory.mktemp("study"), unpack("digits") / "digits"
    rows = [
        (path, label, domain.name)
        for domain in sorted(digits.iterdir())
        for label, count in (("3", 90), ("5", 20), ("8", 15))
        for path in sorted((domain / label).iterdir())[:count]
    ]
    pd.DataFrame(rows, columns=["path", "label", "domain"]).to_csv(root / "t.csv", index=False)
    (root / "study.toml").write_text('table = "t.csv"\nmetric = "macro_f1"')
    flags = "--datasets Folder --algorithms ERM --test_envs 2 --single_test_envs --n_hparams 2"
    flags += " --n_trials 1 --steps 61 --checkpoint_freq 6 --precision fp32 --skip_confirmation"
    hparams = {"backbone": "convnet", "image_size": 16, "batch_size": 8, "augmentation": "none"}
    places = "--data_dir", root / "study.toml", "--output_dir", root / "sweep"
    cli("sweep", "launch", *flags.split(), *places, "--hparams", hparams | {"shared_start": True})
    return root / "sweep"


def on_target(run, checkpoint="selected"):
    return dgfreq.predictions(run, checkpoint).query("split == 'test'")


@pytest.mark.slow
def test_macro_f1_selects_and_fills_the_table(call, study, tmp_path):
    best = {run: max(records(run), key=lambda r: r["val_macro_f1"]) for run in run_folders(study)}
    for run, record in best.items():
        assert torch.load(run / "selected.pt")["step"] == record["step"]
    winner = max(best, key=lambda run: best[run]["val_macro_f1"])
    test = on_target(winner)
    images = [Image.open(path).convert("RGB") for path in test["image"]]
    model = dgfreq.load(winner)
    logits = model(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255).detach()
    predicted = np.array(model.classes)[logits.argmax(1)]
    cell = cells(study)["ERM", "usps"]
    assert cell.mean == pytest.approx(100 * f1_score(test["label"], predicted, average="macro"))
    assert (cell.metric, cell.select_by) == ("macro_f1", "macro_f1")
    nll = log_loss(test["label"], logits.double().softmax(1))
    text = call("leaderboard", "--input_dir", study, "--metric", "nll", "--tables", "all")
    title = "negative log-likelihood, by training-domain validation, selecting on macro-F1"
    assert title in text and f" {nll:.3f} " in text
    assert "Did you mean 'auroc'" in call(
        "leaderboard", "--input_dir", study, "--metric", "auc", status=1
    )

    # Neither per-class results nor a later plugin's metric need a checkpoint.
    sweep = shutil.copytree(study, tmp_path / "sweep")
    call("sweep", "prune", "--output_dir", sweep, "--skip_confirmation")
    assert all(len(on_target(run, "last")) for run in run_folders(sweep))
    for path in sweep.glob("*/*.pt"):
        path.unlink()
    found = cells(sweep, kind="classes")
    recalls = recall_score(test["label"], predicted, average=None)
    assert [found["ERM on usps", name].mean for name in "358"] == pytest.approx(100 * recalls)
    guide = (ROOT / "docs" / "leaderboards.md").read_text()
    (tmp_path / "top2.py").write_text(re.search(r"from dgfreq.metrics .*?(?=```)", guide, re.S)[0])
    flags = "--plugin", tmp_path / "top2.py", "--metric", "top2", "--format", "json"
    top_2 = json.loads(cli("leaderboard", "--input_dir", sweep, *flags).stdout)["cells"][0]
    labels = test["label"].map(model.classes.index).to_numpy()
    assert top_2["mean"] == pytest.approx(100 * np.mean(logits.argmin(1).numpy() != labels))


@pytest.mark.slow
def test_an_average_selects_by_it_too_and_keeps_predictions(call, study, tmp_path):
    sweep = shutil.copytree(study, tmp_path / "sweep")
    best = {run.name: max(r["val_macro_f1"] for r in records(run)) for run in run_folders(sweep)}
    call("average", "--input_dir", sweep, "--method", "greedy")
    (average,) = (run for run in run_folders(sweep) if run.name not in best)
    (record,) = records(average)
    assert record["members"][0] == max(best, key=best.get)
    assert record["val_macro_f1"] >= max(best.values())
    test = on_target(average)
    f1 = f1_score(test["label"], test["predicted"], average="macro")
    assert record["env2_in_macro_f1"] == pytest.approx(f1)


def test_a_loss_selects_its_lowest_and_gets_a_table_of_its_own(call, tmp_path):
    flags = *TRAIN, "--steps", 13, "--hparams", {"lr": 0.01}, "--output_dir"
    call(*flags, tmp_path / "nll", "--select_by", "nll")
    call(*flags, tmp_path / "accuracy")
    assert "already finished" in call(*flags, tmp_path / "accuracy", "--select_by", "accuracy")
    assert "Did you mean 'nll'" in call(*flags, tmp_path / "x", "--select_by", "nl", status=1)
    lines = records(tmp_path / "nll")
    best = min(lines, key=lambda record: record["val_nll"])
    assert best["step"] != max(lines, key=lambda record: record["val_acc"])["step"]
    assert torch.load(tmp_path / "nll" / "selected.pt")["step"] == best["step"]
    frame = dataframe(tmp_path, rules=["training_domain"], metric="nll").query("column == 'a'")
    assert frame["select_by"].tolist() == ["accuracy", "nll"]
    assert frame["mean"].iloc[1] == best["env0_in_nll"]


@pytest.mark.slow
def test_a_sweep_takes_it_from_a_flag_or_its_file(call, tmp_path):
    (file := tmp_path / "s.toml").write_text(
        'datasets = ["Tiny"]\nalgorithms = ["ERM"]\nn_hparams = 1\nn_trials = 1\nselect_by = "ece"'
    )
    flags = "launch", file, "--plugin", PLUGIN, "--test_envs", 0, "--single_test_envs"
    for name, more in (("ece", ()), ("auroc", ("--select_by", "auroc"))):
        call("sweep", *flags, *more, "--skip_confirmation", "--output_dir", tmp_path / name)
        assert set(dataframe(tmp_path / name)["select_by"]) == {name}


@pytest.mark.parametrize("name", ["accuracy", "macro_f1", "ece"])
@pytest.mark.slow
def test_swad_watches_the_metric_that_selects(call, tmp_path, monkeypatch, name):
    losses, close = [], Swad.close_segment
    monkeypatch.setattr(Swad, "close_segment", lambda *a: losses.append(a[1]) or close(*a))
    flags = *TRAIN, "--checkpoint_freq", 2, "--select_by", name, "--output_dir"
    call(*flags, tmp_path / "plain")
    call(*flags, tmp_path / "swad", "--hparams", {"swad": True})
    expected = [
        {"accuracy": r["val_loss"], "macro_f1": 1 - r["val_macro_f1"], "ece": r["val_ece"]}[name]
        for r in records(tmp_path / "plain")
    ]
    assert losses == pytest.approx(expected)


@pytest.mark.parametrize("rule", ["training_domain", "oracle", "last", "leave_one_out"])
def test_every_rule_chooses_the_draw_by_that_metric(tmp_path, rule):
    for draw, (accuracy, loss) in enumerate([(0.9, 2.0), (0.7, 1.5), (0.8, 3.0)]):
        keys = {f"env{i}_{split}_nll": loss for i in range(4) for split in ("in", "out")}
        keys |= {"val_acc": accuracy, "val_nll": loss, "selects_lowest": True}
        for held in ([0], [0, 1], [0, 2], [0, 3]):
            fixed, args = {"select_by": "nll"}, {"test_envs": held}
            write_ours(tmp_path, accuracy=accuracy, draw=draw, fixed=fixed, args=args, **keys)
    assert column(cells(tmp_path, rule=rule), "A") == {"ERM": "70.0"}
    assert column(cells(tmp_path, rule=rule, metric="nll"), "A") == {"ERM": "1.500"}


@pytest.mark.slow
def test_given_splits_get_their_worst_group_and_name_each_images_domain(call, study, tmp_path):
    table = pd.read_csv(study.parent / "t.csv")
    table["split"] = table["domain"].map({"mnist": "train", "mnist_m": "val", "usps": "test"})
    table["domain"] += np.where(table.index % 2, " odd", " even")
    table.to_csv(tmp_path / "t.csv", index=False)
    flags = "--dataset Folder --protocol given --steps 30 --checkpoint_freq 10 --data_dir".split()
    hparams = {"backbone": "convnet", "image_size": 16, "batch_size": 8, "class_balanced": True}
    call("train", *flags, tmp_path / "t.csv", "--hparams", hparams, "--output_dir", tmp_path / "r")
    test = on_target(tmp_path / "r")
    assert set(test["domain"]) == {"usps odd", "usps even"}
    hits = (test["label"] == test["predicted"]).groupby([test["domain"], test["label"]])
    assert cells(tmp_path / "r")["ERM", "Worst group"].mean == 100 * hits.mean().min()


def test_the_lowest_loss_is_the_best(tmp_path):
    for algorithm, loss in (("ERM", 0.5), ("FACT", 0.25)):
        write_ours(tmp_path, algorithm, env0_in_nll=loss)
    text = render(leaderboard(tmp_path, ["last"], metric="nll"), "latex")
    assert r"\textbf{0.250}" in text and "$-$0.250 (too few seeds)" in text


def test_older_records_have_accuracy_only_and_say_so(tmp_path):
    write_run(tmp_path, env0_in_macro_f1=0.3)  # A fork's key may mean anything.
    board = leaderboard(tmp_path, ["training_domain"], metric="macro_f1")
    assert all(cell.mean is None for cell in board.tables[0].cells())
    assert "have accuracy only" in render(board)


def test_old_class_balanced_runs_never_share_a_column_with_accuracy(tmp_path):
    write_ours(tmp_path, accuracy=0.9, format_version=2)
    write_ours(tmp_path, accuracy=0.6, fixed={"class_balanced": True}, format_version=2)
    write_ours(tmp_path, accuracy=0.8, fixed={"class_balanced": True}, trial=1)

    def shown(**options):
        frame = dataframe(tmp_path, rules=["last"], kinds=["accuracy"], **options)
        frame = frame.query("column == 'A' and mean == mean")
        return sorted(zip(frame["metric"], frame["mean"], strict=True))

    assert shown() == [("accuracy", 80), ("accuracy", 90), ("balanced_accuracy", 60)]
    assert shown(metric="accuracy") == [("accuracy", 80), ("accuracy", 90)]


def test_such_a_run_that_resumes_does_not_select_by_its_old_scores(call, tmp_path, monkeypatch):
    flags = *TRAIN, "--hparams", {"class_balanced": True}, "--output_dir", tmp_path
    stop_at(monkeypatch, 3)
    call(*flags, status=130)
    saved = torch.load(tmp_path / "resume.pt")
    for record in saved["trainer"]["records"]:
        del record["val_balanced_accuracy"]
        record |= {"format_version": 2, "val_acc": 2.0}
    torch.save(saved, tmp_path / "resume.pt")
    call(*flags)
    first = records(tmp_path)[0]
    assert "val_acc" not in first and first["val_balanced_accuracy"] == 2
    step = torch.load(tmp_path / "selected.pt")["step"]
    assert step > 3 and column(cells(tmp_path, kind="choices"), "Step") == {"ERM": str(step)}


SKEWED = """
import numpy as np
from dgfreq.datasets import Data, Dataset, Domain
from dgfreq.registry import DATASETS

@DATASETS.register
class Sites(Dataset):
    INPUT_SHAPE, FAMILY, DOMAINS = (3, 16, 16), "digits", tuple(map(Domain, "abcd"))

    def load(self):
        sites, rng = [], np.random.default_rng(0)
        for count, every in ((40, 4), (400, 10), (100, 20), (100, 20)):
            labels = np.arange(count) % every == 0
            # The rare images are bright, and so are a seventh of the others.
            shade = 200 * (labels | (np.arange(count) % 7 == 1))[:, None, None, None]
            pixels = shade + rng.integers(50, size=(count, 16, 16, 3))
            sites.append((pixels.astype(np.uint8), labels * 1))
        return Data.from_arrays(sites, ["usual", "rare"])
"""


@pytest.mark.slow
def test_the_mark_of_chance_follows_from_the_predictions(tmp_path):
    body = """
        def predict(self, x):
            rare = x.mean((1, 2, 3)) * self.hparams["class_balanced"]
            return self.network(x) if self.training else torch.stack([1 - rare, rare], 1)
    """
    plugin = write_plugin(tmp_path / "sites.py", "Rule", body, SKEWED)
    flags = "train", *plugin, *"--algorithm Rule --dataset Sites --steps 1 --output_dir".split()
    for balanced in (False, True):
        run = tmp_path / str(balanced)
        cli(*flags, run, "--hparams", {"class_balanced": balanced})
        (cell,) = (cell for key, cell in cells(run).items() if key[1] == "a")
        assert cell.flags.count("chance") == (not balanced)
    assert records(tmp_path / "False")[0]["val_acc"] > records(run)[0]["val_acc"]


def test_a_tables_differences_allow_for_their_number(call, tmp_path):
    scores = np.random.default_rng(0).uniform(0.7, 0.8, (4, 3, 2))
    names = ["ERM", "A", "B", "C"]
    for row, trial, env in np.ndindex(scores.shape):
        write_ours(tmp_path, names[row], env, scores[row, trial, env], trial=trial)
    expected = stats.ttest_rel(100 * scores[1].mean(1), 100 * scores[0].mean(1))
    found = cells(tmp_path)
    for cell in (found["A", "vs ERM"], found["A", "Avg (A, C)"]):
        interval = cell.difference_low, cell.difference_high
        assert interval == pytest.approx(expected.confidence_interval(1 - 0.05 / 3))
        assert (cell.p, cell.comparisons) == (pytest.approx(expected.pvalue), 3)
    assert cells(tmp_path, kind="differences")["A - ERM", "A"].comparisons == 9
    text = call("leaderboard", "--input_dir", tmp_path, "--p_values")
    assert f"{cell.difference_high:+.1f}] p={min(1, 3 * expected.pvalue):.3f}" in text
    assert "Bonferroni" in text

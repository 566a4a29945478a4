import csv
import io
import json
import random
import shutil
import subprocess

import numpy as np
import pytest
from helpers import lacking, open_in_browser
from made_up_runs import OURS, cells, write_run
from scipy import stats

from dgfreq.bridge import checkout
from dgfreq.reporting import dataframe

HOSTILE = "=<script>x_y</script> & 100% $a$ \\input{x} | [b] 名"


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("training_domain", "98.0 ± 0.2|64.2 ± 0.8|74.1 ± 0.4|77.1 ± 0.2|78.3"),
        ("leave_one_out", "96.9 ± 1.0|64.4 ± 0.9|70.5 ± 0.5|76.7 ± 0.1|77.1"),
        ("oracle", "96.9 ± 1.0|65.9 ± 0.5|71.6 ± 1.3|76.9 ± 0.3|77.8"),
    ],
)
def test_domainbeds_own_sweep(unpack, rule, expected):
    found = cells(unpack("domainbed_sweep") / "domainbed_sweep", rule=rule)
    texts = [found["ERM", column].text for column in "CLSV"] + [f"{found['ERM', 'Avg'].mean:.1f}"]
    assert "|".join(texts) == expected


@pytest.mark.parametrize("seed", range(4))
def test_random_sweeps_with_ties_and_gaps_agree_with_domainbed(domainbed, tmp_path, seed):
    rng, envs = random.Random(seed), (3, 4, 4, 9)[seed]
    held = [(a, b)[: 1 + (a != b)] for a in range(envs) for b in range(a, envs)]
    for trial, draw, test_envs in (
        (t, d, e) for t in range(2) for d in (0, 2, 9, 10, 11) for e in held
    ):
        if rng.random() < 0.9:
            args = {"trial_seed": trial, "hparams_seed": draw, "dataset": "Unknown"}
            write_run(
                tmp_path, test_envs, lambda: rng.choice([0.1, 0.2, 0.3, 0.7]), args=args, envs=envs
            )
    reporting, selection = checkout.module("lib.reporting"), checkout.module("model_selection")
    groups = reporting.get_grouped_records(reporting.load_records(tmp_path))
    for rule, theirs in (
        ("training_domain", selection.IIDAccuracySelectionMethod),
        ("leave_one_out", selection.LeaveOneOutSelectionMethod),
        ("oracle", selection.OracleSelectionMethod),
    ):
        found = cells(tmp_path, rule=rule)
        for env in range(envs):
            chosen = [theirs.sweep_acc(g["records"]) for g in groups if g["test_env"] == env]
            values, cell = (
                100 * np.array([v for v in chosen if v is not None]),
                found["ERM", f"env{env}"],
            )
            assert cell.seeds == len(values)
            if len(values):
                assert (cell.mean, cell.stderr) == pytest.approx(
                    (values.mean(), values.std() / len(values) ** 0.5)
                )


@pytest.mark.parametrize(
    "difference",
    [
        {"backbone": "resnet50", "weights": None},
        {"steps": 101},
        {"precision": "bf16"},
        {"format_version": 0},
        {"args": {"hparams": '{"lr": 0.5}'}, "hparams": {"lr": 0.5}},
        {"hparams": {"lr": 0.1, "normalization": "half"}},
        {"format_version": 2, "code": {"ERM": "revision 2"}, "evaluate_every": 100},
        {"args": {"holdout_fraction": 0.5}},
        {"protocol": "paper", "val_acc": 0.9},
        {"dataset_fingerprint": "b"},
    ],
    ids=str,
)
def test_unlike_runs_are_never_pooled(tmp_path, difference):
    write_run(tmp_path, accuracy=0.6, **OURS, dataset_fingerprint="a")
    args = {"trial_seed": 1} | difference.get("args", {})
    write_run(
        tmp_path, accuracy=0.8, **OURS | {"dataset_fingerprint": "a"} | difference | {"args": args}
    )
    frame = dataframe(tmp_path, rules=["training_domain"], kinds=["accuracy"]).query(
        "column == 'A'"
    )
    assert sorted(frame["mean"]) == [60, 80]
    assert len(frame.drop_duplicates(["row", "setting"])) == 2


def test_unfinished_diverged_and_chance_runs_are_flagged(call, tmp_path):
    for env in range(4):
        write_run(tmp_path, [env], 0.15 if env == 2 else 0.5, stop=100 if env == 3 else None)
    write_run(tmp_path, [0], 0.9, args={"trial_seed": 1}, stop=100)
    write_run(tmp_path, [1], 0.9, args={"trial_seed": 1}, loss=float("nan"))
    write_run(tmp_path, [0], args={"algorithm": "DANN"}, stop=100)
    found = cells(tmp_path)
    assert [found["ERM", c].text for c in (*"ACPS", "Avg")] == [
        "50.0 *",
        "50.0 !",
        "15.0 ~",
        "- *",
        "- *!~",
    ]
    text = call("leaderboard", "--input_dir", tmp_path)
    assert all(
        words in text
        for words in ("unfinished: 2 of ERM; 1 of DANN.", "without --single_test_envs")
    )


def test_files_as_they_are_found(call, tmp_path):
    clean = write_run(tmp_path, accuracy=random.Random(0).random, **OURS) / "results.jsonl"
    content, expected = clean.read_bytes(), cells(tmp_path)["ERM", "A"].mean
    (tmp_path / ".DS_Store").touch()
    (tmp_path / "results.txt").touch()
    for variant in (
        b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n\r\n"),
        content.replace(b'_in_acc": 0.', b'_in_acc": 0.0') + content,
        content + content[:50],
    ):
        clean.write_bytes(variant)
        assert cells(tmp_path)["ERM", "A"].mean == expected
    assert "half-written" in call("leaderboard", "--input_dir", tmp_path)
    for variant in (content[:-20], content[:50] + b"\n" + content):
        clean.write_bytes(variant)
        assert dataframe(tmp_path).empty
    clean.write_bytes(content.replace(b'"format_version": 1', b'"format_version": 99'))
    assert "Upgrade dgfreq" in call("leaderboard", "--input_dir", tmp_path, status=1)


def test_copies_count_once_other_seeds_count_and_code_versions_are_flagged(call, tmp_path):
    write_run(tmp_path / "a", accuracy=0.6, **OURS, code_version="1")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    write_run(tmp_path / "b", accuracy=0.8, args={"seed": 5}, **OURS, code_version="2")
    cell = cells(tmp_path / "a", tmp_path / "b")["ERM", "A"]
    assert (cell.mean, cell.seeds) == (70, 2)
    assert "mix code versions: 1, 2" in call("leaderboard", "--input_dir", tmp_path / "b")


def test_the_paired_interval_is_scipys(call, tmp_path):
    accuracies = np.random.default_rng(0).uniform(0.5, 0.9, (2, 4, 4))
    for (row, trial, env), accuracy in np.ndenumerate(accuracies):
        if env or row == 0 or trial < 2:
            write_run(
                tmp_path,
                [env],
                accuracy,
                args={"algorithm": ("ERM", "PhaMa")[row], "trial_seed": trial},
            )
    found = cells(tmp_path)
    # Three of the targets have enough seeds to be compared.
    expected = stats.ttest_rel(*100 * accuracies[::-1, :, 1]).confidence_interval(1 - 0.05 / 3)
    assert (
        found["PhaMa", "C"].difference_low,
        found["PhaMa", "C"].difference_high,
    ) == pytest.approx(expected)
    assert "too few seeds" in found["PhaMa", "vs ERM"].text
    assert "ERM - PhaMa" in call("leaderboard", "--input_dir", tmp_path, "--baseline", "PhaMa")
    assert "Did you mean 'PhaMa'" in call(
        "leaderboard", "--input_dir", tmp_path, "--baseline", "Phama", status=1
    )


def test_published_rows_need_the_protocol_and_the_backbone(tmp_path):
    paper = OURS | {"protocol": "paper", "val_acc": 0.9}
    for name, keys in {
        "yes": paper,
        "protocol": OURS,
        "weights": paper | {"weights": None},
    }.items():
        write_run(tmp_path / name, **keys)
        quoted = [cell for cell in cells(tmp_path / name, published=True).values() if cell.quoted]
        assert [c.mean for c in quoted if c.algorithm == "PhaMa"] == [
            84.8,
            79.1,
            96.6,
            79.7,
            85.1,
        ] * (name == "yes")


def test_the_swad_protocol_has_its_own_published_rows(tmp_path):
    own = {"protocol": "swad", "backbone": "resnet50", "weights": "resnet50.tv_in1k"}
    for target in range(4):  # The papers give only the mean over all targets.
        write_run(tmp_path, (target,), **OURS | own)
    quoted = {c.algorithm: c.mean for c in cells(tmp_path, published=True).values() if c.quoted}
    assert quoted["MIRO + SWAD"] == 88.4 and "PhaMa" not in quoted


def test_a_probe_is_never_ranked(call, tmp_path):
    for algorithm in ("ERM", "PhaMa"):
        write_run(
            tmp_path,
            args={"algorithm": algorithm, "dataset": "CIFAR10-SCR"},
            envs=2,
            probe=True,
            single_source=True,
            **OURS,
        )
    text = call("leaderboard", "--input_dir", tmp_path)
    assert "not generalization" in text
    assert "vs ERM" not in text


@pytest.fixture
def hostile(tmp_path):
    for env in range(4):
        for name, accuracy, fixed in (
            ("ERM", 0.5, None),
            (HOSTILE, 0.9, '{"x_y": 1}'),
            (HOSTILE, 0.7, '{"x_y": 2}'),
        ):
            write_run(
                tmp_path / "sweep",
                [env],
                accuracy,
                args={"algorithm": name, "dataset": HOSTILE, "hparams": fixed},
            )
    return ("leaderboard", "--input_dir", tmp_path / "sweep", "--tables", "all", "--format")


def test_users_text_stays_text(call, hostile):
    assert {c["table"] for c in json.loads(call(*hostile, "json"))["cells"]} == {
        "accuracy",
        "ablation",
        "differences",
        "choices",
        "cost",
    }
    rows = list(csv.DictReader(io.StringIO(call(*hostile, "csv"))))
    assert {row["algorithm"] for row in rows} == {"ERM", f"'{HOSTILE}"}
    markdown = call(*hostile, "markdown")
    assert "<script>" not in markdown
    assert "\\| \\[b\\]" in markdown


def test_latex_compiles(call, hostile, tmp_path):
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        lacking("latex", "needs pdflatex and pdftotext")
    (tmp_path / "t.tex").write_text(call(*hostile, "latex_document"))
    subprocess.run(
        ["pdflatex", "-halt-on-error", "-no-shell-escape", "t.tex"],
        cwd=tmp_path,
        check=True,
        stdin=subprocess.DEVNULL,
    )
    text = subprocess.check_output(["pdftotext", "t.pdf", "-"], cwd=tmp_path, text=True)
    assert "100% $a$ \\input{x}" in text


@pytest.mark.slow
def test_the_page_sorts_in_a_browser(call, hostile, tmp_path):
    click = "<script>document.querySelectorAll('thead th')[1].click()</script></body>"
    (tmp_path / "t.html").write_text(call(*hostile, "html").replace("</body>", click))
    table = open_in_browser(tmp_path / "t.html").partition("</table>")[0]
    assert table.index("90.0") < table.index("70.0") < table.index("50.0")
    assert "&lt;script&gt;x_y" in table

"""Picking and labelling rows, quoting figures beside them, and their cost."""

import json

import pytest
import torch
from made_up_runs import cells, column, resolved_run, write_ours

from dgfreq.algorithms import ERM
from dgfreq.runs.manifest import Manifest
from dgfreq.training.scores import model_size


@pytest.fixture
def sweep(tmp_path):
    rows = [("Mine", {"beta": 2, "ramp": 5}), ("Mine", {"beta": 1, "ramp": 5}), ("ERM", None)]
    rows.append(("Mine", {"beta": 1, "ramp": 9}))
    runs = {}
    for algorithm, fixed in rows:
        folder = write_ours(tmp_path, algorithm, fixed=fixed)
        runs[folder.name] = resolved_run(algorithm, fixed=fixed)
    (tmp_path / ".dgfreq").mkdir()
    Manifest(runs=runs, superseded={folder.name}).save(tmp_path)
    return tmp_path


def labels(call, sweep, *flags):
    text = call("leaderboard", "--input_dir", sweep, "--format", "json", *flags)
    return list(dict.fromkeys(cell["row"] for cell in json.loads(text)["cells"]))


OLD = "Mine (beta=1, ramp=9, superseded)"


def test_rows_are_as_launched_or_as_asked_for(call, sweep):
    assert labels(call, sweep) == ["Mine (beta=2)", "Mine (beta=1)", OLD, "ERM"]
    assert labels(call, sweep, "--rows", "ERM", "Mine (beta=1)") == ["ERM", "Mine (beta=1)"]
    assert labels(call, sweep, "--rows", "Mine") == ["Mine (beta=2)", "Mine (beta=1)"]
    assert "ERM" in call("leaderboard", "--input_dir", sweep, "--rows", "erm", status=1)


@pytest.mark.parametrize("style", ["latex", "latex_document"])
def test_latex_has_a_superseded_row_only_if_it_is_asked_for(call, sweep, style):
    flags = "leaderboard", "--input_dir", sweep, "--format", style
    assert "superseded" not in call(*flags).lower()
    assert OLD in call(*flags, "--rows", "ERM", OLD)


def test_validation_is_shown_only_beside_several_settings_of_a_method(sweep):
    for kind in ("accuracy", "overall", "ablation"):
        assert column(cells(sweep, kind=kind), "Validation")["Mine (beta=2)"] == "80.0"
    assert not column(cells(sweep, rows=["ERM", "Mine (beta=1)"]), "Validation")


@pytest.mark.parametrize(
    ("protocol", "settings", "expected"),
    [
        ("swad", {}, {"ERM": 84.2, "DiWA uniform from a random head": 88.8}),
        ("swad", {"probe_start": True}, {"ERM": 84.2, "DiWA uniform from a probed head": 88.7}),
        ("domainbed", {"freeze_bn": True}, {"ERM": 85.5}),
        ("domainbed", {"freeze_bn": False}, {}),
    ],
)
def test_a_figure_is_quoted_beside_its_experiment(tmp_path, protocol, settings, expected):
    keys = {"protocol": protocol, "backbone": "resnet50", "weights": "resnet50.tv_in1k"}
    for env in range(4):
        write_ours(tmp_path, env=env, resolved=settings, **keys)
    quoted = {c.algorithm: c.mean for c in cells(tmp_path, published=True).values() if c.quoted}
    assert {k: v for k, v in quoted.items() if k == "ERM" or "uniform" in k} == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone", "parameters", "multiply_adds"),
    # As torchvision and the DeiT paper give them. The second includes attention's products.
    [("resnet18", 11_689_512, 1.81e9), ("deit_tiny_patch16_224", 5_717_416, 1.26e9)],
)
def test_the_cost_table_has_the_published_sizes(tmp_path, backbone, parameters, multiply_adds):
    with torch.no_grad():
        model = ERM((3, 224, 224), 1000, 3, {"backbone": backbone, "pretrained": False})
    write_ours(tmp_path, **model_size(model))
    found = cells(tmp_path, kind="cost")
    assert found["ERM", "Parameters (M)"].mean == pytest.approx(parameters / 1e6)
    assert found["ERM", "GFLOPs per image"].mean == pytest.approx(2 * multiply_adds / 1e9, rel=0.01)

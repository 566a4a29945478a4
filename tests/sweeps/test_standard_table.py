"""The `swad` protocol, and the sweep files of the field's standard table."""

import itertools

import pytest
from helpers import PLUGIN, ROOT, cli

from dgfreq.errors import UserError
from dgfreq.spec import RunSpec, Site
from dgfreq.sweeps.config import Sweep
from dgfreq.sweeps.plan import plan
from dgfreq.tasks.config import convert, read_toml
from dgfreq.training.settings import Settings


def settings(dataset, draw=0):
    return Settings.of(RunSpec(dataset, "ERM", (0,), "swad", {}, hparams_seed=draw), Site("."))


def test_the_draws_go_through_the_grid_once():
    names = ("lr", "resnet_dropout", "weight_decay", "batch_size")
    drawn = [tuple(settings("PACS", draw).hparams[name] for name in names) for draw in range(1, 19)]
    grid = itertools.product((1e-5, 3e-5, 5e-5), (0, 0.1, 0.5), (1e-6, 1e-4), [32])
    assert sorted(drawn) == list(grid)


@pytest.mark.parametrize(
    ("dataset", "steps", "every"),
    [("PACS", 5001, 100), ("VLCS", 5001, 50), ("DomainNet", 15001, 500)],
)
def test_it_trains_as_the_papers_do(dataset, steps, every):
    own = settings(dataset)
    assert (own.hparams["backbone"], own.hparams["freeze_bn"]) == ("resnet50", True)
    assert (own.steps, own.evaluate_every) == (steps, every)


def test_each_dataset_gets_its_chosen_values():
    path = ROOT / "sweeps" / "standard_resnet50_chosen.toml"
    runs = plan(convert(read_toml(path), Sweep, path), Site("."))
    lambdas = {(r.dataset, r.hparams["miro_lambda"]) for r in runs if r.algorithm == "MIRO"}
    assert len(lambdas) == 5 and {("VLCS", 0.01), ("DomainNet", 0.1)} < lambdas
    with pytest.raises(UserError, match="Did you mean 'PACS'"):
        plan(Sweep(datasets=["PACS"], hparams={"ERM": {"PASC": {"lr": 1}}}), Site("."))


@pytest.mark.slow
def test_the_plan_estimates_its_time_from_earlier_runs(tmp_path):
    flags = ("launch", "--plugin", PLUGIN, "--datasets", "Tiny", "--algorithms", "ERM")
    flags += ("--test_envs", 0, "--single_test_envs", "--n_hparams", 1, "--output_dir", tmp_path)
    flags += ("--hparams", {"backbone": "convnet"})
    assert "will take about" not in cli("sweep", *flags, "--n_trials", 1).stdout
    assert "They will take about" in cli("sweep", *flags, "--n_trials", 9, "--dry_run").stdout

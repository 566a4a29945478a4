"""`dgfreq adapt`, on real sweeps."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import PLUGIN, cli, records, run_folders, write_plugin
from torch import nn

import dgfreq
from dgfreq.adaptation import Adapter
from dgfreq.datasets import Data
from dgfreq.training.evaluation import logits_on

METHODS = ("adabn", "tent", "t3a", "amplitude", "feature_amplitude")
LAUNCH = ("launch", "--datasets", "Tiny", "--test_envs", 0, "--n_trials", 1, "--single_test_envs")
LAUNCH += ("--hparams", {"backbone": "resnet20", "batch_size": 4}, "--precision", "fp32")
SHIFT = """
from dgfreq.adaptation import Adapter
from dgfreq.registry import ADAPTERS

@ADAPTERS.register
class Shift(Adapter):
    SETTINGS = ({"sign": -1}, {"sign": 1}, {"sign": 0})

    def source_statistics(self, batches):
        return {"level": next(batches).mean()}

    def predict(self, images):
        bright = images.mean((1, 2, 3)) - self.level
        return self.settings["sign"] * bright[:, None] * bright.new_tensor([-1, 1])
"""
pytestmark = pytest.mark.slow


def adapted(sweep, method):
    (folder,) = sweep.glob(f"{method}-*")
    return folder


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapted")
    flags = ("--plugin", PLUGIN, "--algorithms", "ERM", "--n_hparams", 2, "--output_dir", root)
    cli("sweep", *LAUNCH, *flags)
    cli("adapt", "--input_dir", root, "--method", *METHODS, "--batch_size", 5)
    return root


@pytest.mark.slow
def test_each_is_a_row_that_says_what_it_has_seen(sweep, call):
    text = call("leaderboard", "--input_dir", sweep, "--tables", "accuracy", "differences")
    assert "(a) Has seen unlabelled target images, in shuffled batches of 5." in text
    assert "Unequal" not in text
    for method, title in zip(METHODS, ("AdaBN", "Tent", "T3A", *METHODS[3:]), strict=True):
        row = next(line for line in text.splitlines() if f"ERM + {title} " in line)
        assert f"{100 * records(adapted(sweep, method))[0]['env0_in_acc']:.1f}" in row
        assert ("(a)" in row) == ("amplitude" not in method)
        assert f"ERM + {title} - ERM" in text


def test_the_selected_draw_is_adapted_and_every_image_is_scored(sweep):
    draws = [run for run in run_folders(sweep) if "members" not in records(run)[0]]
    best = max(
        draws, key=lambda run: max((r["val_acc"], r["args"]["hparams_seed"]) for r in records(run))
    )
    plain = dgfreq.predictions(best)
    for method in METHODS:
        assert records(folder := adapted(sweep, method))[0]["members"] == [best.name]
        assert list(dgfreq.predictions(folder)["image"]) == list(plain["image"])
        assert not np.allclose(dgfreq.predictions(folder)["confidence"], plain["confidence"])


@pytest.mark.parametrize("method", METHODS)
def test_after_pruning_a_fresh_model_gives_the_stored_predictions(sweep, method, tmp_path, call):
    from dgfreq.registry import load_plugins
    from dgfreq.spec import RunSpec, Site
    from dgfreq.training.settings import Settings
    from dgfreq.training.splits import make_splits

    copy = shutil.copytree(sweep, tmp_path / "copy")
    call("sweep", "prune", "--output_dir", copy, "--skip_confirmation")
    spec = RunSpec("Tiny", "ERM", (0,), "domainbed")
    dataset = Settings.of(spec, Site(plugins=load_plugins([str(PLUGIN)]))).dataset
    rows = make_splits(spec, dataset, data := dataset.load()).inside[0]
    model, stored = dgfreq.load(adapted(copy, method)), dgfreq.predictions(adapted(copy, method))
    if model.SEES_TARGET:
        rows = rows[np.random.default_rng(model.EVAL_SEED).permutation(len(rows))]
    images = torch.tensor(data.images.array[rows]).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        confidence = torch.cat([model(batch) for batch in images.split(5)]).softmax(1).amax(1)
    expected = stored.set_index("image").loc[list(map(str, rows)), "confidence"]
    np.testing.assert_allclose(confidence, expected, atol=2e-3)


@pytest.mark.slow
def test_a_plugin_adapts_a_plugins_runs_and_its_edit_supersedes_the_row(tmp_path):
    method = write_plugin(tmp_path / "method.py", "Mine", "pass")
    flags = ("--plugin", PLUGIN, *method, "--algorithms", "Mine", "--n_hparams", 1)
    cli("sweep", *LAUNCH, *flags, "--output_dir", root := tmp_path / "sweep")
    (plugin := tmp_path / "shift.py").write_text(SHIFT)
    command = ("adapt", "--input_dir", root, "--plugin", plugin, "--method", "Shift")
    cli(*command)
    (record,) = records(adapted(root, "Shift"))
    assert (record["adapter_settings"], record["env0_in_acc"]) == ({"sign": 1}, 1.0)
    plugin.write_text(SHIFT.replace("[-1, 1]", "[-2, 2]"))
    assert "Mine + Shift (superseded)" in cli(*command).stdout
    assert len(list(root.glob("Shift-*/done"))) == 2
    said = cli("sweep", "bundle", "--output_dir", root, "--to", tmp_path / "bundle").stdout
    assert "No source was kept for the adapter Shift" in said


def test_a_bundle_repeats_it_at_its_batch_size(sweep, call, tmp_path):
    said = call("sweep", "bundle", "--output_dir", sweep, "--to", tmp_path / "bundle")
    assert "adapter" not in said
    assert "--method tent --batch_size 5\n" in (tmp_path / "bundle" / "README.md").read_text()


def test_bad_requests_are_refused_before_any_work(sweep, call):
    assert "tent" in call("adapt", "--input_dir", sweep, "--method", "Tent", status=1)
    flags = ("--method", "tent", "--batch_size", 0)
    assert "at least 1" in call("adapt", "--input_dir", sweep, *flags, status=1)


def test_each_domain_of_a_pooled_test_set_starts_afresh():
    class Counter(Adapter):
        seen = 0

        def predict(self, images):
            self.seen += len(images)
            return torch.stack(
                [images.mean((1, 2, 3)) * 255, torch.full([len(images)], self.seen)], 1
            )

    pixels = np.arange(9, dtype=np.uint8).reshape(9, 1, 1, 1) * np.ones((1, 8, 8, 3), np.uint8)
    labels = np.zeros(9, int)
    data = Data.from_arrays([(pixels[:6], labels[:6]), (pixels[6:], labels[6:])], "ab")
    model, rows = nn.Identity(), np.array([7, 0, 5, 8, 1, 2, 6, 3, 4])
    model.input_shape, model.num_classes = (3, 8, 8), 2
    identity, seen = logits_on(Counter(model, {}, batch_size=4), data, rows).T
    assert identity.round().tolist() == rows.tolist()
    by_domain = pd.Series(seen).groupby(rows >= 6).apply(sorted).tolist()
    assert by_domain == [[4, 4, 4, 4, 6, 6], [3, 3, 3]]

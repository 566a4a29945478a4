"""The probed head of `shared_start`."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from dgfreq.spec import RunSpec, Site
from dgfreq.training.evaluation import batches
from dgfreq.training.experiment import Experiment
from dgfreq.training.settings import Settings
from dgfreq.training.shared_head import probe_head

HPARAMS = {"backbone": "convnet", "image_size": 16, "shared_start": True}


def probed(algorithm, draw):
    spec = RunSpec("MiniDigits", algorithm, (0,), "domainbed", HPARAMS, draw, seed=draw)
    settings = Settings.of(spec, Site())
    experiment = Experiment(settings, settings.dataset.load(), torch.device("cpu"), "fp32")
    probe_head(experiment, False)
    return experiment


@pytest.mark.slow
def test_every_draw_gets_the_logistic_regression_on_the_training_images():
    experiment, other = probed("ERM", 1), probed("FACT", 2).algorithm
    model, rows = experiment.algorithm.eval(), np.concatenate(experiment.splits.training)
    with torch.no_grad():
        images = (part for _, part in batches(model, experiment.data, rows))
        features = torch.cat(list(map(model.network.featurizer, images)))
        found = model.network.classifier(features).softmax(1).numpy()
    oracle = LogisticRegression(tol=1e-6, max_iter=1000).fit(features, experiment.data.labels[rows])
    np.testing.assert_allclose(found, oracle.predict_proba(features), atol=0.02)
    heads = [module for module in other.modules() if isinstance(module, torch.nn.Linear)]
    assert len(heads) == 2  # With the teacher's.
    assert all(torch.equal(head.weight, model.network.classifier.weight) for head in heads)


@pytest.mark.slow
def test_a_run_starts_from_it_and_has_another_row_than_one_that_does_not(call, tmp_path):
    from helpers import PLUGIN, records

    for name, more in ("probed", {}), ("random", {"probe_start": False}):
        flags = "--dataset", "Tiny", "--plugin", PLUGIN, "--steps", 1, "--algorithm", "ERM"
        hparams = HPARAMS | {"lr": 1e-6} | more
        call("train", *flags, "--hparams", hparams, "--output_dir", tmp_path / name)
    (probed,), (random,) = records(tmp_path / "probed"), records(tmp_path / "random")
    assert probed["val_loss"] < 0.6 < random["val_loss"] and probed["row_id"] != random["row_id"]

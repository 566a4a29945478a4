"""`dgfreq.fit`, and cells that are run more than once."""

import signal

import pytest
import torch
from helpers import PLUGIN, records

import dgfreq
from dgfreq.errors import UserError

CELL = """
from dgfreq.algorithms import ERM
from dgfreq.registry import ALGORITHMS

@ALGORITHMS.register
class InACell(ERM):
    def losses(self, images, labels):
        return super().losses(images, labels) | {"version": VERSION}
"""
TINY = {"plugin": PLUGIN, "dataset": "Tiny", "steps": 2, "test_envs": [1]}


def test_an_edited_cell_trains_anew(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handler, runs = signal.getsignal(signal.SIGINT), []
    for version in (1, 2):
        exec(CELL.replace("VERSION", str(version)), {"__name__": "a_notebook"})
        runs.append(run := dgfreq.fit("InACell", hparams={"lr": 0.002}, **TINY))
        assert run.records["version"].tolist() == [version] * 2
    assert signal.getsignal(signal.SIGINT) is handler
    assert len({run.records["row_id"][0] for run in runs}) == 2
    assert (records(run.path)[0]["hparams"]["lr"], run.path.name) == (0.002, "train_output_2")
    assert run.model()(torch.rand(3, 3, 16, 16)).shape == (3, 2)
    assert set(run.predictions().query("split == 'test'")["domain"]) == {"b"}

    again = {"output_dir": runs[0].path, "hparams": {"lr": 0.002}} | TINY
    with pytest.raises(UserError, match="may have been edited"):
        dgfreq.fit("InACell", **again)
    assert dgfreq.fit("InACell", same_code=True, **again) == runs[0]


def test_a_cell_cannot_replace_a_built_in_and_a_wrong_flag_is_an_error(tmp_path):
    with pytest.raises(UserError, match="is taken"):
        exec(CELL.replace("InACell", "SAM"), {"__name__": "a_notebook"})
    with pytest.raises(UserError, match="takes the flags"):
        dgfreq.fit(output_dir=tmp_path, stepz=3)

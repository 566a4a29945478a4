"""What the trainer does for every method, whichever of its functions the method overrides."""

import itertools
import textwrap

import numpy as np
import pytest
import torch
from helpers import PLUGIN, assert_same_run, records, stop_at, weights, write_plugin

from dgfreq.algorithms import ERM
from dgfreq.registry import DATASETS, load_plugins
from dgfreq.spec import RunSpec, Site
from dgfreq.training.experiment import Experiment
from dgfreq.training.settings import Settings

TINY = ("train", "--plugin", PLUGIN, "--dataset", "Tiny", "--checkpoint_freq", 1)
NUMBERS = itertools.count()


@pytest.fixture
def method(tmp_path):
    """From the body of a subclass of ERM to the command that trains it."""

    def write(body, header="", **hparams):
        name = f"Contract{next(NUMBERS)}"
        plugin = write_plugin(tmp_path / f"{name.lower()}.py", name, body, header)
        hparams = {"batch_size": 4} | hparams
        return *TINY, *plugin, "--algorithm", name, "--hparams", hparams, "--output_dir"

    return write


@pytest.mark.parametrize(
    "ending",
    [
        "self.optimizer.step()",
        "self.optimizer.step(); self.steps += 1",
        "self.optimizer.step(); self.steps += 1; self.after_step()",
        "self.finish_update()",
        "super().update(minibatches); super().update(minibatches)",
    ],
)
@pytest.mark.slow
def test_each_step_is_counted_once(call, method, tmp_path, ending):
    body = f"""
    calls = total = 0

    def after_step(self):
        self.calls, self.total = self.calls + 1, self.total + self.steps

    def update(self, minibatches, unlabeled=None):
        seen = dict(seen=self.steps, calls=self.calls, total=self.total)
        self.domain_losses(minibatches)["loss"].backward()
        {ending}
        return seen
    """
    call(*method(body), tmp_path / "run", "--steps", 4)
    found = [(line["seen"], line["calls"], line["total"]) for line in records(tmp_path / "run")]
    assert found == [(0, 0, 0), (1, 1, 1), (2, 2, 3), (3, 3, 6)]


ADVERSARY = """
def build(self):
    super().build()
    self.critic = torch.nn.Linear(self.network.featurizer.n_outputs, 2)
    {build}

def make(self):
    return torch.optim.Adam(self.critic.parameters(), lr=0.01)

def update(self, minibatches, unlabeled=None):
    {update}
    images, labels = map(torch.cat, zip(*minibatches))
    features = self.network.featurizer(images)
    before = self.critic.weight.clone()
    self.zero_grad()
    loss = cross_entropy(self.network.classifier(features), labels)
    (loss - 0.1 * cross_entropy(self.critic(features), labels)).backward()
    self.optimizer.step()
    moved = (self.critic.weight - before).abs().max()
    self.zero_grad()
    cross_entropy(self.critic(features.detach()), labels).backward()
    optimizer.step()
    return dict(loss=loss, moved=moved, rate=optimizer.param_groups[0]["lr"])
"""
PLACES = {
    "attribute": ("self.second = self.make()", "optimizer = self.second"),
    "made_after_ours": ("self.optimizer; self.second = self.make()", "optimizer = self.second"),
    "list": ("self.all = [self.make(), self.make()]", "optimizer = self.all[self.steps % 2]"),
    "dictionary": ("self.all = {'a': (self.make(),)}", "optimizer = self.all['a'][0]"),
    "submodule": ("self.critic.second = self.make()", "optimizer = self.critic.second"),
    "closure": ("made = self.make(); self.get = lambda: made", "optimizer = self.get()"),
    "global": ("KEPT[id(self)] = self.make()", "optimizer = KEPT[id(self)]"),
    "first_update": ("self.second = None", "optimizer = self.second = self.second or self.make()"),
    "every_update": ("", "optimizer = self.second = self.make()"),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.slow
def test_an_optimiser_is_found_wherever_it_is_kept(call, method, tmp_path, monkeypatch, place):
    build, update = PLACES[place]
    header = "from torch.nn.functional import cross_entropy\nKEPT = {}"
    flags = method(ADVERSARY.format(build=build, update=update), header, warmup_steps=4)
    call(*flags, tmp_path / "whole", "--steps", 5)
    lines = records(tmp_path / "whole")
    assert [line["moved"] for line in lines] == [0] * 5
    assert [line["rate"] for line in lines] == pytest.approx([0.0025, 0.005, 0.0075, 0.01, 0.01])
    stop_at(monkeypatch, 2)
    for status in (130, 0):
        call(*flags, tmp_path / "cut", "--steps", 5, status=status)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_a_state_saved_when_our_optimiser_held_everything_still_loads():
    class Critic(ERM):
        def build(self):
            self.critic = torch.nn.Linear(3, 3)  # First, so that every position shifts.
            super().build()
            self.second = torch.optim.Adam(self.critic.parameters())

    method = Critic((3, 16, 16), 2, 1, {"backbone": "convnet", "pretrained": False})
    old = torch.optim.Adam(method.parameters())
    sum(parameter.square().sum() for parameter in method.parameters()).backward()
    old.step()
    state = {"weights": method.state_dict(), "optimizer": old.state_dict(), "steps": 1}
    method.load_training_state(state)
    assert set(method.optimizer.state) == set(method.network.parameters())
    for parameter, moments in method.optimizer.state.items():
        assert torch.equal(moments["exp_avg"], old.state[parameter]["exp_avg"])


@pytest.mark.slow
def test_an_optimiser_of_images_is_left_alone_and_one_that_no_schedule_reaches_is_refused(
    call, method, tmp_path
):
    body = """
    def update(self, minibatches, unlabeled=None):
        noise = torch.nn.Parameter(torch.zeros(()))
        (-5 * noise).backward()
        torch.optim.SGD([noise], lr=3).step()
        return {} | {"noise": noise}
    """
    settings = {"warmup_steps": 2, "grad_clip": 0.1}
    assert "no schedule reaches" in call(*method(body, **settings), tmp_path / "a", status=1)
    body = body.replace("{}", "super().update(minibatches)")
    call(*method(body, **settings), tmp_path / "b", "--steps", 3)
    assert [line["noise"] for line in records(tmp_path / "b")] == [15] * 3


def test_a_position_in_minibatches_is_always_the_same_domain():
    spec = RunSpec("MiniDigits", "CORAL", (0,), "paper", {"batch_size": 4, "image_size": 16})
    settings = Settings.of(spec, Site())
    data = settings.dataset.load()
    data.labels = np.repeat(np.arange(4), list(map(len, data.domains)))
    run, lacking = Experiment(settings, data, torch.device("cpu"), "fp32"), 0
    for step in range(8):
        labels = [set(part.tolist()) for _, part in run.minibatches(step)]
        assert len(labels) == 3 and all(part <= {i} for i, part in enumerate(labels, 1))
        lacking += set() in labels
        assert run.step(step)["loss"].isfinite()
    assert lacking


@pytest.mark.parametrize(
    ("function", "result", "message"),
    [
        ("losses", "loss", "losses must return a dictionary"),
        ("losses", "{'total': loss}", 'must return a "loss" that has a gradient'),
        ("losses", "{'loss': loss.detach()}", 'must return a "loss" that has a gradient'),
        ("losses", "{'loss': loss, 'each': labels}", "'each' is of shape (8,)"),
        ("update", "None", "update must return a dictionary"),
        ("update", "{'loss': loss, 'mode': 'a'}", "'mode' is a str"),
        ("update", "{'loss': loss}", "weights are the same after 6 steps"),
    ],
)
@pytest.mark.slow
def test_a_mistake_gets_one_line_that_names_it(call, method, tmp_path, function, result, message):
    starts = {
        "losses": "def losses(self, images, labels):",
        "update": "def update(self, minibatches):\n    images, labels = minibatches[0]",
    }
    ending = f"loss = super().losses(images, labels)['loss']\nreturn {result}"
    body = f"{starts[function]}\n{textwrap.indent(ending, '    ')}"
    error = call(*method(body, backbone="resnet20"), tmp_path / "run", status=1)
    assert message in error and "Contract" in error and len(error.strip().splitlines()) == 1
    assert not (tmp_path / "run" / "done").exists()


def test_a_mean_over_an_empty_domain_is_named_as_the_cause(call, method, tmp_path):
    body = """
    def domain_losses(self, minibatches):
        return {"loss": sum(self.losses(*pair)["loss"] for pair in minibatches)}
    """
    error = call(*method(body, batch_size=1), tmp_path / "run", "--protocol", "paper", status=1)
    assert "Skip the empty pairs" in error


@pytest.mark.slow
def test_a_gradient_that_was_flattened_and_put_back_gives_the_same_step(call, method, tmp_path):
    body = """
    def update(self, minibatches, unlabeled=None):
        losses = self.backward(minibatches)
        for weight in self.parameters():
            weight.grad = weight.grad.flatten().view(weight.shape)
        self.finish_update()
        return losses
    """
    call(*method(body), tmp_path / "by_hand", "--steps", 2)
    call(*method("pass"), tmp_path / "plain", "--steps", 2)
    torch.testing.assert_close(weights(tmp_path / "by_hand"), weights(tmp_path / "plain"))


def test_a_dataset_that_is_not_square_is_refused(call, tmp_path, monkeypatch):
    load_plugins([str(PLUGIN)])
    monkeypatch.setattr(DATASETS.get("Tiny"), "INPUT_SHAPE", (3, 16, 48))
    assert "to a square" in call(*TINY, "--output_dir", tmp_path, status=1)

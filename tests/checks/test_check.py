"""`dgfreq check`, on sound methods and on methods with a planted bug."""

import inspect
import os
from pathlib import Path

import pytest
from helpers import BUILT_IN_METHODS, ROOT, TINY, cli, write_plugin

from dgfreq.checks import training
from dgfreq.registry import ALGORITHMS

PLANTED = Path(__file__).with_name("planted.py")
SMALL = "--hparams", {"backbone": "convnet32", "image_size": 16}
CAUSES = {
    "RunningLoss": "The state in `self.running`",
    "LateCounter": "The state in `self.count`",
    "SharedBank": "The state in `self.bank`",
    "LostScheduler": "`self.decay.last_epoch`",
    "GlobalGenerator": "a random generator other than",
    "UnsavedBias": "other logits than the trained one. It lacks `self.prior`",
    "BatchMean": "depends on the other images in its batch",
    "Remembers": "depends on what was predicted before",
    "WrongSign": "It does not learn",
    "UnusedHead": "never get a gradient",
    "ForgottenStep": "get a gradient, but never move",
    "UnreadValue": "The hyperparameter smoothing",
    "DetachedPenalty": "The hyperparameter weight",
    "HostNoise": "stayed on the host",
    "HostAnchor": "stayed on the host",
    "HostGenerator": "draws from `self.rng` without",
    "ReadsWithNumPy": "Call `.cpu()` first",
    "InsistsOnCUDA": "It would fail on a CPU",
}


@pytest.mark.parametrize("name", CAUSES)
@pytest.mark.slow
def test_it_names_the_cause_and_its_line(call, monkeypatch, name):
    monkeypatch.setattr(training, "_MOST_STEPS", 60)
    error = call("check", "--plugin", PLANTED, "--algorithm", name, *SMALL, status=1)
    (finding,) = (line for line in error.splitlines() if CAUSES[name] in line)
    lines, first = inspect.getsourcelines(ALGORITHMS.get(name))
    for number, line in enumerate(lines, first):
        assert "# here" not in line or f"planted.py:{number})" in finding
    assert len(error.splitlines()) <= 3  # At most one more finding, of the same cause.


@pytest.mark.slow
@pytest.mark.parametrize("name", [*BUILT_IN_METHODS, "ZeroShot"])
def test_every_built_in_method_passes(call, name):
    flags = () if name in ("ERM", "HARS", "AFA", "ZeroShot") else SMALL  # The smaller is quicker.
    assert call("check", "--algorithm", name, *flags).count("ok  ") == 7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plugin", "name"),
    [(PLANTED, "Careful"), (ROOT / "algorithms" / "feature_hints.py", "FeatureHints")]
    + [(ROOT / "tests/bridge/from_the_guide.py", f"Guide{k}") for k in ("DANN", "MLDG", "Fish")],
)
def test_sound_plugins_pass(call, plugin, name):
    assert call("check", "--plugin", plugin, "--algorithm", name, *SMALL).count("ok  ") == 7


@pytest.mark.slow
def test_it_leaves_no_files(tmp_path):
    (plugin := tmp_path / "mine.py").write_text((ROOT / "algorithms/adversarial.py").read_text())
    assert plugin.read_text().partition("\n\n")[2] in (ROOT / "docs/adding-a-method.md").read_text()
    env = os.environ | dict.fromkeys(("HOME", "TMPDIR", "DGFREQ_CACHE"), str(tmp_path))
    cli("check", "--plugin", plugin, "--algorithm", "Adversarial", env=env, cwd=tmp_path)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [plugin]


@pytest.mark.slow
def test_a_launch_checks_each_new_version_of_a_plugin(tmp_path):
    body = """
    scale = 1.0

    def losses(self, images, labels):
        assert self.hparams["backbone"] != "NONE"
        self.scale *= 1.0
        return {"loss": self.scale * super().losses(images, labels)["loss"]}
    """
    flags = "launch", *TINY, *write_plugin(plugin := tmp_path / "mine.py", "Mine", body)
    flags += (
        "--algorithms",
        "Mine",
        "--n_trials",
        1,
        "--test_envs",
        0,
        "--output_dir",
        tmp_path / "s",
    )
    plugin.write_text(plugin.read_text().replace("*= 1.0", "*= 0.5"))
    assert "The state in `self.scale`" in cli("sweep", *flags, status=1).stderr
    assert not (tmp_path / "s").exists()
    cli("sweep", *flags, "--skip_check")
    assert "1 done" in cli("sweep", *flags, "--dry_run").stdout  # That version is known.
    plugin.write_text(plugin.read_text().replace("NONE", "resnet20"))
    assert "note: Mine was not checked" in cli("sweep", *flags, "--dry_run").stdout

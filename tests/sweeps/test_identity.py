"""A run is its experiment: its resolved settings, its data and the code of its method."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import PLUGIN, ROOT, assert_same_run, records, run_folders, stop_at, write_plugin

from dgfreq import registry
from dgfreq.algorithms import ERM
from dgfreq.protocols.recipes import RECIPES
from dgfreq.reporting import dataframe
from dgfreq.runs.collect import collect
from dgfreq.runs.manifest import Manifest, read_manifest
from dgfreq.spec import RunSpec, Site
from dgfreq.sweeps.config import Sweep
from dgfreq.sweeps.plan import plan
from dgfreq.sweeps.preflight import Preflight
from dgfreq.training import hardware
from dgfreq.training.settings import Settings
from dgfreq.training.splits import make_splits

ONE = ("--single_test_envs", "--n_hparams", 1, "--test_envs", 0, "--n_trials", 1)
TINY = ("--plugin", PLUGIN, "--datasets", "Tiny", *ONE)
METHODS = '''"""Two methods."""
import torch
from dgfreq.algorithms import ERM
from dgfreq.hparams import Fixed
from dgfreq.registry import ALGORITHMS
import helper_of_methods

WEIGHT = 2
UNUSED = 1

def darker(images):
    return images / 2  # Half as bright.

@ALGORITHMS.register
class First(ERM):
    """Trains on dark images."""
    HPARAMS = ERM.HPARAMS | {"own": Fixed(default=1, doc="Does nothing.")}

    def losses(self, images, labels):
        return super().losses(helper_of_methods.shifted(darker(images)), labels)

@ALGORITHMS.register
class Second(ERM):
    def losses(self, images, labels):
        return super().losses(images * WEIGHT, labels)
'''
HELPER = "def shifted(images):\n    return images + 0.1\n"


@pytest.fixture
def methods(tmp_path):
    (folder := tmp_path / "mine").mkdir()
    (folder / "two_methods.py").write_text(METHODS)
    (folder / "helper_of_methods.py").write_text(HELPER)
    return folder / "two_methods.py"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def rows(sweep):
    """The number of seeds in each row's first cell."""
    frame = dataframe(sweep, rules=["training_domain"], kinds=["accuracy"]).query("column == 'a'")
    return sorted(zip(frame["algorithm"], frame["seeds"], strict=True))


@pytest.mark.slow
def test_an_edit_trains_that_method_alone_and_never_shares_a_cell(launch, call, methods, tmp_path):
    flags, sweep = (
        (*TINY, "--plugin", methods, "--algorithms", "First", "Second"),
        tmp_path / "sweep",
    )
    launch(*flags)
    edit(methods, "Half as bright", "Dark")
    assert "2 done" in launch(*flags)
    edit(methods, "darker(images)), labels", "darker(images + 1)), labels")
    assert "1 to do" in launch(*flags, "--dry_run")
    assert not read_manifest(sweep).superseded
    text = launch(*flags, "--n_trials", 2)
    assert "The code of First changed (edited: two_methods.py" in text
    assert "1 done, 0 queued or running, 0 diverged, 3 to do" in text
    assert "superseded" in call("leaderboard", "--input_dir", sweep)
    assert rows(sweep) == [("First", 1), ("First", 2), ("Second", 2)]
    assert "4 runs: 4 done" in call("sweep", "status", "--output_dir", sweep)

    edit(methods, "images + 1", "images")
    assert "2 done" in launch(*flags)
    assert len(read_manifest(sweep).superseded) == 2


@pytest.mark.slow
def test_same_code_keeps_the_runs_and_is_recorded(launch, methods, tmp_path):
    flags, sweep = (*TINY, "--plugin", methods, "--algorithms", "First"), tmp_path / "sweep"
    launch(*flags)
    edit(methods, "images / 2", "images * 0.5")
    assert "you vouch" in launch(*flags, "--same_code")
    assert "1 done, 0 queued or running, 0 diverged, 1 to do" in launch(*flags, "--n_trials", 2)
    assert rows(sweep) == [("First", 2)]
    assert sorted(records(run)[-1]["vouched"] for run in run_folders(sweep)) == [False, True]
    assert [state.vouched for state in read_manifest(sweep).known_code["First"]] == [False, True]


@pytest.mark.slow
def test_a_run_that_waited_through_an_edit_does_not_train(launch, tmp_path):
    body = """
    def after_step(self):
        with open(__file__, "a") as file:
            file.write("\\nprint(1)\\n")
    """
    flags = *TINY, *write_plugin(tmp_path / "restless.py", "Restless", body), "--n_trials", 2
    errors = launch(
        *flags, "--algorithms", "Restless", "--max_parallel", 1, "--skip_check", status=1
    )
    assert "The code of Restless changed after this run was launched" in errors
    assert len(run_folders(tmp_path / "sweep")) == 1


@pytest.mark.slow
def test_a_built_in_is_trained_again_only_when_its_revision_rises(launch, monkeypatch):
    launch(*TINY, "--algorithms", "ERM")
    monkeypatch.setattr("dgfreq.training.code.code_version", lambda: "9.9.9")
    text = launch()
    assert "1 done" in text and "(now 9.9.9)" in text
    monkeypatch.setattr(ERM, "REVISION", 2)
    assert "1 to do" in launch("--same_code")


@pytest.mark.slow
def test_a_plugin_that_only_patches_counts_for_every_method(launch, tmp_path):
    (patch := tmp_path / "a_patch.py").write_text("import torch\ntorch.set_flush_denormal(True)")
    launch(*TINY, "--algorithms", "ERM")
    assert "1 to do" in launch(*TINY, "--algorithms", "ERM", "--plugin", patch, "--dry_run")


@pytest.mark.slow
def test_spelling_and_what_is_kept_do_not_count(launch, call, tmp_path):
    flags = *TINY, "--algorithms", "ERM", "--n_hparams", 2
    launch(*flags)
    precision = records(run_folders(tmp_path / "sweep")[0])[0]["precision"]
    for same in (
        ("--skip_model_save", "--checkpoint_freq", 2, "--steps", 6, "--holdout_fraction", 0.2),
        ("--protocol", "domainbed", "--precision", precision, "--gradient_probe"),
        ("--hparams", {"normalization": "half", "grad_clip": 0, "pretrained": False}),
    ):
        assert "2 done, 0 queued or running, 0 diverged, 0 to do" in launch(*flags, *same)
    # Draw 0 has that rate anyway. Draw 1 does not.
    assert "1 done" in launch(*flags, "--hparams", {"lr": 0.001})
    assert rows(tmp_path / "sweep") == [("ERM", 1), ("ERM", 1)]
    for other in (("--steps", 5), ("--checkpoint_freq", 3), ("--holdout_fraction", 0.3)):
        assert "2 to do" in launch(*flags, *other, "--dry_run")
    assert "cannot add them now" in launch(*flags, "--save_model_every_checkpoint")

    train = "train", "--plugin", PLUGIN, "--dataset", "Tiny", "--output_dir", tmp_path / "run"
    call(*train)
    assert "already finished" in call(*train, "--steps", 6, "--hparams", {"lr": 0.001})
    assert "lr was 0.001, now 0.002" in call(*train, "--hparams", {"lr": 0.002}, status=1)


@pytest.mark.slow
def test_a_copied_sweep_continues_but_runs_no_code_that_is_not_named(launch, methods, tmp_path):
    launch(*TINY, "--plugin", methods, "--algorithms", "First", "--n_trials", 2, "--steps", 3)
    copy = shutil.copytree(tmp_path / "sweep", tmp_path / "copy")
    shutil.rmtree(run_folders(copy)[0])
    assert "Plan: 2 runs of First on Tiny" in launch("--dry_run", into=copy)

    shutil.rmtree(methods.parent)
    command = launch(into=copy, status=1).splitlines()[-1]
    words = shlex.split(command)
    assert words[:4] == ["python", "-m", "dgfreq.sweep", "launch"]
    assert "1 done, 0 queued or running, 0 diverged, 1 to do" in launch(*words[4:], into=copy)
    for pair in zip(run_folders(tmp_path / "sweep"), run_folders(copy), strict=True):
        assert_same_run(*pair)
    assert "lies in the sweep's own folder" in launch(into=copy, status=1)
    assert "2 done, 0 queued or running, 0 diverged, 1 to do" in launch(
        *words[4:], "--n_trials", 3, "--dry_run", into=copy
    )
    assert "torch" in read_manifest(copy).libraries


@pytest.mark.slow
def test_flags_override_a_files_plugin_algorithm(launch, methods, tmp_path):
    text = (
        'datasets = ["MiniDigits"]\nalgorithms = ["ERM", "First"]\n[hparams]\nown = 2\nlr = 0.5\n'
    )
    (file := tmp_path / "s.toml").write_text(text + "[grid.First]\nown = [1, 2]")
    flags = file, *ONE, "--dry_run", "--algorithms"
    assert "note: own left out, with First" in launch(*flags, "ERM")
    assert "Plan: 1 run of ERM" in launch(*flags, "ERM", "--plugin", methods)
    file.write_text('plugins = ["mine/two_methods.py"]\n' + file.read_text())
    assert "Plan: 2 runs of First" in launch(*flags, "First")


def test_a_run_resumed_under_other_code_is_marked(call, tmp_path, monkeypatch):
    flags = "train", "--plugin", PLUGIN, "--dataset", "Tiny", "--output_dir", tmp_path
    stop_at(monkeypatch, 1, 3)
    call(*flags, status=130)
    call(*flags, status=130)
    assert "other code" not in (tmp_path / "out.txt").read_text()
    monkeypatch.setattr("dgfreq.training.code.code_version", lambda: "9.9.9")
    assert "resumed under other code" in call(*flags)
    assert records(tmp_path)[-1]["resumed_from"][0].startswith("dgfreq 0.")
    assert "other code" in call("leaderboard", "--input_dir", tmp_path)


@pytest.mark.parametrize("same_code", [False, True])
@pytest.mark.slow
def test_an_edit_between_two_starts_of_train(call, tmp_path, monkeypatch, same_code):
    name = f"Edited{same_code}"

    def train(factor, *flags, status=0):
        body = f"def losses(self, x, y):\n    return super().losses({factor} * x, y)"
        plugin = write_plugin(tmp_path / f"{name}{factor}.py", name, body)
        registry.ALGORITHMS._classes.pop(name, None)
        flags += "--plugin", PLUGIN, *plugin, "--dataset", "Tiny", "--algorithm", name
        return call("train", *flags, "--output_dir", tmp_path / "run", status=status)

    stop_at(monkeypatch, 3)
    train(1, status=130)
    train(2, *["--same_code"] if same_code else [])
    first, *_, last = records(tmp_path / "run")
    assert (last["code"] == first["code"]) == last["vouched"] == same_code
    assert bool(last["resumed_from"]) != same_code
    assert f"ended before the code of {name} changed" in train(3, status=1)


@pytest.mark.slow
def test_precision_is_decided_once_for_a_sweep(launch, tmp_path, monkeypatch):
    def hardware_with(native):
        chosen = lambda wanted, *_: native if wanted == "auto" else wanted  # noqa: E731
        monkeypatch.setattr(hardware, "choose_precision", chosen)

    hardware_with("fp32")
    launch(*TINY, "--algorithms", "ERM")
    hardware_with("bf16")
    assert "1 done" in launch("--n_trials", 2)
    assert {records(run)[0]["precision"] for run in run_folders(tmp_path / "sweep")} == {"fp32"}


def test_on_a_cluster_the_first_job_decides_the_precision(launch, tmp_path, monkeypatch):
    from dgfreq.sweeps import launch as module

    def two_nodes(work, root, launcher):
        for (name, payload), native in zip(work.payloads.items(), ("fp32", "bf16"), strict=True):
            assert payload["run"].get("precision", "auto") == "auto"
            monkeypatch.setattr(
                hardware,
                "choose_precision",
                lambda asked, *_, n=native: n if asked == "auto" else asked,
            )
            run_task(payload, work.site, root / name, StopFlag())
        return survey(root, work.payloads)

    from dgfreq.signals import StopFlag
    from dgfreq.sweeps.worker import run_task
    from dgfreq.tasks.state import survey

    registry.load_plugins([str(PLUGIN)])
    with monkeypatch.context() as patch:
        patch.setattr(module, "dispatch", two_nodes)
        patch.setattr("dgfreq.tasks.queue.call", lambda *_: "")
        patch.setattr("dgfreq.tasks.slurm.check", lambda *_, **__: [])
        launch(*TINY, "--algorithms", "ERM", "--n_trials", 2, "--command_launcher", "slurm")
    assert {records(run)[0]["precision"] for run in run_folders(tmp_path / "sweep")} == {"fp32"}
    assert "2 done" in launch("--precision", "fp32")


@pytest.mark.slow
def test_a_plan_can_be_withdrawn(launch, call, tmp_path, gate):
    sweep = tmp_path / "sweep"
    flags = *TINY, "--algorithms", "Faulty", "--retries", 0
    launch(*flags, "--n_trials", 3, status=1)
    (gate / "mended").touch()
    launch(*flags)
    assert "unfinished" in call("leaderboard", "--input_dir", sweep)
    assert "Withdrew 2" in call("sweep", "withdraw", "--output_dir", sweep)
    assert "unfinished" not in call("leaderboard", "--input_dir", sweep)
    assert "Plan: 1 run" in launch()
    assert "1 to do" in launch("--n_trials", 2)


def test_a_search_that_nothing_could_choose_from_is_refused(launch):
    flags = "--datasets", "CIFAR10", "--algorithms", "ERM", "--n_hparams", 20
    assert "nothing could choose among 20 draws" in launch(*flags, status=1)


def test_memory_is_estimated_from_the_largest_draw(tmp_path):
    def memory(first, last):
        sweep = Sweep(["MiniDigits"], ["ERM"], None, last, first, 1, True, test_envs=[0])
        return (
            Preflight(tmp_path, Manifest(), Site(), False).check(plan(sweep, Site()), True).memory
        )

    single = [memory(draw, draw + 1) for draw in range(4)]
    assert memory(0, 4) == max(single) > single[-1]


@pytest.mark.parametrize(
    "flags", [("--n_hparams", 2), ("--protocol", "paper", "--hparams", {"epochs": 1, "swad": True})]
)
@pytest.mark.slow
def test_a_record_describes_the_run_that_was_planned(launch, tmp_path, flags):
    launch(*TINY, "--algorithms", "ERM", *flags)
    planned = read_manifest(tmp_path / "sweep").runs
    for run in collect([tmp_path]).runs:
        plan = planned[name := Path(run.path).name]
        assert name == plan.run_id == run.resolved.run_id == run.record.run_id
        assert plan.row_id == run.resolved.row_id == run.record.row_id


@pytest.mark.slow
def test_each_run_continues_with_the_plugins_that_it_was_planned_with(launch, tmp_path):
    (patch := tmp_path / "a_patch.py").write_text("import dgfreq.fourier\ndgfreq.fourier.X = 1")
    launch(*TINY, "--algorithms", "ERM")
    launch(*TINY, "--algorithms", "AmplitudeMix", "--plugin", patch)
    assert "2 done, 0 queued or running, 0 diverged, 0 to do" in launch()
    launch("--n_trials", 2)
    assert rows(tmp_path / "sweep") == [("AmplitudeMix", 2), ("ERM", 2)]
    pieces = sorted(len(records(run)[-1]["code"]) for run in run_folders(tmp_path / "sweep"))
    assert pieces == [1, 1, 2, 2]


@pytest.mark.slow
def test_a_run_continues_as_planned_after_a_default_has_changed(launch, tmp_path, monkeypatch):
    launch(*TINY, "--algorithms", "ERM")
    shutil.rmtree(folder := run_folders(tmp_path / "sweep")[0])
    monkeypatch.setitem(RECIPES["demo"], "augmentation", "none")
    launch()
    assert run_folders(tmp_path / "sweep") == [folder]
    assert records(folder)[-1]["hparams"]["augmentation"] == "crop_jitter"


@pytest.mark.slow
def test_two_plugins_with_one_file_name_are_both_kept(launch, tmp_path):
    flags = []
    for name in ("Alice", "Bob"):
        (tmp_path / name).mkdir()
        flags += write_plugin(tmp_path / name / "method.py", name, "pass")
    launch(*TINY, *flags, "--algorithms", "Alice", "Bob")
    for name in ("Alice", "Bob"):
        shutil.rmtree(tmp_path / name)
    words = shlex.split(launch(status=1).splitlines()[-1])
    assert "2 done, 0 queued or running, 0 diverged, 0 to do" in launch(*words[4:])


@pytest.fixture
def images(unpack, tmp_path):
    for path in sorted(unpack("digits").glob("digits/*/[01]/*"))[::25]:
        (folder := tmp_path / "images" / "/".join(path.parts[-3:-1])).mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(path, folder)
    return tmp_path / "images"


@pytest.mark.slow
def test_a_run_that_waited_while_the_data_was_edited_does_not_train(launch, images, tmp_path):
    image, aside = min(images.glob("*/0/*")), tmp_path / "aside"
    body = f"""
    def after_step(self):
        if self.steps == 2 and not os.path.exists({str(aside)!r}):
            os.link({str(image)!r}, {str(aside)!r})
            os.unlink({str(image)!r})
    """
    flags = *write_plugin(tmp_path / "mover.py", "Mover", body, "import os"), *ONE, "--steps", 2
    flags += "--datasets", "Folder", "--data_dir", images, "--algorithms", "Mover", "--n_trials", 2
    flags += (
        "--hparams",
        {"backbone": "convnet", "image_size": 16},
        "--max_parallel",
        1,
        "--skip_check",
    )
    assert "was planned on other data" in launch(*flags, status=1)
    shutil.copy(aside, image)
    launch(*flags)
    assert (
        len({records(run)[-1]["dataset_fingerprint"] for run in run_folders(tmp_path / "sweep")})
        == 1
    )


def test_class_names_count_where_a_head_is_made_from_them(images):
    def run_ids():
        hparams = {"backbone": "vit_base_patch32_clip_224.openai", "image_size": 32}
        for algorithm in ("ZeroShot", "ERM"):
            spec = RunSpec("Folder", algorithm, (0,), "domainbed", hparams)
            settings = Settings.of(spec, Site(str(images)))
            data = settings.dataset.load()
            yield settings.with_data(data, make_splits(spec, settings.dataset, data)).run.run_id

    numbered = list(run_ids())
    for folder in images.glob("*/*"):
        folder.rename(folder.with_name({"0": "a zero", "1": "the one"}[folder.name]))
    assert [new == old for new, old in zip(run_ids(), numbered, strict=True)] == [False, True]


def test_dgfreqs_version_covers_all_that_computes(tmp_path):
    shutil.copytree(ROOT / "dgfreq", tmp_path / "dgfreq")

    def version():
        script = "from dgfreq.files import code_version; print(code_version())"
        return subprocess.check_output([sys.executable, "-B", "-c", script], cwd=tmp_path)

    before = version()
    edit(tmp_path / "dgfreq" / "protocols" / "inputs.py", "crop_area=0.7", "crop_area=0.6")
    assert version() != before


@pytest.mark.slow
def test_the_best_runs_file_repeats_their_precision(launch, call, tmp_path):
    launch(*TINY, "--algorithms", "ERM", "--precision", "fp32")
    assert 'precision = "fp32"' in call("sweep", "best", "--output_dir", tmp_path / "sweep")

"""Which edits to a user's code are noticed, and for which methods."""

import importlib
import os
import re
import shlex
import shutil
import sys

import pytest
from helpers import PLUGIN, TINY, cli, records, write_plugin

from dgfreq.reporting import dataframe
from dgfreq.spec import RunSpec, Site
from dgfreq.tasks.child import in_child
from dgfreq.training.settings import Settings

HEAD = """import importlib, json, os, sys
from pathlib import Path
from dgfreq.algorithms import ERM, PhaMa
from dgfreq.hparams import Fixed
from dgfreq.registry import ALGORITHMS
HERE = Path(__file__).parent
"""
TWO = """
@ALGORITHMS.register
class A(ERM):
    "The first."
    HPARAMS = ERM.HPARAMS | {"size": Fixed(default=1, doc="Does nothing.")}
    def weight(self):
        return 1  # Light.

@ALGORITHMS.register
class B(ERM):
    def weight(self):
        return 2
"""
ONE_SEED = *TINY, "--test_envs", 0, "--n_trials", 1, "--steps", 2


def case(name, changed, main="", **files):
    """In each file, `<old|new>` marks the edit. main.py and plugin2.py are the plugins."""
    return pytest.param({"main": HEAD + main} | files, changed.split(), id=name)


@pytest.mark.parametrize(
    ("files", "changed"),
    [
        case("comment", "", TWO.replace("Light", "<Light|Heavy>")),
        case("docstring", "", TWO.replace("first", "<first|best>").replace("nothing", "<no|all>")),
        case("layout", "", TWO.replace("return 1", "return <1|(\n1)>")),
        case("script", "", TWO + "if __name__ == '__main__':\n    print(<1|2>)"),
        case("a new method", "", TWO + "<|@ALGORITHMS.register\nclass C(A): pass>"),
        case("one method", "A", TWO.replace("return 1", "return <1|3>")),
        case("a default", "A", TWO.replace("default=1", "default=<1|3>")),
        case("a parent", "A B", TWO.replace("B(ERM)", "B(A)").replace("return 1", "return <1|3>")),
        case(
            "a looked-up method",
            "A B",
            TWO.replace("return 1", "return ALGORITHMS.get(self.x)").replace(
                "return 2", "return <2|3>"
            ),
        ),
        case("a class body's effect", "A B", TWO + "    A.WEIGHT = <1|2>"),
        case("a constant", "A B", TWO + "WEIGHT = <1|2>"),
        case("a helper", "A B", TWO + "import helper", helper="X = <1|2>"),
        case("a file that is not loaded", "", TWO, helper="X = <1|2>"),
        case("by name", "A B", TWO + "importlib.import_module('hel' + 'per')", helper="X = <1|2>"),
        case(
            "by path",
            "A B",
            TWO + "sys.path.insert(0, str(HERE / 'lib')); import deep",
            **{"lib/deep": "X = <1|2>"},
        ),
        case("exec", "A B", TWO + "exec((HERE / 'helper.py').read_text())", helper="X = <1|2>"),
        case(
            "settings", "A B", TWO + "X = json.load(open(HERE / 'x.json'))", **{"x.json": "<1|2>"}
        ),
        case(
            "a library reads",
            "A B",
            TWO + "import numpy; numpy.loadtxt(HERE / 'x.txt')",
            **{"x.txt": "<1|2>"},
        ),
        case("a variable", "A B", TWO + "X = os.getenv('EDITED')"),
        case("a job's variable", "", TWO + "X = os.getenv('SLURM_EDITED')"),
        case(
            "set up by the plugin",
            "A",
            "from helper import A\nA.W = <1|2>\nALGORITHMS.register(A)",
            helper=HEAD + "class A(ERM): pass",
            plugin2=HEAD + "@ALGORITHMS.register\nclass B(ERM): pass",
        ),
        case(
            "a helper that another plugin loaded first",
            "A B",
            "import helper\n@ALGORITHMS.register\nclass A(ERM): pass",
            helper="X = <1|2>",
            plugin2=HEAD + "import helper\n@ALGORITHMS.register\nclass B(ERM): pass",
        ),
        case(
            "another plugin's method",
            "",
            TWO,
            plugin2=HEAD + "from main import A\n@ALGORITHMS.register\nclass C(A): W = <1|2>",
        ),
        case(
            "another plugin's change",
            "A",
            TWO,
            plugin2=HEAD
            + "from main import A\nA.W = <1|2>\n@ALGORITHMS.register\nclass C(ERM): pass",
        ),
        case("a patch of ERM", "A B ERM PhaMa", TWO + "ERM.W = <1|2>"),
        case("a patch of PhaMa", "A B PhaMa", TWO + "PhaMa.losses = lambda *_: <1|2>"),
        case(
            "a patch of a table",
            "A B ERM PhaMa",
            TWO + "from dgfreq.protocols.recipes import RECIPES\nRECIPES['cdes']['lr'] = <1|2>",
        ),
        case(
            "a plugin that registers nothing",
            "A B ERM PhaMa",
            TWO,
            plugin2="import torch; torch.X = <1|2>",
        ),
    ],
)
@pytest.mark.slow
def test_which_edits_change_which_methods(tmp_path, monkeypatch, files, changed):
    def versions(side):
        for name, text in files.items():
            path = tmp_path / f"side{side}" / (name if "." in name else f"{name}.py")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(re.sub(r"<([^<>|]*)\|([^<>]*)>", rf"\{side}", text))
        for name in ("EDITED", "SLURM_EDITED"):
            monkeypatch.setenv(name, str(side))
        plugins = (tmp_path / f"side{side}" / f"{k}.py" for k in ("main", "plugin2") if k in files)
        site = Site(plugins=tuple(map(str, plugins)))
        specs = [RunSpec("MiniDigits", k, (0,), "paper") for k in ("A", "B", "ERM", "PhaMa")]
        return in_child(lambda: {s.algorithm: Settings.of(s, site).run.code for s in specs})

    before, after = versions(1), versions(2)
    assert [name for name in before if before[name] != after[name]] == changed


LATE = {
    "module": ("importlib.import_module('weights_' + 'late').X", "weights_late.py", "X = {}"),
    "file": ("json.loads(Path(__file__).with_name('w.json').read_text())", "w.json", "{}"),
    "variable": ("float(os.environ['LATE'])", "$LATE", "{}"),
}


@pytest.fixture(params=LATE)
def late(request, tmp_path, monkeypatch):
    """The flags of a method that reads a weight only as it trains, and a way to set that."""
    expression, name, text = LATE[request.param]
    (folder := tmp_path / "mine").mkdir()
    body = f"def losses(self, x, y):\n    return super().losses({expression} * x, y)"
    plugin = write_plugin(folder / "late.py", "Late", body, HEAD)

    def set_weight(value):
        if name.startswith("$"):
            monkeypatch.setenv(name[1:], str(value))
        else:
            (folder / name).write_text(text.format(value))

    set_weight(1)
    return (*ONE_SEED, *plugin, "--algorithms", "Late"), set_weight, name


def seeds_by_row(*folders):
    frame = dataframe(folders, rules=["training_domain"], kinds=["accuracy"])
    return dict(frame.query("column == 'a'")[["row", "seeds"]].values)


@pytest.mark.slow
def test_what_a_run_reads_later_counts_too(launch, late, tmp_path):
    flags, set_weight, name = late
    launch(*flags)
    assert "1 done" in launch(*flags, "--dry_run")
    set_weight(2)
    assert f"(edited: {name}" in launch(*flags, "--n_trials", 2)
    assert seeds_by_row(tmp_path / "sweep") == {"Late": 2, "Late (superseded)": 1}
    set_weight(1)
    assert "1 done" in launch(*flags)

    set_weight(3)
    launch(*flags, "--n_trials", 2, into=tmp_path / "other")
    current = {k: n for k, n in seeds_by_row(tmp_path).items() if "superseded" not in k}
    assert sorted(current.values()) == [1, 2] and all(name in label for label in current)

    if not name.startswith("$"):  # The sweep's copy has the file too.
        shutil.rmtree(tmp_path / "mine")
        words = shlex.split(launch(into=tmp_path / "other", status=1).splitlines()[-1])
        assert "2 done" in launch(*words[4:], into=tmp_path / "other")


@pytest.mark.slow
def test_a_run_must_read_what_the_sweeps_other_runs_have_read(launch, tmp_path):
    (weight := tmp_path / "weight.txt").write_text("1")
    body = f"""
    def after_step(self):
        if self.steps == 2:
            Path({str(weight)!r}).read_text()
            os.system("echo 2 > {weight}")
    """
    flags = *ONE_SEED, *write_plugin(tmp_path / "fickle.py", "Fickle", body, HEAD), "--n_trials", 2
    errors = launch(*flags, "--algorithms", "Fickle", "--max_parallel", 1, "--skip_check", status=1)
    assert "The code of Fickle changed after this run was launched" in errors


@pytest.mark.slow
def test_train_notices_another_value_of_a_variable(tmp_path, monkeypatch):
    body = "def after_step(self):\n    os.environ['LATE']"
    flags = *write_plugin(tmp_path / "late.py", "Late", body, HEAD), "--plugin", PLUGIN
    flags += "--dataset", "Tiny", "--algorithm", "Late", "--output_dir", tmp_path / "run"
    monkeypatch.setenv("LATE", "secret")
    cli("train", *flags)
    assert list(records(tmp_path / "run")[-1]["reads"]) == ["$LATE"]
    assert "secret" not in (tmp_path / "run" / "run.json").read_text()
    monkeypatch.setenv("LATE", "other")
    assert "ended before the code of Late changed" in cli("train", *flags, status=1).stderr


def test_a_forks_methods_are_told_apart(domainbed, tmp_path):
    fork = shutil.copytree(
        domainbed / "domainbed",
        tmp_path / "domainbed",
        ignore=shutil.ignore_patterns("test", "results"),
    )
    flags = "launch", *ONE_SEED, "--algorithms", "GroupDRO", "VREx", "--output_dir", tmp_path / "s"
    environment = os.environ | {"DOMAINBED_PATH": str(tmp_path)}
    cli("sweep", *flags, env=environment)
    text = (fork / "algorithms.py").read_text()
    (fork / "algorithms.py").write_text(text.replace("self.q /= self.q.sum()", "pass"))
    output = cli("sweep", *flags, "--dry_run", env=environment).stdout
    assert "The code of GroupDRO changed" in output and "1 done" in output


@pytest.mark.parametrize(
    ("backbone", "is_revised"), [("beit_base_patch16_224", True), ("vit_tiny_patch16_224", False)]
)
def test_lora_has_a_new_revision_where_its_results_changed(backbone, is_revised):
    spec = RunSpec("MiniDigits", "ERM", (0,), "paper", {"backbone": backbone, "trainable": "lora"})
    assert ("lora" in Settings.of(spec, Site()).run.code) == is_revised


def test_a_script_that_imports_its_plugin_first_gets_the_version_that_jobs_get(tmp_path):
    (tmp_path / "helper.py").write_text("X = 1")
    write_plugin(tmp_path / "early.py", "Early", "pass", "import helper")
    (tmp_path / "script.py").write_text("import early")

    def version(first_import):
        sys.path.append(str(tmp_path))
        importlib.import_module(first_import)
        site = Site(plugins=(str(tmp_path / "early.py"),))
        return Settings.of(RunSpec("MiniDigits", "Early", (0,), "paper"), site).run.code

    in_a_job = in_child(lambda: version("json"))
    assert in_child(lambda: version("script")) == in_a_job
    (tmp_path / "helper.py").write_text("X = 22")
    assert in_child(lambda: version("script")) != in_a_job

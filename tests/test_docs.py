"""The manual's commands, examples and catalogues, and the layering that it describes."""

import argparse
import ast
import importlib
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import ROOT, cli, lacking, warm_python

from dgfreq.datasets.description import Description
from dgfreq.registry import ALGORITHMS, DATASETS
from dgfreq.sweeps.config import Sweep
from dgfreq.tasks.config import Launcher, convert

PAGES = sorted(p for glob in ("*.md", "[a-z]*/*.md") for p in ROOT.glob(glob))
LAYERS = "runs fourier augment networks algorithms adaptation datasets training"
LAYERS += " checks tasks reporting sweeps inference analysis bridge"
LEAVES = "cli errors files hparams protocols observer patches registry metrics signals sources spec"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def run_page(page, folder, **variables):
    env = os.environ | variables
    env |= {"PATH": f"{warm_python().parent}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for argv in (["bash", "-e"], "sh"), ([sys.executable], "python"):
        script = "\n".join(blocks(page, argv[1]))
        done = subprocess.run(argv[0], input=script, cwd=folder, env=env, text=True)
        assert done.returncode == 0


@pytest.mark.slow
def test_the_quick_start_runs_as_written(tmp_path):
    run_page(ROOT / "docs" / "quick-start.md", tmp_path)
    assert (tmp_path / "first_sweep" / "analysis" / "bands.png").exists()
    for python in blocks(ROOT / "docs" / "leaderboards.md", "python"):
        subprocess.run([sys.executable, "-c", python], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_a_spreadsheet_becomes_a_table_of_macro_f1_by_site(tmp_path, capfd):
    run_page(ROOT / "docs" / "studies.md", tmp_path)
    table = r"colon: macro-F1.*by subject.*Leeds +Oslo +Porto +Avg.*ERM +\d"
    assert re.search(table, capfd.readouterr().out, re.S)


@pytest.mark.slow
def test_the_tutorial_gives_a_page_a_rebuttal_and_a_bundle_that_repeats(tmp_path):
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        lacking("latex", "needs pdflatex and pdftotext")
    for name in ("algorithms", "datasets"):
        shutil.copytree(ROOT / name, tmp_path / name)
    run_page(ROOT / "docs" / "paper.md", tmp_path)
    text = subprocess.check_output(["pdftotext", "paper/paper.pdf", "-"], cwd=tmp_path, text=True)
    assert text.count("\f") == 1
    for words in ("ERM + SWAD", "Ours", "TintedDigits", "ablation", "blur_cutoff", "Training loss"):
        assert words in text
    assert (tmp_path / "paper" / "main_table.tex").read_text().count("textbf") >= 3

    rebuttal = (tmp_path / "paper" / "rebuttal.md").read_text()
    assert re.findall(r"^\| (\w+) .*\| 3 +\| 2 +\|", rebuttal, re.M) == [
        "ERM",
        "CORAL",
        "RandomBlur",
    ]
    assert all(words in rebuttal for words in ("F1", "p=", "GFLOPs"))

    table = cli("leaderboard", "--input_dir", tmp_path / "paper" / "tuned").stdout
    (home := tmp_path / "stranger").mkdir()
    bundle = (tmp_path / "paper" / "bundle").rename(home / "bundle")
    for name in ("algorithms", "datasets", "paper"):
        shutil.rmtree(tmp_path / name)
    assert not [p for p in bundle.rglob("*") if p.is_file() and bytes(tmp_path) in p.read_bytes()]
    run_page(bundle / "README.md", bundle, HOME=str(home), DGFREQ_CACHE=str(home / "cache"))
    for folder in ("runs", "repeat"):
        assert cli("leaderboard", "--input_dir", bundle / folder).stdout == table


@pytest.mark.slow
def test_both_examples_work_in_a_sweep_and_its_leaderboard(tmp_path):
    flags = "--datasets TintedDigits --algorithms RandomBlur --n_hparams 2 --n_trials 1 --steps 40"
    flags += " --test_envs 0 --single_test_envs"
    flags += " --plugin algorithms/my_algorithm.py --plugin datasets/my_dataset.py"
    table = cli("sweep", "launch", *flags.split(), "--output_dir", tmp_path, cwd=ROOT).stdout
    assert re.search(r"yellow.*RandomBlur +\d", table, re.S)


class Parsed(Exception):
    pass


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_commands_files_and_links_are_valid(page, monkeypatch):
    parse = argparse.ArgumentParser.parse_args

    def stop_once_parsed(*args):
        parse(*args)
        raise Parsed

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", stop_once_parsed)
    text = "\n".join(blocks(page, "sh")).replace("\\\n", " ")
    for name, rest in re.findall(r"python -m dgfreq\.(?!bridge)(\w+)(.*)", text):
        words = shlex.split(rest, comments=True)
        words = words[: words.index(">")] if ">" in words else words
        with pytest.raises(Parsed):
            importlib.import_module(f"dgfreq.{name}").main(words)
        assert all((ROOT / w).exists() for w in words if re.match(r"(sweeps|algorithms)/", w))
    for values in map(tomllib.loads, blocks(page, "toml")):
        if "table" in values:
            convert(values, Description, None)
        elif "project" not in values:
            convert(values, Sweep if "datasets" in values else Launcher, None)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (linked := page.parent / (target or page.name)).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", own).replace(" ", "-") for own in headings]


def catalogue_row(name, declared):
    def shown(value):
        return f"{value:g}" if type(value) is float else str(value).lower()

    others = "".join(f"; {tag} {shown(value)}" for tag, value in declared.defaults.items())
    return f"| `{name}` | {shown(declared.default)}{others} | {declared.search()} |"


def test_the_catalogues_are_complete():
    def built_in(registry):
        classes = {name: registry.get(name) for name in registry.names()}
        return {k: cls for k, cls in classes.items() if cls.__module__.startswith("dgfreq.")}

    text = (ROOT / "algorithms" / "README.md").read_text()
    for name, cls in built_in(ALGORITHMS).items():
        assert f"`{name}`" in text
        assert [k for k, v in cls.HPARAMS.items() if catalogue_row(k, v) not in text] == []
    text = (ROOT / "datasets" / "README.md").read_text()
    for name, cls in built_in(DATASETS).items():
        assert [word for word in (name, *cls.HPARAMS) if f"`{word}`" not in text] == []


def test_the_readmes_method_is_the_example():
    (shown,) = blocks(ROOT / "README.md", "python")
    assert shown in (ROOT / "algorithms" / "my_algorithm.py").read_text()


def test_the_reference_is_up_to_date():
    written = runpy.run_path(ROOT / "docs" / "make_reference.py")["reference"]()
    assert "### `mix_amplitude`" in written and "#### `Algorithm.losses`" in written
    page = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert page == written, "Run: python docs/make_reference.py"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_package_imports_only_the_leaves_and_those_above_it():
    allowed = {"__version__", *LEAVES.split()}
    for name in (*LEAVES.split(), *LAYERS.split()):
        allowed.add(name)
        for path in [*(ROOT / "dgfreq" / name).rglob("*.py"), *ROOT.glob(f"dgfreq/{name}.py")]:
            used = {m.split(".")[1] for m in imports(path) if m.startswith("dgfreq.")}
            assert used <= allowed, path


def test_commands_start_without_torch():
    modules = [*LEAVES.split(), "train", "sweep", "leaderboard", "analyze", "sweeps.launch"]
    modules += ["evaluate", "export", "cache", "analysis.report", "analysis.diagnostics.training"]
    code = f"import sys, dgfreq.{', dgfreq.'.join(modules)}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_no_module_is_rewritten():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "dgfreq").rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    assert "__class__" not in {node.attr for node in nodes if isinstance(node, ast.Attribute)}

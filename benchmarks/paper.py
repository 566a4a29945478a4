"""The commands between a sweep and a paper, and the diagnostics.

A "10x" ratio compares the time per run or image. At 1 or more, time grows no faster than the job.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import tomli_w

from benchmarks.commands import fake_sweep
from benchmarks.harness import Case, Setting, Side, command, python
from benchmarks.scaling import image_folder

# With two algorithms, DomainBed's usual sweep of one dataset has 1,200 runs.
_USUAL_RUNS, _IMAGES = 1200, 600


def _on_a_sweep(setting: Setting, runs: int) -> dict[str, Side]:
    sweep = fake_sweep(setting, runs, runs, ours=True)
    table = "--tables", "overall", "--format", "latex"
    return {
        "leaderboard, as LaTeX": command("dgfreq.leaderboard", "--input_dir", sweep, *table),
        "leaderboard --p_values": command("dgfreq.leaderboard", "--input_dir", sweep, "--p_values"),
        "analyze training": setting.fresh("dgfreq.analyze", "training", "--input_dir", sweep),
        "analyze sensitivity": setting.fresh("dgfreq.analyze", "sensitivity", "--input_dir", sweep),
        "sweep best": command("dgfreq.sweep", "best", "--output_dir", sweep),
        "sweep bundle": command(
            "dgfreq.sweep", "bundle", "--output_dir", sweep, "--to", setting.new_folder()
        ),
        "sweep prune": command("dgfreq.sweep", "prune", "--output_dir", sweep, "--dry_run"),
    }


def _describe(folder: Path) -> Path:
    """A description of those images as a table, with two images of each patient."""
    lines = ["file,finding,site,patient"]
    for number, path in enumerate(sorted(folder.glob("*/*/*"))):
        lines.append(f"{path},{path.parent.name},{path.parents[1].name},{number // 2}")
    (table := folder.with_suffix(".csv")).write_text("\n".join(lines))
    columns = {"path": "file", "label": "finding", "domain": "site", "subject": "patient"}
    (file := folder.with_suffix(".toml")).write_text(tomli_w.dumps({"table": table.name} | columns))
    return file


def _on_a_run(setting: Setting, images: int) -> dict[str, Side]:
    data, sweep = _describe(image_folder(setting, images)), setting.new_folder()
    hparams = {"image_size": 64, "backbone": "resnet18", "pretrained": False}
    hparams |= {"shared_start": True, "probe_start": False}
    launch = "dgfreq.sweep launch --test_envs 0 --single_test_envs --n_trials 1 --n_hparams 2"
    flags = *launch.split(), "--data_dir", data, "--hparams", json.dumps(hparams), "--steps", 1
    flags += "--skip_confirmation", "--select_by", "macro_f1", "--algorithms"
    python("-m", *flags, "ERM", "--output_dir", sweep)
    run = next(sweep.glob("*/done")).parent
    every_image = "--input_dir", run, "--max_images", 0
    return {
        "a launch's check of a table": setting.fresh(*flags, "ERM", "--dry_run"),
        "LinearProbe, two draws": setting.fresh(*flags, "LinearProbe"),
        "leaderboard by class": command(
            "dgfreq.leaderboard", "--input_dir", sweep, "--tables", "classes", "--metric", "auroc"
        ),
        "adapt, by Tent": command("dgfreq.adapt", "--input_dir", sweep, "--method", "tent"),
        "average": command("dgfreq.average", "--input_dir", sweep),
        "analyze report": setting.fresh("dgfreq.analyze", "report", *every_image),
        "analyze suppression": setting.fresh("dgfreq.analyze", "suppression", *every_image),
        "analyze confusion": setting.fresh("dgfreq.analyze", "confusion", "--input_dir", run),
        "evaluate": command("dgfreq.evaluate", run, "--data_dir", data),
        "export": setting.fresh("dgfreq.export", run),
        "cache list": command("dgfreq.cache", "list"),
    }


def cases(setting: Setting) -> Iterator[Case]:
    for make, size in ((_on_a_sweep, _USUAL_RUNS), (_on_a_run, _IMAGES)):
        large, small = make(setting, 10 * size), make(setting, size)
        for name in large:
            yield Case(f"10x: {name}", "a tenth", 0.8, large[name], small[name], 1, 10, True)

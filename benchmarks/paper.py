"""The commands between a sweep and a paper, and the diagnostics.

A "10x" ratio compares the time per run or image. At 1 or more, time grows no faster than the job.
"""

import json
from collections.abc import Iterator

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
        "analyze training": setting.fresh("dgfreq.analyze", "training", "--input_dir", sweep),
        "analyze sensitivity": setting.fresh("dgfreq.analyze", "sensitivity", "--input_dir", sweep),
        "sweep best": command("dgfreq.sweep", "best", "--output_dir", sweep),
        "sweep prune": command("dgfreq.sweep", "prune", "--output_dir", sweep, "--dry_run"),
    }


def _on_a_run(setting: Setting, images: int) -> dict[str, Side]:
    data, run = image_folder(setting, images), setting.new_folder()
    hparams = json.dumps({"image_size": 64, "backbone": "resnet18", "pretrained": False})
    flags = "--dataset", "Folder", "--data_dir", data, "--hparams", hparams, "--steps", 1
    python("-m", "dgfreq.train", *flags, "--output_dir", run)
    every_image = "--input_dir", run, "--max_images", 0
    return {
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

"""The commands between a sweep and a paper, and the report.

A "10x" ratio compares the time per run or image. At 1 or more, time grows no faster than the job.
"""

import json
import shutil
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
    return {
        "analyze confusion": setting.fresh("dgfreq.analyze", "confusion", "--input_dir", run),
        "evaluate": command("dgfreq.evaluate", run, "--data_dir", data),
        "export": setting.fresh("dgfreq.export", run),
        "cache list": command("dgfreq.cache", "list"),
    }


def _report(setting: Setting) -> Case:
    """The release trains the runs, since it cannot read ours."""
    sweep = setting.new_folder()
    flags = "--datasets PACS --algorithms ERM PhaMa --protocol paper --n_trials 1 --steps 20"
    own = "--hparams", '{"image_size": 128, "batch_size": 16}', "--data_dir", setting.data_dir
    words = "dgfreq.sweep", "launch", *flags.split(), *own, "--output_dir", sweep
    python("-m", *words, cwd=setting.release)
    shutil.copytree(sweep, theirs := setting.new_folder())
    report = "dgfreq.analyze", "report", "--max_images", 64, "--input_dir"
    sides = setting.fresh(*report, sweep), setting.fresh(*report, theirs, cwd=setting.release)
    return Case("Report on eight ResNet-18 runs at 128 px", "0.1.0", 3, *sides, 1, commands=True)


def cases(setting: Setting) -> Iterator[Case]:
    for make, size in ((_on_a_sweep, _USUAL_RUNS), (_on_a_run, _IMAGES)):
        large, small = make(setting, 10 * size), make(setting, size)
        for name in large:
            yield Case(f"10x: {name}", "a tenth", 0.8, large[name], small[name], 1, 10, True)
    if setting.release and setting.data_dir:
        yield _report(setting)

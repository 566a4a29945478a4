"""Commands that train nothing: start-up, planning, status and leaderboards."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from benchmarks.harness import Case, Extra, Setting, Side, Work, command
from dgfreq.hparams import resolve
from dgfreq.protocols.common import COMMON
from dgfreq.runs.folder import state_folder
from dgfreq.runs.manifest import Manifest
from dgfreq.runs.record import FORMAT_VERSION
from dgfreq.runs.resolved import ResolvedRun
from dgfreq.spec import Site
from dgfreq.sweeps.config import Sweep
from dgfreq.sweeps.plan import plan

_ALGORITHMS = ("ERM", "CORAL")
# With two algorithms and PACS's 10 choices of held-out domains, 20 runs per draw and trial.
_RUNS_PER_DRAW = 20


def fake_sweep(
    setting: Setting, runs: int, finished: int, records: int = 18, ours: bool = False
) -> Path:
    """A sweep folder on PACS whose first runs have records of DomainBed's size.

    The records are DomainBed's kind too. With `ours` they are dgfreq's, beside empty checkpoints.
    """
    root, rng = setting.new_folder(), np.random.default_rng(0)
    draws = min(20, runs // _RUNS_PER_DRAW)
    trials = runs // _RUNS_PER_DRAW // draws
    sweep = Sweep(["PACS"], list(_ALGORITHMS), n_hparams=draws, n_trials=trials)
    specs = {f"{n:016x}": spec for n, spec in enumerate(plan(sweep, Site()))}
    state_folder(root).mkdir(parents=True)
    values: dict[str, Any] = {"hparams": resolve(COMMON, {}), "split": "seeded 80/20"}
    values["domains"] = tuple("ACPS")
    Manifest(runs={k: ResolvedRun(spec=spec, **values) for k, spec in specs.items()}).save(root)
    keys = [f"env{i}_{split}_acc" for i in range(4) for split in ("in", "out")]
    keys += ["loss", "epoch", "step_time", "mem_gb"]
    if ours:
        keys.append("val_acc")
    for name, spec in list(specs.items())[:finished]:
        (folder := root / name).mkdir()
        args = msgspec.structs.asdict(spec) | {"hparams": None, "holdout_fraction": 0.2}
        args["output_dir"] = str(folder)
        shared = {"args": args, "hparams": {f"setting_{n}": rng.random() for n in range(12)}}
        if ours:
            shared |= {"format_version": FORMAT_VERSION, "searched": list(shared["hparams"])}
            shared |= {"protocol": "domainbed", "steps": 300 * (records - 1) + 1}
            shared |= {"domains": list("ACPS"), "evaluate_every": 300}
            for checkpoint in ("selected.pt", "last.pt"):
                (folder / checkpoint).touch()
        lines = (
            json.dumps(shared | dict(zip(keys, values, strict=True)) | {"step": 300 * step})
            for step, values in enumerate(rng.random((records, len(keys))).tolist())
        )
        (folder / "results.jsonl").write_text("\n".join(lines) + "\n")
        (folder / "done").touch()
    return root


def launch_flags(setting: Setting, runs: int) -> list[Any]:
    flags = ["launch", "--datasets", "PACS", "--algorithms", *_ALGORITHMS, "--n_hparams", 20]
    flags += ["--n_trials", runs // _RUNS_PER_DRAW // 20, "--output_dir", setting.new_folder()]
    return [*flags, "--data_dir", setting.data_dir]


def _dry_run(flags: list[Any]) -> Work:
    """The first fills the cache of decoded images, and is not timed."""

    def work() -> Extra:
        argv = [sys.executable, "-m", "dgfreq.sweep", *map(str, flags), "--dry_run"]
        start = time.perf_counter()
        with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
            next(line for line in process.stdout or () if line.startswith("Plan:"))
            shown = time.perf_counter() - start
            process.communicate()
        assert process.returncode == 0
        return Extra({", until the plan is shown": shown})

    work()
    return work


def cases(setting: Setting) -> Iterator[Case]:
    if not setting.domainbed:
        return

    def case(name: str, target: float, ours: Side, *theirs: Any, repeats: int = 3) -> Case:
        script, *words = theirs
        peer = command(f"domainbed.scripts.{script}", *words, cwd=setting.domainbed)
        return Case(name, f"DomainBed's {script}", target, ours, peer, repeats, commands=True)

    def their_plan(runs: int) -> list[Any]:
        # The one way to make it plan and then stop: there is nothing to delete.
        flags = launch_flags(setting, runs)[1:]
        return ["sweep", "delete_incomplete", *flags, "--command_launcher=dummy", "--skip_conf"]

    def status(root: Path) -> Side:
        return command("dgfreq.sweep", "status", "--output_dir", root)

    yield case("--help", 8, command("dgfreq.sweep", "--help"), "sweep", "--help")
    for runs, target in ((400, 8), (20000, 4)):
        half_done = fake_sweep(setting, runs, runs // 2, records=1)
        yield case(f"status of {runs:,} runs", target, status(half_done), *their_plan(runs))
        if setting.data_dir:
            ours = partial(_dry_run, launch_flags(setting, runs))
            yield case(f"Dry run of {runs:,} runs", 1, ours, *their_plan(runs))
    for runs, target in ((40, 8), (6000, 5)):
        flags = "--input_dir", fake_sweep(setting, runs, runs)
        ours = command("dgfreq.leaderboard", *flags)
        yield case(
            f"Leaderboard of {runs:,} runs", target, ours, "collect_results", *flags, repeats=2
        )

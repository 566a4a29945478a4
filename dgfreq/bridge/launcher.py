"""Running DomainBed's sweep commands: through the bridge, and on our launcher."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dgfreq import cli
from dgfreq.errors import Interrupted, UserError, counted, listing
from dgfreq.runs.folder import RunFolder
from dgfreq.signals import StopFlag
from dgfreq.spec import Site
from dgfreq.tasks.child import in_child
from dgfreq.tasks.config import Launcher, convert, read_toml
from dgfreq.tasks.dispatch import check_launcher, dispatch
from dgfreq.tasks.failures import failure_text, failures
from dgfreq.tasks.work import Work
from dgfreq.training.hardware import choose_device

_THEIR_TRAIN = "python -m domainbed.scripts.train "
_RETURN_WHEN_ENDED = ("local_launcher", "multi_gpu_launcher")
# How workers import the plugins that the command line named.
plugins: list[str] = []


def through_bridge(launch: Callable[[list[str]], Any]) -> Callable[[list[str]], Any]:
    """Send a command of DomainBed's through the bridge, so that our names are registered."""

    def launch_bridged(commands: list[str]) -> Any:
        flags = [word for plugin in plugins for word in ("--plugin", plugin)]
        ours = shlex.join([sys.executable, "-m", "dgfreq.bridge", "train", *flags])
        launch([command.replace(_THEIR_TRAIN, f"{ours} ", 1) for command in commands])
        if getattr(launch, "__name__", "") in _RETURN_WHEN_ENDED:
            _require_done(commands)

    return launch_bridged


def _by_folder(commands: list[str]) -> dict[Path, list[str]]:
    argvs = map(shlex.split, commands)
    return {Path(argv[argv.index("--output_dir") + 1]).resolve(): argv for argv in argvs}


def _require_done(commands: list[str]) -> None:
    """Check that the runs finished, since DomainBed's launchers ignore exit statuses."""
    if failed := [folder for folder in _by_folder(commands) if not RunFolder(folder).done.exists()]:
        logs = listing([folder / "err.txt" for folder in failed])
        raise UserError(f"{len(failed)} of {counted(len(commands), 'run')} failed. See:{logs}")


def submitit_launcher(commands: list[str]) -> None:
    """Submit to SLURM, with the cluster profile that DGFREQ_PROFILE names."""
    # This process has run the user's code, so it must not fork. A fresh one does the work.
    code = f"import sys, {__name__} as launcher; sys.exit(launcher.main())"
    ended = subprocess.run([sys.executable, "-c", code], input=json.dumps(commands), text=True)
    if ended.returncode:
        raise SystemExit(ended.returncode)


@cli.command
def main(argv: Sequence[str] | None) -> int:
    """Launch the commands that standard input lists in JSON."""
    profile = os.environ.get("DGFREQ_PROFILE")
    launcher = convert({"command_launcher": "slurm"} | read_toml(profile), Launcher, profile)
    if not (by_folder := _by_folder(json.load(sys.stdin))):
        return 0
    root = next(iter(by_folder)).parent
    for note in check_launcher(root, launcher):
        print(f"note: {note}")
    work = Work(__name__, {folder.name: argv for folder, argv in by_folder.items()}, Site(), 2**33)
    if groups := failures(dispatch(work, root, launcher)):
        raise UserError(f"Some runs failed.{failure_text(groups)}")
    return 0


def describe_task(argv: list[str], folder: Path) -> str:
    return f"DomainBed's run in {folder.name}"


def run_task(argv: list[str], site: Site, folder: Path, stop: StopFlag) -> None:
    # DomainBed would fall back to the CPU. In a child, the check leaves nothing on the GPU.
    in_child(lambda: str(choose_device(site.device)))
    # DomainBed cannot resume, and would append to the records of an earlier attempt.
    RunFolder(folder).results.unlink(missing_ok=True)
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as process:  # It keeps its own log.
        while process.poll() is None:
            if stop:
                process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
    if process.returncode:
        raise Interrupted if stop else RuntimeError(f"train exited with {process.returncode}")

"""Launch, watch or cancel many runs. Launching again starts only what is missing."""

import argparse
import contextlib
import io
import json
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from dgfreq import cli
from dgfreq.errors import UserError
from dgfreq.runs.folder import State
from dgfreq.spec import Site
from dgfreq.sweeps.config import Sweep
from dgfreq.tasks.config import Launcher, convert
from dgfreq.tasks.flags import add_launcher_flags, launcher_from
from dgfreq.tasks.work import read_submissions


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dgfreq sweep", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    launch = commands.add_parser(
        "launch",
        help="start the missing runs; with no flags, continue the folder's sweep or start a demo",
    )
    status = commands.add_parser("status", help="counts, progress and failures")
    cancel = commands.add_parser("cancel", help="stop this sweep's jobs; its runs can be resumed")
    delete = commands.add_parser(
        "delete_incomplete", help="delete stopped, failed and damaged runs"
    )
    withdraw = commands.add_parser("withdraw", help="drop the unfinished runs from the plan")
    prune = commands.add_parser("prune", help="delete the checkpoints that no table reports")
    prune.add_argument("--skip_confirmation", action="store_true", help="never ask")
    prune.add_argument("--dry_run", action="store_true", help="only list what would go")
    best = commands.add_parser("best", help="print the winning hyperparameters as a sweep file")
    bundle = commands.add_parser("bundle", help="write an anonymous folder that repeats the sweep")
    bundle.add_argument("--to", required=True, metavar="FOLDER", help="a new or empty folder")
    bundle.add_argument("--models", action="store_true", help="add the models that tables report")
    for command in (launch, status, cancel, delete, withdraw, prune, best, bundle):
        command.add_argument("--output_dir", default="sweep_output", help="default: %(default)s")
    status.add_argument("--format", choices=("text", "json"), default="text")
    launch.add_argument("--skip_check", action="store_true", help="launch an unsound plugin too")
    launch.add_argument(
        "--dry_run", action="store_true", help="check, and show the plan and the batch script"
    )
    for command in (launch, status, cancel, delete):
        _add_launch_flags(command)
    for command in (status, cancel, delete):
        command.description = "A launch's file and flags narrow it to the runs of that launch."
    return parser


def _add_launch_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--skip_confirmation", action="store_true", help="never ask")
    add("file", nargs="?", metavar="FILE.toml", help="a sweep file; flags override it")
    add("--datasets", nargs="+", metavar="NAME", help="default: DomainBed's, if in --data_dir")
    add("--algorithms", nargs="+", metavar="NAME", help="default: ERM PhaMa")
    add("--n_hparams", type=int, help="draws of the random search (default 20; paper protocol: 1)")
    add("--n_hparams_from", type=int, help="the first draw (default 0, the default values)")
    add("--n_trials", type=int, help="seeds (default 3)")
    add("--single_test_envs", action="store_true", default=None, help="no two-domain runs")
    add(
        "--single_source",
        action="store_true",
        default=None,
        help="train on each domain alone, and test on all others; --test_envs are never sources",
    )
    add(
        "--test_envs", type=int, nargs="+", help="only these target domains (default: each in turn)"
    )
    # DomainBed's sweep takes it too, and also derives each run's seed without it.
    add("--seed", type=int, choices=[0], help=argparse.SUPPRESS)
    cli.add_run_flags(parser)
    add_launcher_flags(parser)


def _sweep_flags(args: argparse.Namespace) -> dict[str, Any]:
    return cli.given(args, set(Sweep.__struct_fields__) - {"plugins"})


def _narrowed(args: argparse.Namespace, root: Path) -> set[str] | None:
    """The runs that a launch with these flags would cover, or None if they describe none."""
    if not (args.file or _sweep_flags(args)):
        return None
    from dgfreq.sweeps.launch import covered_runs
    from dgfreq.sweeps.request import requests_from

    return covered_runs(
        root, requests_from(root, cli.site_from(args), args.file, _sweep_flags(args))
    )


def _launcher(args: argparse.Namespace, root: Path, continues: bool) -> Launcher:
    """The launcher that the flags ask for. A continued SLURM sweep goes back to SLURM."""
    if not continues or args.profile or args.command_launcher:
        return launcher_from(args)
    earlier = [job.launcher for job in read_submissions(root) if job.root == str(root)]
    if not earlier or earlier[-1].command_launcher == "local":
        return launcher_from(args)
    if earlier[-1].setup:
        raise UserError(
            "This sweep was launched on SLURM with setup lines, and code is never run from a "
            "sweep's folder. Give its --profile or its flags again."
        )
    flags = cli.given(args, Launcher.__struct_fields__)
    if args.device == "cpu":
        flags["gpus"] = 0
    return convert(msgspec.to_builtins(earlier[-1]) | flags, Launcher, None)


def _end_demo(root: Path, site: Site) -> None:
    """Say which frequencies the demo's models rely on, and what to try next."""
    from dgfreq.analysis.report import analyze

    print(
        "\nWhat do these models rely on? They now get filtered copies of their validation images."
    )
    with contextlib.redirect_stdout(io.StringIO()):  # Its progress lines would hide the table.
        findings = analyze(["indicators"], [root], root / "analysis", site=site)
    print(*(finding.text for finding in findings.sentences), *findings.problems, sep="\n")
    folder = shlex.quote(os.path.relpath(root))
    print(
        "\nMiniDigits is a demo, so these numbers say nothing about real data. Next, try:\n"
        f"  python -m dgfreq.analyze report --input_dir {folder}   # The figures, as a page.\n"
        "  python -m dgfreq.download PACS --data_dir data   # A real benchmark."
    )


def _launch(args: argparse.Namespace, root: Path) -> int:
    from dgfreq.sweeps.launch import launch
    from dgfreq.sweeps.request import requests_from
    from dgfreq.tasks.failures import failure_text, failures

    if args.command_launcher == "dummy":  # DomainBed's, which only shows what it would start.
        args.command_launcher, args.dry_run = "local", True
    requests = requests_from(root, cli.site_from(args), args.file, _sweep_flags(args))
    latest = requests[-1]
    starts_demo = latest.is_demo and latest.continued is None
    launcher = _launcher(args, root, continues=not (args.file or args.datasets or starts_demo))
    ask = not (args.skip_confirmation or starts_demo)
    state = launch(requests, root, launcher, args.dry_run, ask, args.same_code, args.skip_check)
    if state is None:
        return 0 if args.dry_run else 1
    # SLURM only queues the runs. Another launcher may do that, or may have run them by now.
    is_queued = launcher.command_launcher == "slurm" or (
        launcher.command_launcher != "local" and not state.having(State.FAILED, State.DIVERGED)
    )
    if is_queued:
        print(f"Watch it with: python -m dgfreq.sweep status --output_dir {shlex.quote(str(root))}")
        return 0
    if state.having(State.DONE):
        from dgfreq.reporting import leaderboard, print_board

        print()
        print_board(leaderboard([root], rules=["usual"]))
    if groups := failures(state):
        print(failure_text(groups), file=sys.stderr)
    if len(state.having(State.DONE)) < len(state.states):
        return 1
    if latest.is_demo:
        _end_demo(root, latest.site)
    return 0


@cli.command
def main(argv: Sequence[str] | None) -> int:
    args = _parser().parse_args(argv)
    root = Path(args.output_dir).expanduser().resolve()
    if args.command == "launch":
        return _launch(args, root)
    if args.command == "status":
        from dgfreq.sweeps.status import status, status_text

        names = _narrowed(args, root)
        with cli.paused_collector():
            report = status(root, names)
        print(json.dumps(report, indent=2) if args.format == "json" else status_text(report))
        return 0
    if args.command == "withdraw":
        from dgfreq.sweeps.cleanup import withdraw

        print(withdraw(root))
        return 0
    if args.command == "prune":
        from dgfreq.sweeps.prune import prune

        print(prune(root, not args.skip_confirmation, args.dry_run))
        return 0
    if args.command == "bundle":
        from dgfreq.sweeps.bundle import bundle

        print(*bundle(root, Path(args.to).expanduser().resolve(), args.models), sep="\n")
        return 0
    if args.command == "best":
        from dgfreq.sweeps.best import best_as_sweep_file

        cli.print_utf8(best_as_sweep_file(root, Path.cwd()).rstrip())
        return 0
    from dgfreq.sweeps.cleanup import cancel, delete_incomplete

    if args.command == "cancel":
        print(cancel(root, _narrowed(args, root)))
    else:
        print(delete_incomplete(root, not args.skip_confirmation, _narrowed(args, root)))
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""The flags that choose a launcher, for every command that has one."""

import argparse
import sys

from dgfreq.cli import given
from dgfreq.errors import UserError
from dgfreq.tasks.config import Launcher, convert, read_toml

_FOR_BOTH = {"command_launcher", "max_parallel", "runs_per_gpu", "retries"}


def add_launcher_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("launcher").add_argument
    add(
        "--command_launcher",
        metavar="NAME",
        help="local (the default; multi_gpu is the same), slurm, or one that your DomainBed has",
    )
    add("--profile", metavar="FILE.toml", help="a cluster profile; flags override it")
    add("--max_parallel", type=int, help="cap on runs at once (local) or jobs at once (slurm: 64)")
    add("--runs_per_gpu", type=int, help="runs that share a GPU at once (default 1)")
    add("--retries", type=int, help="further attempts after a crash (default 2)")
    add = parser.add_argument_group("SLURM").add_argument
    for name in ("partition", "account", "qos", "constraint"):
        add(f"--{name}")
    add("--gpus", type=int, help="per job (default 1; none with --device cpu)")
    add("--cpus", type=int, help="per job (default 4)")
    add("--mem_gb", type=int, help="per job (default: the cluster's)")
    add("--timeout_min", type=int, help="time limit per job, after which it requeues (default 240)")
    add(
        "--setup",
        action="append",
        metavar="LINE",
        help="a shell line to run first; may be repeated",
    )
    add("--runs_per_task", type=int, help="runs that one job works through (default: one per slot)")
    add("--max_requeues", type=int, help="default 50")


def launcher_from(args: argparse.Namespace) -> Launcher:
    values = read_toml(args.profile) | given(args, Launcher.__struct_fields__)
    if args.profile:
        values.setdefault("command_launcher", "slurm")
    if values.get("command_launcher") == "multi_gpu":  # DomainBed's name for what local does.
        values["command_launcher"] = "local"
    if args.device == "cpu":  # A job must not hold a GPU that it leaves idle.
        values["gpus"] = 0
    launcher = convert(values, Launcher, args.profile)
    only_slurm = given(args, set(Launcher.__struct_fields__) - _FOR_BOTH)
    if launcher.command_launcher != "slurm" and only_slurm:
        raise UserError(f"--{next(iter(only_slurm))} needs --command_launcher slurm.")
    return launcher


def _says_yes(question: str) -> bool:
    # On stderr, so that it is seen when the output goes to a file.
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not (answer and sys.stdin.isatty()):
        print(file=sys.stderr)
    return answer.strip().lower() in ("y", "yes")


def confirm(question: str, skip: bool) -> bool:
    """Ask at a terminal, and otherwise go ahead. Use it only where nothing can be lost."""
    if skip or not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        return True
    return _says_yes(question)


def require_consent(question: str, skip: bool) -> None:
    """Before deleting: return only after a yes, or with `skip` for --skip_confirmation."""
    if not (skip or _says_yes(question)):
        raise UserError("Nothing was deleted. Answer yes, or give --skip_confirmation.")

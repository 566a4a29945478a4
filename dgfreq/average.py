"""Make one model out of each search in a sweep, for each target and seed."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dgfreq import cli
from dgfreq.errors import UserError, counted
from dgfreq.reporting.selection import saved_pick
from dgfreq.runs.collect import Run
from dgfreq.sweeps.derived import DerivedRuns
from dgfreq.tasks.flags import add_launcher_flags, launcher_from

METHODS = ("weights", "greedy", "ensemble")


def _validation(run: Run) -> float:
    return float(run.results.selecting.validation[saved_pick(run).at])


def _problem(runs: list[Run], method: str) -> str:
    if any(np.isnan(_validation(run)) for run in runs):
        return "its runs have no validation data by which to choose their checkpoints"
    starts = {run.record.start for run in runs}
    if method != "ensemble" and (len(starts) > 1 or "" in starts):
        return (
            "its runs do not start from the same weights, so theirs cannot be averaged. Launch "
            'with "shared_start": true, or use --method ensemble'
        )
    return ""


def _plan(root: Path, method: str) -> DerivedRuns:
    derived = DerivedRuns(root)
    for entry, trial, runs in derived.searches():
        if len(runs) < 2 or not derived.have_checkpoints(entry, runs):
            continue
        if problem := _problem(runs, method):
            derived.leave_out(entry, problem)
        else:
            derived.add(trial, sorted(runs, key=_validation, reverse=True), "average", method)
    if sizes := sorted({len(run.derived_from) for run in derived.planned.values()}):
        span = f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0]
        print(f"Plan: {counted(len(derived.planned), 'result')} by {method}, of {span} runs each.")
    elif not derived.problems:
        raise UserError(
            f"{root} has no row with two finished draws for one target and seed, so there is "
            "nothing to average. Launch with --n_hparams 2 or more."
        )
    return derived


@cli.command
def main(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="dgfreq average", description=__doc__)
    add = parser.add_argument
    add("--input_dir", default="sweep_output", help="a sweep's folder, which gets the results")
    add(
        "--method",
        choices=METHODS,
        default="weights",
        help="average all draws' weights (default), those that help validation, or their logits",
    )
    cli.add_site_flags(parser)
    add_launcher_flags(parser)
    args = parser.parse_args(argv)

    root = Path(args.input_dir).expanduser().resolve()
    site, launcher = cli.site_from(args), launcher_from(args)
    return _plan(root, args.method).make("dgfreq.sweeps.average_task", site, launcher)


if __name__ == "__main__":
    sys.exit(main())

"""Make one model out of each search in a sweep, for each target and seed."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from dgfreq import cli
from dgfreq.averaging.plan import METHODS, plan_averages
from dgfreq.reporting import leaderboard, print_board
from dgfreq.runs.manifest import launched_manifest
from dgfreq.sweeps.derived import make_derived
from dgfreq.tasks.failures import failure_text, failures
from dgfreq.tasks.flags import add_launcher_flags, launcher_from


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
    averages, successors, problems = plan_averages(root, launched_manifest(root), args.method)
    if averages:
        state = make_derived(root, "dgfreq.averaging.merge", averages, successors, site, launcher)
        if groups := failures(state):
            problems.append(failure_text(groups))
        print()
        print_board(leaderboard([root], rules=["usual"], kinds=["accuracy"]))
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())

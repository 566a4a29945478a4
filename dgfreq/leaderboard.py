"""Tabulate sweeps made by dgfreq or DomainBed."""

import argparse
import sys
from collections.abc import Sequence

from dgfreq import cli
from dgfreq.registry import load_plugins
from dgfreq.reporting import FORMATS, KINDS, RULES, leaderboard, print_board


@cli.command
@cli.paused_collector()
def main(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="dgfreq leaderboard", description=__doc__)
    add = parser.add_argument
    add("--input_dir", nargs="+", default=["sweep_output"], help="folders of sweeps or runs")
    add("--format", choices=FORMATS, default="text")
    add(
        "--latex",
        dest="format",
        action="store_const",
        const="latex_document",
        help="a whole document, as in DomainBed; --format latex gives tables to \\input",
    )
    add("--selection", nargs="+", choices=RULES, help="default: every rule that the records allow")
    add("--tables", nargs="+", choices=[*KINDS, "all"], help="default: all but the last four")
    add("--metric", help="what the tables show, such as macro_f1 (default: the data's own)")
    add("--p_values", action="store_true", help="write each difference's p-value beside it")
    add("--rows", nargs="+", metavar="LABEL", help="only these rows, in this order")
    add("--baseline", help="the algorithm or row to compare with (default: ERM)")
    add("--published", action="store_true", help="add the papers' figures, marked as quoted")
    add(
        "--diagnostics",
        nargs="?",
        const=True,
        metavar="OUT",
        help="add the indicators in this output folder of `analyze` (default: each sweep's)",
    )
    cli.add_plugin_flag(parser)
    args = parser.parse_args(argv)

    load_plugins(args.plugins or ())
    kinds = KINDS if "all" in (args.tables or ()) else args.tables
    board = leaderboard(
        *(args.input_dir, args.selection, kinds, args.baseline, args.published, args.diagnostics),
        metric=args.metric,
        p_values=args.p_values,
        rows=args.rows,
        superseded=not args.format.startswith("latex"),
    )
    print_board(board, args.format)
    return 0 if board.tables else 1


if __name__ == "__main__":
    sys.exit(main())

"""Tabulate sweeps made by dgfreq or DomainBed."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from dgfreq import cli
from dgfreq.reporting import FORMATS, KINDS, RULES, leaderboard, render


@cli.command
def main(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="dgfreq leaderboard", description=__doc__)
    add = parser.add_argument
    add("--input_dir", nargs="+", default=["sweep_output"], help="folders of sweeps or runs")
    add("--format", choices=FORMATS, default="text")
    add("--latex", dest="format", action="store_const", const="latex", help="as --format latex")
    add("--selection", nargs="+", choices=RULES, help="default: every rule that the records allow")
    add("--tables", nargs="+", choices=[*KINDS, "all"], help="default: the first four")
    add("--baseline", help="the algorithm or row to compare with (default: ERM)")
    add("--published", action="store_true", help="add the papers' figures, marked as quoted")
    add(
        "--diagnostics",
        nargs="?",
        const="",
        metavar="OUT",
        help="add the indicators in this output folder of `analyze` (default: SWEEP/analysis)",
    )
    args = parser.parse_args(argv)

    kinds = KINDS if "all" in (args.tables or ()) else args.tables
    diagnostics = (
        Path(args.input_dir[0], "analysis") if args.diagnostics == "" else args.diagnostics
    )
    board = leaderboard(
        args.input_dir, args.selection, kinds, args.baseline, args.published, diagnostics
    )
    print(render(board, args.format))
    if args.format == "csv":  # CSV has no place for them.
        notes = [note for table in board.tables for note in table.all_notes()] + board.notes
        print(*dict.fromkeys(notes), sep="\n", file=sys.stderr)
    return 0 if board.tables else 1


if __name__ == "__main__":
    sys.exit(main())

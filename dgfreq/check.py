"""Find a method's bugs, by training it briefly on tiny data. It leaves no files."""

import argparse
import os
import sys
from collections.abc import Sequence

from dgfreq import cli
from dgfreq.errors import UserError, listing
from dgfreq.registry import load_plugins


@cli.command
def main(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="dgfreq check", description=__doc__)
    cli.add_plugin_flag(parser)
    parser.add_argument("--algorithm", required=True, help="the method's name")
    parser.add_argument(
        "--hparams", type=cli.json_object, metavar="JSON", help="such as a backbone that it needs"
    )
    args = parser.parse_args(argv)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # So that `.cuda()` fails on every machine.
    sys.dont_write_bytecode = True
    load_plugins(args.plugins or ())

    from dgfreq.checks import findings

    faults = []
    for finding in findings(args.algorithm, args.hparams or {}):
        if finding.kind == "sound":
            print(f"ok  {finding.text}", flush=True)
        else:
            faults.append(finding.text)
    if faults:
        raise UserError(f"{args.algorithm} is not sound.{listing(faults)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())

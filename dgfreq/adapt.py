"""Adapt a sweep's selected checkpoints to their target domains at test time, without training."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from dgfreq import cli
from dgfreq.errors import UserError, counted
from dgfreq.reporting.selection import allowed_rules
from dgfreq.sweeps.derived import DerivedRuns
from dgfreq.tasks.child import in_child
from dgfreq.tasks.flags import add_launcher_flags, launcher_from


@cli.command
def main(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="dgfreq adapt", description=__doc__)
    add = parser.add_argument
    add("--input_dir", default="sweep_output", help="a sweep's folder, which gets the results")
    methods = "adabn, tent, t3a, amplitude, feature_amplitude, or a plugin's"
    add("--method", nargs="+", required=True, metavar="NAME", help=methods)
    add("--batch_size", type=int, default=64, help="of target images (default 64)")
    cli.add_site_flags(parser)
    add_launcher_flags(parser)
    args = parser.parse_args(argv)
    if args.batch_size < 1:
        raise UserError(f"--batch_size must be at least 1, not {args.batch_size}.")

    site, launcher = cli.site_from(args), launcher_from(args)
    derived = DerivedRuns(Path(args.input_dir).expanduser().resolve())
    from dgfreq.sweeps import adapt_task  # It imports torch, so it comes after the quick checks.

    identities = in_child(
        lambda: {name: adapt_task.identity_of(name, args.batch_size) for name in args.method},
        site.plugins,
    )
    for entry, trial, runs in derived.searches():
        best = allowed_rules(runs[0])[0].choose(entry, runs[0].spec.test_envs)[trial].run
        if best not in runs:
            derived.leave_out(entry, "its selected run was not launched in this folder")
        elif derived.have_checkpoints(entry, [best]):
            members = [best, *(run for run in runs if run is not best)]
            for name, (hparams, code) in identities.items():
                derived.add(trial, members, "adapt", name, hparams, code)
    if not (derived.planned or derived.problems):
        raise UserError(f"{derived.root} has no finished run to adapt.")
    print(f"Plan: {counted(len(derived.planned), 'result')} by {', '.join(identities)}.")
    # An adapter's plugin joins those that the runs were launched with.
    known = {Path(p).name for launch in derived.manifest.launches for p in launch.site.plugins}
    moved = msgspec.structs.replace(
        site, plugins=[p for p in site.plugins if Path(p).name in known]
    )
    return derived.make(adapt_task.__name__, moved, launcher, site.plugins)


if __name__ == "__main__":
    sys.exit(main())

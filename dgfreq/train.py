"""Train one model. Run the same command again to resume it."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from dgfreq import cli
from dgfreq.registry import DATASETS, load_plugins
from dgfreq.signals import StopFlag
from dgfreq.spec import RunSpec, canonical


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dgfreq train", description=__doc__)
    add = parser.add_argument
    add("--dataset", help="default: Folder if --data_dir is a file, and else MiniDigits")
    add("--algorithm", default="ERM", help="default: %(default)s")
    add("--test_envs", type=int, nargs="+", default=[0], help="held-out domains (default: 0)")
    add("--output_dir", type=cli.absolute_path, default="train_output", help="the run's folder")
    add("--hparams_seed", type=int, help="seed of the random search; 0 gives the defaults")
    add("--trial_seed", type=int, help="seed of the data splits and of the random search")
    add("--seed", type=int, help="seed of everything else")
    cli.add_run_flags(parser)
    return parser


def run(args: argparse.Namespace, stop: StopFlag) -> None:
    site = cli.site_from(args)
    load_plugins(site.plugins)
    args.dataset = args.dataset or ("Folder" if site.has_table else "MiniDigits")
    fields = cli.given(args, RunSpec.__struct_fields__)
    fields["protocol"] = args.protocol or DATASETS.get(args.dataset).PROTOCOL
    fields["hparams"] = canonical(args.hparams or {})
    fields["test_envs"] = tuple(sorted(set(args.test_envs)))
    fields["val_envs"] = tuple(sorted(set(args.val_envs or ())))
    spec = RunSpec(**fields)
    spec.check()

    from dgfreq.training.run import train_run

    train_run(spec, site, Path(args.output_dir), stop, same_code=args.same_code)


@cli.command
def main(argv: Sequence[str] | None) -> int:
    run(parser().parse_args(argv), StopFlag())
    return 0


if __name__ == "__main__":
    sys.exit(main())

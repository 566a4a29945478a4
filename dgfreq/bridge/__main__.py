"""Run one of DomainBed's own scripts, with dgfreq registered. Other flags go to the script."""

import argparse
import atexit
import json
import os
import runpy
import sys
from collections.abc import Sequence

from dgfreq import cli
from dgfreq.bridge import checkout
from dgfreq.registry import load_plugins

SCRIPTS = ("train", "train_autolr", "sweep", "collect_results", "list_top_hparams")


def _folder_domains(flags: argparse.Namespace) -> Sequence[str]:
    from dgfreq.datasets import Folder
    from dgfreq.runs.collect import collect

    if "Folder" in flags.datasets:
        return Folder(flags.data_dir).domain_names()
    for run in collect([flags.input_dir]).finished if flags.input_dir else ():
        if run.spec.dataset == "Folder":
            return run.resolved.domains
    return []


@cli.command
def main(argv: Sequence[str] | None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="dgfreq bridge",
        description=__doc__,
        allow_abbrev=False,
        add_help=not set(argv) & set(SCRIPTS),
    )
    parser.add_argument("script", choices=SCRIPTS)
    parser.add_argument("--profile", help="a cluster profile, for --command_launcher submitit")
    cli.add_plugin_flag(parser)
    args, rest = parser.parse_known_args(argv)
    theirs = argparse.ArgumentParser(prog="dgfreq bridge", add_help=False, allow_abbrev=False)
    theirs.add_argument("--hparams", type=cli.json_object, default={})
    theirs.add_argument("--datasets", nargs="+", default=[])
    for name in ("--data_dir", "--input_dir"):
        theirs.add_argument(name)
    flags = theirs.parse_known_args(rest)[0]

    datasets = checkout.module("datasets")
    from dgfreq.bridge import launcher, outward

    launcher.plugins[:] = load_plugins(args.plugins or ())
    outward.overrides.update(flags.hparams)
    outward.register()
    datasets.Folder.ENVIRONMENTS = _folder_domains(flags)
    if args.profile:
        os.environ["DGFREQ_PROFILE"] = args.profile
    if flags.hparams.get("resnet18") and "resnet50_augmix" not in flags.hparams:
        print("note: adding resnet50_augmix=false, without which DomainBed ignores resnet18.")
        rest += ["--hparams", json.dumps(flags.hparams | {"resnet50_augmix": False})]
    sys.argv = [f"dgfreq bridge {args.script}", *rest]
    variables = runpy.run_module(f"domainbed.scripts.{args.script}", run_name="__main__")
    # Kept until the exit. If its loaders are collected earlier, they wait 5 s for each worker.
    atexit.register(lambda: variables)
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Write a run's model as a folder that timm loads without dgfreq."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from dgfreq import cli
from dgfreq.errors import UserError
from dgfreq.registry import load_plugins


@cli.command
def main(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="dgfreq export", description=__doc__)
    cli.add_model_flags(parser, "a run's folder or a checkpoint")
    parser.add_argument("--output_dir", required=True, help="the folder to write")
    args = parser.parse_args(argv)

    from dgfreq.inference.models import class_names, open_model
    from dgfreq.inference.timm_folder import check_exportable, export

    load_plugins(args.plugins or ())
    if not Path(args.run).expanduser().exists():
        raise UserError(f"There is no run or checkpoint {args.run}.")
    model, folder = open_model(args.run, args.checkpoint), Path(args.output_dir).expanduser()
    check_exportable(model, folder)
    export(model, class_names(model, args.run, args.classes), folder)
    name = f"local-dir:{folder}"
    print(f"Wrote {folder}. Load it with timm.create_model({name!r}, pretrained=True)")
    return 0


if __name__ == "__main__":
    sys.exit(main())

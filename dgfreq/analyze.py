"""Draw a sweep's curves, and diagnose which frequencies its models, or any others, rely on."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from dgfreq import cli
from dgfreq.analysis.catalogue import BUILT_IN, IN_EVERY_REPORT, Options
from dgfreq.errors import UserError
from dgfreq.hparams import resolve
from dgfreq.protocols.common import COMMON
from dgfreq.spec import PRECISIONS
from dgfreq.tasks.flags import add_launcher_flags, launcher_from


def _parser() -> argparse.ArgumentParser:
    titles = {"report": f"A page of {', '.join(IN_EVERY_REPORT)}, plugins' and any others named."}
    titles |= {name: summary for name, (_, summary) in BUILT_IN.items()}
    parser = argparse.ArgumentParser(
        prog="dgfreq analyze",
        description=__doc__,
        epilog="diagnostics:\n" + "\n".join(f"  {k:<15}{title}" for k, title in titles.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("diagnostics", nargs="+", metavar="DIAGNOSTIC", help="those below, or a plugin's")
    add("--all", action="store_true", help="with report: every diagnostic that applies")
    subject = parser.add_mutually_exclusive_group().add_argument
    subject("--input_dir", nargs="+", default=["sweep_output"], help="folders of sweeps or runs")
    subject("--dataset", help="analyse a dataset alone, with no checkpoint")
    models = "timm names, exported folders or runs, to analyse on the images in --data_dir"
    subject("--model", nargs="+", action="extend", default=[], help=models)
    add("--hparams", type=cli.json_object, help="JSON: --dataset's, or a timm --model's image_size")
    add("--output_dir", help="default: analysis, inside the first --input_dir")
    add("--runs", choices=("selected", "all"), default="selected", help="selected: the table's")
    add("--checkpoint", choices=("selected", "last"), default="selected")
    add("--max_images", type=int, help="per domain (default 512; 0 for all)")
    add("--radii", type=float, nargs="+", help="in cycles per image (default: by image size)")
    add("--range_mode", choices=("minmax", "clip", "none"), help="after a filter (default: minmax)")
    add("--class_map", help="for shape_bias, as evaluate takes it (default: imagenet16)")
    add("--precision", choices=PRECISIONS, help="of forward passes; gradients are always float32")
    cli.add_site_flags(parser)
    add_launcher_flags(parser)
    return parser


@cli.command
def main(argv: Sequence[str] | None) -> int:
    args = _parser().parse_args(argv)
    options = Options(**cli.given(args, Options.__struct_fields__))
    if not all(number >= 0 for number in (options.images, *options.radii)):
        raise UserError("--max_images and --radii cannot be negative.")
    if args.all and "report" not in args.diagnostics:
        raise UserError("--all goes with report.")
    if args.hparams and not (args.dataset or args.model):
        raise UserError("--hparams goes with --dataset or --model. A run is analysed with its own.")
    size = {"image_size": COMMON["image_size"]}
    image_size = resolve(size, args.hparams)["image_size"] if args.model and args.hparams else None
    inputs = [] if args.dataset or args.model else args.input_dir
    usual_output = Path(inputs[0], "analysis") if inputs else "analysis_output"
    output = Path(args.output_dir or usual_output).expanduser()
    from dgfreq.analysis.report import analyze

    findings = analyze(
        [*args.diagnostics, *(BUILT_IN if args.all else ())],
        inputs,
        output,
        options,
        cli.site_from(args),
        launcher_from(args),
        dataset=args.dataset,
        every_run=args.runs == "all",
        last=args.checkpoint == "last",
        models=args.model,
        image_size=image_size,
        hparams=args.hparams,
    )
    for problem in findings.problems:
        print(f"left out: {problem}", file=sys.stderr)
    for finding in findings.sentences:
        print(finding.text)
    if "report" in args.diagnostics:
        print(f"Wrote {output / 'index.html'}")
        return 0 if findings.tables and not findings.problems else 1
    written = [name for name in args.diagnostics if name in findings.tables]
    for name in written:
        figures = findings.undrawn.get(name, "Its figures are beside it.")
        print(f"Wrote {output / name}.csv. {figures}")
    return 0 if len(written) == len(args.diagnostics) and not findings.problems else 1


if __name__ == "__main__":
    sys.exit(main())

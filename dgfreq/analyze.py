"""Draw a sweep's curves, and diagnose which frequencies its models, or any others, rely on."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from dgfreq import cli
from dgfreq.analysis.catalogue import BUILT_IN, Options, one_line_on
from dgfreq.errors import UserError
from dgfreq.hparams import resolve
from dgfreq.protocols.common import COMMON
from dgfreq.registry import DATASETS
from dgfreq.spec import PRECISIONS, RunSpec
from dgfreq.tasks.child import in_child
from dgfreq.tasks.flags import add_launcher_flags, launcher_from


def _parser() -> argparse.ArgumentParser:
    titles = {"report": "All of them, with those of plugins, and index.html."}
    titles |= {name: one_line_on(name) for name in BUILT_IN}
    parser = argparse.ArgumentParser(
        prog="dgfreq analyze",
        description=__doc__,
        epilog="diagnostics:\n" + "\n".join(f"  {k:<15}{title}" for k, title in titles.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("diagnostics", nargs="+", metavar="DIAGNOSTIC", help="those below, or a plugin's")
    subject = parser.add_mutually_exclusive_group().add_argument
    subject("--input_dir", nargs="+", default=["sweep_output"], help="folders of sweeps or runs")
    subject("--dataset", help="analyse a dataset alone, with no checkpoint")
    subject(
        "--model",
        nargs="+",
        action="extend",
        default=[],
        help="timm names, exported folders or runs, to analyse on the images in --data_dir",
    )
    add(
        "--hparams",
        type=cli.json_object,
        metavar="JSON",
        help="--dataset's, or a timm --model's image_size",
    )
    add("--output_dir", help="default: analysis, inside the first --input_dir")
    add(
        "--runs", choices=("selected", "all"), default="selected", help="default: the leaderboard's"
    )
    add("--checkpoint", choices=("selected", "last"), default="selected")
    add("--max_images", type=int, help="per domain (default 512; 0 for all)")
    add("--radii", type=float, nargs="+", help="in cycles per image (default: by image size)")
    add(
        "--range_mode", choices=("minmax", "clip", "none"), help="after filtering (default: minmax)"
    )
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
    site, launcher, dataset, inputs = cli.site_from(args), launcher_from(args), None, args.input_dir
    image_size = None
    from dgfreq.analysis.report import analyze

    if args.dataset:
        hparams = in_child(
            lambda: resolve(DATASETS.get(args.dataset).space(), args.hparams or {}), site.plugins
        )
        dataset, inputs = RunSpec(args.dataset, "ERM", (), "domainbed", hparams), []
    elif args.model:
        size = {"image_size": COMMON["image_size"]}
        inputs, image_size = [], resolve(size, args.hparams)["image_size"] if args.hparams else None
    elif args.hparams:
        raise UserError("--hparams goes with --dataset or --model. A run is analysed with its own.")
    output = Path(
        args.output_dir or Path(*inputs[:1], "analysis" if inputs else "analysis_output")
    ).expanduser()

    every_run, last = args.runs == "all", args.checkpoint == "last"
    findings = analyze(
        args.diagnostics,
        inputs,
        output,
        options,
        site,
        launcher,
        dataset,
        every_run,
        last,
        args.model,
        image_size,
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
        print(
            f"Wrote {output / name}.csv. {findings.undrawn.get(name, 'Its figures are beside it.')}"
        )
    return 0 if len(written) == len(args.diagnostics) and not findings.problems else 1


if __name__ == "__main__":
    sys.exit(main())

"""Score a model on a folder or table of images, or write its predictions for unlabelled ones."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dgfreq import cli
from dgfreq.errors import UserError
from dgfreq.files import make_writable_folder, write_bytes
from dgfreq.registry import load_plugins
from dgfreq.spec import PRECISIONS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dgfreq evaluate", description=__doc__)
    add = parser.add_argument
    cli.add_model_flags(parser, "a run's folder, a checkpoint, an exported folder or a timm name")
    add(
        "--data_dir",
        type=cli.absolute_path,
        required=True,
        help="<class>/<image>, <domain>/<class>/<image>, or only images",
    )
    add("--format", choices=("text", "json"), default="text")
    add("--predictions", metavar="FILE.csv", help="default, without labels: predictions.csv")
    add("--unlabelled", action="store_true", help="do not take the folders' names for classes")
    add(
        "--class_map",
        metavar="FILE.toml",
        help="the model's classes for each of the data's; or numbers, or imagenet16",
    )
    add("--skip_unknown_classes", action="store_true", help="leave out those that the model lacks")
    add("--allow_partial_data", action="store_true", help="read truncated files as far as they go")
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--precision", choices=PRECISIONS, default="auto")
    return parser


def _predictions_file(named: str | None, is_labelled: bool) -> Path | None:
    if is_labelled and not named:
        return None
    path = Path(named or "predictions.csv").expanduser()
    if path.is_dir() or (path.exists() and not named):
        raise UserError(f"{path} exists already. Name the file to write with --predictions.")
    make_writable_folder(path.parent, "Choose another file for --predictions.")
    return path


@cli.command
def main(argv: Sequence[str] | None) -> int:
    args = _parser().parse_args(argv)

    from dgfreq.datasets.loose import LooseImages
    from dgfreq.inference import models, scoring
    from dgfreq.inference.classes import ClassMatch, read_class_map
    from dgfreq.networks.modes import set_precision
    from dgfreq.reporting.cells import to_csv
    from dgfreq.training import hardware

    load_plugins(args.plugins or ())
    hardware.tune(device := hardware.choose_device(args.device))
    model = models.open_model(args.run, args.checkpoint).to(device)
    set_precision(model, hardware.choose_precision(args.precision, device))
    classes = models.class_names(model, args.run, args.classes)
    labels = models.labels_by_key(model, classes)
    mapped = read_class_map(args.class_map, labels, len(classes)) if args.class_map else {}
    known = {key: (label,) for key, label in labels.items()} | mapped
    size = {"image_size": model.input_shape[1]}
    folder = LooseImages(args.data_dir, size, args.allow_partial_data)
    if not args.unlabelled:
        folder.find_classes(known)
    if folder.is_labelled:
        match = scoring.match_classes(folder, known, classes, args.skip_unknown_classes)
    else:
        match = ClassMatch(mapped, classes)
    file = _predictions_file(args.predictions, folder.is_labelled)

    data = folder.load()
    logits = scoring.logits_by_domain(model, data)
    result: dict[str, Any] = {"images": len(logits)}
    if folder.is_labelled:
        result = scoring.scores_of(folder, data, logits, match)
    if file:
        table = scoring.prediction_table(folder, data, logits, match)
        write_bytes(file, to_csv(table.to_dict("records"), list(table.columns)).encode())
        result["predictions"] = str(file)
    if args.format == "json":
        print(json.dumps(result | {"notes": folder.notes}, indent=1))
        return 0
    if folder.is_labelled:
        print(scoring.scores_text(result))
    for note in folder.notes:
        print(f"note: {note}")
    if file:
        print(f"Wrote {len(table)} predictions to {file}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())

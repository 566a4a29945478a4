"""Time dgfreq beside its peers. Cases whose peer or data is not given are left out."""

import argparse
import importlib
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.harness import HEADER, Setting, measure
from dgfreq.tasks.child import in_child
from dgfreq.training import hardware

GROUPS = """
    runs accelerated streaming loops overheads fourier commands diagnostics scaling paper
""".split()
_PATHS = {
    "data_dir": "the folder that holds PACS",
    "domainbed": "a checkout of facebookresearch/DomainBed",
    "fact": "a checkout of MediaBrain-SJTU/FACT",
    "freqbias": "a checkout of zhiyugege/FreqBias",
    "heatmap": "a checkout of gatheluck/FourierHeatmap",
    "release": "a checkout of dgfreq 0.1.0, which is commit 692976a",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    for name, text in _PATHS.items():
        parser.add_argument(f"--{name}", type=lambda p: Path(p).expanduser().resolve(), help=text)
    parser.add_argument("--device", default="auto", help="cpu or cuda")
    parser.add_argument("--full", action="store_true", help="runs of full length, for a GPU")
    parser.add_argument("--steps", type=int, default=5001, help="of whole runs under --full")
    args = parser.parse_args()
    paths = {name: getattr(args, name) for name in _PATHS}
    for name, path in paths.items():
        if path and not path.is_dir():
            parser.error(f"--{name} {path} is not a folder.")
    if args.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # DomainBed has no flag for it.
    if args.domainbed:
        os.environ["DOMAINBED_PATH"] = str(args.domainbed)
    device = in_child(lambda: hardware.choose_device(args.device).type)
    precision = in_child(lambda: hardware.choose_precision("auto", torch.device(device)))
    name = in_child(torch.cuda.get_device_name) if device == "cuda" else platform.machine()
    vectors = torch.backends.cpu.get_cpu_capability()
    print(f"{name}, {os.cpu_count()} cores, {vectors}, torch {torch.__version__}, {precision}\n")
    print(HEADER, flush=True)
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DGFREQ_CACHE"] = f"{scratch}/cache"
        setting = Setting(
            **paths, device=device, full=args.full, steps=args.steps, scratch=Path(scratch)
        )
        for group in args.groups:
            for case in importlib.import_module(f"benchmarks.{group}").cases(setting):
                try:
                    for row in measure(case) if re.search(args.only, case.name) else ():
                        print(row, flush=True)
                except EOFError:  # Its process has printed why.
                    failed = True
                    print(f"| {case.name} | {case.against} | failed | | | | |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

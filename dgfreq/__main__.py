"""`dgfreq COMMAND ...`, which is the same as `python -m dgfreq.COMMAND ...`."""

import argparse
import importlib
import sys

from dgfreq import __version__

COMMANDS = {
    "train": "train one model",
    "check": "find the bugs of a method, in seconds",
    "sweep": "launch, watch or cancel many runs",
    "leaderboard": "tabulate sweeps",
    "average": "average or ensemble the runs of a sweep",
    "adapt": "adapt the runs of a sweep to their targets at test time",
    "analyze": "draw curves, and diagnose the frequency bias of models",
    "evaluate": "score a model on a folder of images",
    "export": "write a model as a folder that timm loads",
    "cache": "list or clear the decoded datasets",
    "download": "fetch or verify a dataset",
    "bridge": "run DomainBed's own scripts with dgfreq plugged in",
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="dgfreq",
        epilog="\n".join(f"  {name:<12} {text}" for name, text in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below")
    name = parser.parse_args(sys.argv[1:2]).command
    module = "bridge.__main__" if name == "bridge" else name
    return importlib.import_module(f"dgfreq.{module}").main(sys.argv[2:])


if __name__ == "__main__":
    sys.exit(main())

"""What the commands share: error reporting, and the flags that describe a run."""

import argparse
import contextlib
import functools
import gc
import io
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dgfreq.errors import Interrupted, Restart, UserError
from dgfreq.protocols import PROTOCOLS
from dgfreq.registry import locate_plugins
from dgfreq.spec import PRECISIONS, Site

Main = Callable[[Sequence[str] | None], int]


def command(body: Main) -> Callable[..., int]:
    """Decorate a command, so that a user's mistake is one message and an exit status."""

    @functools.wraps(body)
    def main(argv: Sequence[str] | None = None) -> int:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # The locale may be ASCII.
        try:
            return body(argv)
        except BrokenPipeError:  # As in `dgfreq leaderboard | head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except (UserError, OSError) as error:
            # A caller that gave its own arguments must not have its process replaced.
            if isinstance(error, Restart) and argv in (None, sys.argv[2:]):
                sys.stdout.flush()
                os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
            print(f"error: {error}", file=sys.stderr)
            return 1
        except UnicodeEncodeError as error:
            remedy = "Use a UTF-8 locale, or set PYTHONUTF8=1."
            print(f"error: Cannot encode {error.object[:200]!a}. {remedy}", file=sys.stderr)
            return 1
        except (Interrupted, KeyboardInterrupt):
            print("Stopped. Run the same command to continue.", file=sys.stderr)
            return 130

    return main


@contextlib.contextmanager
def paused_collector() -> Iterator[None]:
    """Reading a large sweep makes many objects and no garbage, so collecting only costs time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def print_utf8(text: str) -> None:
    """Print as UTF-8 whatever the locale, for output that is meant for a file."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    print(text)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(
            f"""not valid JSON ({error}). Quote it like this: '{{"lr": 0.001}}'"""
        ) from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("""expected a JSON object, such as '{"lr": 0.001}'""")
    return value


class _SetsHparams(argparse.Action):
    """`--select_by` is short for a key of `--hparams`, whichever of them comes first."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        setattr(args, self.dest, value)
        args.hparams = (args.hparams or {}) | given(args, ["select_by"])


def absolute_path(text: str) -> str:
    return str(Path(text).expanduser().absolute())


def add_plugin_flag(parser: Any) -> None:
    parser.add_argument(
        "--plugin",
        dest="plugins",
        action="append",
        metavar="MODULE",
        help="a module name or .py file that registers something of yours; may be repeated",
    )


def add_model_flags(parser: Any, what: str) -> None:
    """Add the flags of a command that opens one model."""
    add = parser.add_argument
    add("run", metavar="RUN", help=what)
    add("--checkpoint", default="selected", help="selected (the default), last or step<N>")
    add("--classes", nargs="+", metavar="NAME", help="in label order (default: the model's own)")
    add_plugin_flag(parser)


def add_site_flags(parser: Any) -> None:
    """Flags for `Site`. Those that are not given are None."""
    add = parser.add_argument
    add("--data_dir", type=absolute_path, help="the datasets' folder, a table or a description")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add(
        "--allow_partial_data",
        action="store_true",
        default=None,
        help="accept image counts that differ from the published ones, and mark the records",
    )
    add_plugin_flag(parser)


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    """Flags that `train` and `sweep launch` share. Those that are not given are None."""
    group = parser.add_argument_group("each run")
    add_site_flags(group)
    add = group.add_argument
    switch: dict[str, Any] = {"action": "store_true", "default": None}
    add("--protocol", choices=PROTOCOLS, help="default: domainbed; paper for single-source data")
    fix = functools.partial(add, action=_SetsHparams)
    fix("--hparams", type=json_object, metavar="JSON", help="hyperparameters to fix")
    fix("--select_by", metavar="METRIC", help="chooses checkpoints and draws (default: accuracy)")
    add("--val_envs", type=int, nargs="+", help="domains that select, and never train")
    add("--steps", type=int, help="number of updates (default: the protocol's)")
    add("--checkpoint_freq", type=int, help="evaluate every N steps (default: the protocol's)")
    add("--holdout_fraction", type=float, help="share of each domain kept for validation")
    add("--precision", choices=PRECISIONS, help="default: auto, which is bf16 where it is native")
    add("--save_model_every_checkpoint", help="keep a checkpoint per evaluation", **switch)
    add("--skip_model_save", help="keep no checkpoint once the run ends", **switch)
    add(
        "--gradient_probe",
        type=int,
        nargs="?",
        const=512,
        metavar="N",
        help="record gradient spectra of N images per domain (default 512) at each evaluation",
    )
    add("--compile", choices=("auto", "on", "off"), help="default: auto, only where it pays")
    add("--tensorboard", help="write live curves into each run's folder", **switch)
    add("--same_code", action="store_true", help="vouch that edits to plugins change no result")
    add("--save_interval", type=float, metavar="SECONDS", help="between saves (default 300)")
    add("--task", choices=["domain_generalization"], help=argparse.SUPPRESS)
    add("--uda_holdout_fraction", type=float, choices=[0.0], help=argparse.SUPPRESS)


def given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The flags among `names` that the user gave."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def site_from(args: argparse.Namespace) -> Site:
    """The `Site` that the flags describe. Its plugins are not loaded yet."""
    fields = given(args, Site.__struct_fields__)
    fields["plugins"] = locate_plugins(args.plugins or ())
    return Site(**fields)

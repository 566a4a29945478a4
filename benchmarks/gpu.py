"""The GPU tests and the benchmarks that matter most on a GPU, the default path first.

It needs no dataset and no peer. Every row and traceback is written as soon as it is known.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

_NEEDED = """
    pytest xdist torch torchvision timm sklearn pandas matplotlib jinja2 tabulate peft msgspec
    filelock psutil tomli_w
""".split()
_HAS_GPU = "import torch; exit(not torch.cuda.is_available())"


def _run(words: list[str], output: Path, seconds: float) -> bool:
    """Whether a module ended well in time. If it is late, it is ended with all that it started."""
    print(f"{' '.join(words)} > {output}", flush=True)
    with output.open("w", buffering=1) as file:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", *words],
            cwd=Path(__file__).parent.parent,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            return process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            print(f"\nStopped after {seconds:.0f} s.", file=file)
            return False
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "--output_dir", type=Path, default="gpu_output", help="default: %(default)s"
    )
    parser.add_argument("--minutes", type=float, default=9, help="in all (default: %(default)s)")
    parser.add_argument("--release", help="a checkout of dgfreq 0.1.0, to compare a digits step")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes
    if missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
        parser.error(f'{", ".join(missing)} cannot be imported. Run: pip install ".[test]"')
    if subprocess.run([sys.executable, "-c", _HAS_GPU]).returncode:
        parser.error("torch finds no GPU.")
    args.output_dir.mkdir(parents=True, exist_ok=True)
    workers = str(min(8, len(os.sched_getaffinity(0))))
    tests = ["pytest", "--cuda", "-v", "-n", workers, "--dist", "load", "-k"]
    rows = ["benchmarks", "--groups", "accelerated", "--steps", "1501"]
    rows += ["--release", os.path.abspath(args.release)] if args.release else []
    # Each stage's file, its command, and the most that it may take of the time that is left.
    stages = (
        ("default_tests.txt", [*tests, "not blocks"], 0.5),
        ("default_rows.md", [*rows, "--only", "^Default"], 0.8),
        ("compiled_tests.txt", [*tests, "blocks"], 0.6),
        ("compiled_rows.md", [*rows, "--only", "^Compiled"], 1),
    )
    failed = []
    for name, words, share in stages:
        if not _run(words, args.output_dir / name, share * (deadline - time.monotonic())):
            failed.append(name)
        print(*(args.output_dir / name).read_text().splitlines()[-12:], sep="\n", flush=True)
    print(f"Failed or cut short: {', '.join(failed)}" if failed else "All passed.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())

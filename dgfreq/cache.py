"""List or clear the cache of decoded datasets. A run that needs one again decodes it again."""

import argparse
import contextlib
import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from dgfreq import cli
from dgfreq.datasets.cache import TITLE_FILE
from dgfreq.datasets.layout import bare
from dgfreq.errors import DamagedFile, UserError, in_units, suggest
from dgfreq.files import cache_folder, lock_on, read_json
from dgfreq.tasks.flags import require_consent

# The entries of release 0.1.0, which no later one reads.
_UNNAMED = "outdated"


def _entries() -> dict[str, list[Path]]:
    """The cache's folders by dataset. Anything else in DGFREQ_CACHE is left alone."""
    entries = defaultdict(list)
    for folder in sorted(cache_folder().glob("*/")):
        ours = any((folder / name).exists() for name in (TITLE_FILE, "pixels.bin"))
        if ours and re.fullmatch("[0-9a-f]{16}", folder.name) and not folder.is_symlink():
            title = None
            with contextlib.suppress(DamagedFile):
                title = read_json(folder / TITLE_FILE, str)
            entries[title or _UNNAMED].append(folder)
    return dict(sorted(entries.items()))


def _size(folders: Sequence[Path]) -> int:
    return sum(file.stat().st_size for folder in folders for file in folder.iterdir())


def _listing(entries: dict[str, list[Path]]) -> str:
    rows = [(title, len(folders), in_units(_size(folders))) for title, folders in entries.items()]
    table = tabulate(rows, ("Dataset", "Entries", "Size"), disable_numparse=True)
    return f"{table}\n{in_units(sum(map(_size, entries.values())))} in {cache_folder()}"


def _named(entries: dict[str, list[Path]], names: Sequence[str]) -> dict[str, list[Path]]:
    """A name also stands for the titles that add to it in brackets."""
    found: dict[str, list[Path]] = {}
    for name in names:
        titles = [t for t in entries if bare(name) in (bare(t), bare(t.partition(" (")[0]))]
        if not titles:
            raise UserError(f"The cache holds no dataset {name!r}. {suggest(name, entries)}")
        found |= {title: entries[title] for title in titles}
    return found


@cli.command
def main(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="dgfreq cache", description=__doc__)
    parser.add_argument("command", choices=("list", "clear"))
    parser.add_argument("datasets", nargs="*", metavar="DATASET", help="default: all")
    parser.add_argument("--skip_confirmation", action="store_true", help="never ask")
    args = parser.parse_args(argv)

    if not (entries := _entries()):
        print(f"{cache_folder()} holds no dataset.")
        return 0
    entries = _named(entries, args.datasets) or entries
    print(_listing(entries), flush=True)
    if args.command == "list":
        return 0
    question = "Delete these? A run that is using one of them on another machine may fail."
    require_consent(question, args.skip_confirmation)
    freed = 0
    for title, folders in entries.items():
        for folder in folders:
            try:
                with lock_on(folder, timeout=1):
                    freed += _size([folder])
                    shutil.rmtree(folder)
            except TimeoutError:
                print(f"Kept a version of {title} that is being decoded now.")
    print(f"Freed {in_units(freed)}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())

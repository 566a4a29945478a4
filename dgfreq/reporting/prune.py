"""`sweep prune`: deleting the checkpoints that no table reports. Records always stay."""

import contextlib
import os
from collections import defaultdict
from pathlib import Path

from dgfreq.errors import counted, in_units
from dgfreq.files import lock_on
from dgfreq.reporting.grouping import group_runs
from dgfreq.reporting.reported import reported_picks
from dgfreq.reporting.runs import collect
from dgfreq.reporting.selection import allowed_rules, own_choice
from dgfreq.runs.folder import RunFolder
from dgfreq.sweeps.manifest import launched_manifest
from dgfreq.tasks.flags import require_consent
from dgfreq.tasks.work import state_folder

_SUPERSEDED, _UNSELECTED, _OTHERS = (
    "of superseded runs",
    "of runs that no selection rule chose",
    "that the chosen runs have beside the chosen ones",
)
_LOSS = (
    "All records stay, and so does every table. `dgfreq average` and `analyze --runs all` need the "
    "unchosen runs' checkpoints, so run them first."
)


def _checkpoints(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return [Path(entry.path) for entry in entries if entry.name.endswith(".pt")]


def _unneeded(root: Path) -> dict[str, list[Path]]:
    """The files that can go, by the reason."""
    manifest, collection = launched_manifest(root), collect([root])
    kept: dict[str, set[str]] = defaultdict(set)
    for group in group_runs(collection)[0]:
        for rule in allowed_rules(group):
            for _, pick in reported_picks(group, rule):
                # `dgfreq.load` of a chosen run opens selected.pt, whichever rule chose it.
                names = kept[pick.run.path]
                names.add("selected")
                if pick.step != own_choice(pick.run, last=False).step:
                    names.add("last" if rule in ("oracle", "last") else f"step{pick.step}")
    ended = {run.path for run in collection.runs}
    ended |= {run.path for run in collection.incomplete if run.state == "diverged"}
    unneeded: dict[str, list[Path]] = defaultdict(list)
    for name in manifest.runs:
        folder = root / name
        # A link may lead into another sweep, and a name from a damaged file anywhere.
        if not folder.is_dir() or folder.resolve().parent != root or RunFolder(folder).is_live():
            continue
        if name in manifest.superseded:
            unneeded[_SUPERSEDED] += _checkpoints(folder)
        elif str(folder) in kept:
            unneeded[_OTHERS] += [
                p for p in _checkpoints(folder) if p.stem not in kept[str(folder)]
            ]
        elif str(folder) in ended:
            unneeded[_UNSELECTED] += _checkpoints(folder)
    return {reason: files for reason, files in unneeded.items() if files}


def _size(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def prune(root: Path, ask: bool, dry_run: bool) -> str:
    """Say what would go, ask, and delete it. Returns the last line to print."""
    if not (unneeded := _unneeded(root)):
        return "There is nothing to prune."
    for reason, files in unneeded.items():
        runs = counted(len({file.parent for file in files}), "run")
        print(f"{in_units(_size(files))}: {counted(len(files), 'checkpoint')} {reason} ({runs})")
    print(_LOSS, flush=True)
    if dry_run:
        return "Nothing was deleted."
    shown = {file for files in unneeded.values() for file in files}
    require_consent(f"Delete {counted(len(shown), 'checkpoint')}?", skip=not ask)
    freed = 0
    with lock_on(state_folder(root)):
        if ask:  # A launch may have brought runs back while the question was open.
            shown &= {file for files in _unneeded(root).values() for file in files}
        by_run = defaultdict(list)
        for file in shown:
            by_run[file.parent].append(file)
        for folder, files in by_run.items():
            with contextlib.suppress(TimeoutError), lock_on(folder, timeout=1):
                freed += _size(files)
                for file in files:
                    file.unlink()
    return f"Freed {in_units(freed)}."

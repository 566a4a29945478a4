"""`sweep prune`: deleting the checkpoints that no table reports. Records always stay."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from dgfreq.errors import counted, in_units
from dgfreq.files import lock_on
from dgfreq.reporting.grouping import group_runs
from dgfreq.reporting.selected import reported_picks
from dgfreq.reporting.selection import allowed_rules
from dgfreq.runs.collect import Run, collect
from dgfreq.runs.folder import RunFolder, State, state_folder
from dgfreq.runs.manifest import launched_manifest
from dgfreq.sweeps.cleanup import is_inside
from dgfreq.tasks.dispatch import require_known
from dgfreq.tasks.flags import require_consent
from dgfreq.tasks.state import survey

_SUPERSEDED, _UNSELECTED, _OTHERS = (
    "of superseded runs",
    "of runs that no selection rule chose",
    "that the chosen runs have beside the chosen ones",
)
_LOSS = (
    "All records stay, and so does every table. `dgfreq average` and `analyze --runs all` need the "
    "unchosen runs' checkpoints, so run them first."
)


def _needed(runs: list[Run]) -> tuple[dict[str, set[str]], set[str]]:
    """By run id, the names of the checkpoints that tables report. And the runs that may yet win."""
    chosen: dict[str, set[str]] = defaultdict(set)
    undecided: set[str] = set()
    for group in group_runs(runs)[0]:
        for rule in allowed_rules(group.example):
            for _, pick in reported_picks(group, rule):
                # `dgfreq.load` of a chosen run opens selected.pt, whichever rule chose it.
                chosen[pick.run.resolved.run_id] |= {"selected", pick.checkpoint()}
        for entry in group.entries:
            # A draw has no leave-one-domain-out score until all of its runs have finished.
            waiting = {run.spec.trial_seed for run in entry.missing if run.state != State.DIVERGED}
            undecided.update(r.resolved.run_id for r in entry.runs if r.spec.trial_seed in waiting)
    return chosen, undecided


def _link_targets(root: Path) -> Iterable[Path]:
    """What the links below the sweep lead to. Whoever made one wants that file or run."""
    for folder, subfolders, files in os.walk(root):
        paths = (os.path.join(folder, name) for name in (*subfolders, *files))
        yield from (Path(path).resolve() for path in paths if os.path.islink(path))


def _unneeded(root: Path) -> dict[str, list[Path]]:
    """The files that can go, by the reason."""
    manifest, runs = launched_manifest(root), collect([root]).runs
    state = survey(root, manifest.runs)
    require_known(state)
    by_folder = {run.path: run for run in runs}
    ours = {name: by_folder.get(str(root / name)) for name in manifest.runs}
    chosen, undecided = _needed(runs)
    if len(runs) > len(launched := list(filter(None, ours.values()))):
        # Runs that were put here may beat ours, and may be taken away again.
        chosen_alone, undecided_alone = _needed(launched)
        undecided |= undecided_alone
        for run_id, names in chosen_alone.items():
            chosen[run_id] |= names
    awaited = (run for run in launched if run.state is not State.DONE)
    members = {name for run in awaited for name in run.resolved.derived_from}
    linked, unneeded = set(_link_targets(root)), defaultdict(list)
    for name, run in ours.items():
        run_id = run.resolved.run_id if run else ""
        is_live = state.states[name] in (State.RUNNING, State.QUEUED)
        if is_live or name in members or root / name in linked or not is_inside(root, name):
            continue
        if name in manifest.superseded:
            reason = _SUPERSEDED
        elif run and run.state in (State.DONE, State.DIVERGED) and run_id not in undecided:
            reason = _OTHERS if chosen[run_id] else _UNSELECTED
        else:
            continue
        for file in RunFolder(root / name).written_files(manifest.runs[name].spec):
            if file.suffix == ".pt" and file.stem not in chosen[run_id] and file not in linked:
                unneeded[reason].append(file)
    return unneeded


def _size(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def prune(root: Path, ask: bool, dry_run: bool) -> str:
    """Say what would go, ask, and delete it. Returns the last line to print."""
    if not (unneeded := _unneeded(root)):
        return "There is nothing to prune."
    for reason, files in unneeded.items():
        runs = counted(len({file.parent for file in files}), "run")
        print(f"{in_units(_size(files))}: {counted(len(files), 'checkpoint')} {reason} ({runs})")
        if dry_run:
            print(*(f"  {file.parent.name}/{file.name}" for file in sorted(files)), sep="\n")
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

"""Stopping, withdrawing and clearing unfinished runs. `names` narrows that to some of them."""

import contextlib
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from dgfreq.errors import UserError, counted
from dgfreq.files import is_locked, lock_on
from dgfreq.runs.damage import set_aside
from dgfreq.runs.folder import RunFolder, State, state_folder
from dgfreq.runs.manifest import Manifest, changing_manifest, launched_manifest
from dgfreq.spec import RunSpec
from dgfreq.sweeps.status import survey_runs
from dgfreq.tasks import queue
from dgfreq.tasks.dispatch import require_known
from dgfreq.tasks.flags import require_consent
from dgfreq.tasks.state import Survey, survey
from dgfreq.tasks.work import Submission, read_submissions

_PATIENCE = 90


def _job_indices(submission: Submission, names: Collection[str] | None) -> set[int]:
    """The submission's jobs that hold any of those runs."""
    jobs = enumerate(submission.jobs)
    return {index for index, job in jobs if names is None or any(run in names for run in job)}


def cancel(root: Path, names: Collection[str] | None = None) -> str:
    """Stop this sweep's jobs and local launches, and wait for their runs to save."""
    if not read_submissions(root):
        launched_manifest(root)
    with lock_on(state_folder(root)):
        # The jobs of a folder that this one was copied from are not ours.
        ours = [s for s in read_submissions(root) if s.root == str(root) or s.was_moved()]
        indices = {s.name: _job_indices(s, names) for s in ours}
        ours = [s for s in ours if indices[s.name]]
        local = [s for s in ours if not s.is_slurm and not s.was_moved()]
        launches = [s for s in local if is_locked(s.folder)]
        for submission in local:
            submission.cancel()
        queued = queue.jobs_of(s for s in ours if s.is_slurm)
        jobs = {(name, n): job for (name, n), job in queued.items() if n in indices[name]}
        arrays = [s for s in ours if s.name in {name for name, _ in jobs}]
        # Later arrays first, or they would start as soon as those that they wait for are gone.
        for array in reversed(arrays):
            is_whole = len(indices[array.name]) == len(array.jobs)
            part = [job for (name, _), job in jobs.items() if name == array.name]
            queue.cancel(array, () if is_whole else part)
    deadline = time.monotonic() + _PATIENCE
    while jobs.keys() & queue.jobs_of(arrays) or any(is_locked(s.folder) for s in launches):
        if time.monotonic() > deadline:
            raise UserError(f"Some jobs are still ending after {_PATIENCE} s. Cancel again later.")
        time.sleep(0.5)
    stopped = f"{counted(len(jobs), 'job')} and {counted(len(launches), 'local launcher')}"
    return f"Cancelled {stopped}. Launch again to resume."


def withdraw(root: Path) -> str:
    """Drop the idle, unfinished runs from the plan. Diverged ones are results, and stay."""
    launched_manifest(root)
    with changing_manifest(root) as manifest:
        state = survey(root, manifest.planned(derived_too=True))
        require_known(state)
        idle = state.having(State.TODO, State.STOPPED, State.FAILED)
        manifest.withdrawn.update(idle)
    text = (
        f"Withdrew {counted(len(idle), 'unfinished run')}. No file was deleted, and a launch that "
        "asks for them again resumes them."
    )
    if live := state.having(State.RUNNING, State.QUEUED):
        text += f" {counted(len(live), 'run')} still queued or running: cancel the sweep first."
    return text


def set_damaged_aside(state: Survey, manifest: Manifest) -> None:
    """Clear the folders of damaged runs, so that they train anew. Nothing is deleted."""
    with lock_on(state_folder(state.root)):
        # Another launch may have been faster.
        now = survey_runs(state.root, state.having(State.DAMAGED), thorough=True)
        for name in now.having(State.DAMAGED):
            folder = RunFolder(state.root / name)
            with contextlib.suppress(TimeoutError), lock_on(folder.path, timeout=3):
                aside = set_aside(folder, manifest.runs[name].spec)
                print(f"{now.failures[name].cause} Its files are now in {aside}.")


def is_inside(root: Path, name: str) -> bool:
    """A link may lead into another sweep, and a name from a damaged file anywhere."""
    return (root / name).is_dir() and (root / name).resolve() == root / Path(name).name


def _clear(folder: RunFolder, spec: RunSpec) -> None:
    """Delete what the run wrote, and then each folder that this leaves empty."""
    curves = [
        path for path in folder.path.glob("tensorboard/*/events.out.*") if path.resolve() == path
    ]
    locks = folder.path / ".lock", *folder.path.glob(".lock.*")  # A killed job leaves its lease.
    for path in (*folder.written_files(spec), *curves, *locks):
        path.unlink(missing_ok=True)
    for path in {curve.parent for curve in curves}:
        with contextlib.suppress(OSError):
            path.rmdir()
            path.parent.rmdir()


def delete_incomplete(root: Path, ask: bool, names: Collection[str] | None = None) -> str:
    """Delete the files of stopped, failed and damaged runs, so that they start afresh."""
    planned = launched_manifest(root).planned()

    def incomplete(among: Collection[str]) -> dict[str, str]:
        state = survey_runs(root, among)
        require_known(state)
        ended = state.having(State.STOPPED, State.FAILED, State.DAMAGED)
        return {name: state.states[name] for name in ended if (root / name).exists()}

    found, deleted = incomplete(planned if names is None else names), 0
    for name in [name for name in found if not is_inside(root, name)]:
        print(f"{root / name} is a link to another folder, so it is left alone.")
        del found[name]
    if found:
        kinds = ", ".join(f"{count} {now}" for now, count in Counter(found.values()).items())
        question = f"Delete {counted(len(found), 'run')} ({kinds}), checkpoints and logs included?"
        require_consent(question, skip=not ask)
        with lock_on(state_folder(root)):
            for name, now in incomplete(found).items():
                folder = RunFolder(root / name)
                with contextlib.suppress(TimeoutError), lock_on(folder.path, timeout=1):
                    if now == State.DAMAGED or not folder.done.exists():
                        _clear(folder, planned[name].spec)
                        deleted += 1
                with contextlib.suppress(OSError):  # The user's own files stay.
                    folder.path.rmdir()
    return f"Deleted {counted(deleted, 'incomplete run')}."

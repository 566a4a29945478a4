"""`sweep cancel` and `sweep delete_incomplete`. `names` narrows them to some of the runs."""

import contextlib
import shutil
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from dgfreq.errors import UserError, counted
from dgfreq.files import is_locked, lock_on
from dgfreq.runs.folder import RunFolder
from dgfreq.sweeps.manifest import launched_manifest
from dgfreq.sweeps.repair import survey_runs
from dgfreq.tasks import queue
from dgfreq.tasks.dispatch import require_known
from dgfreq.tasks.flags import require_consent
from dgfreq.tasks.work import Submission, read_submissions, state_folder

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


def delete_incomplete(root: Path, ask: bool, names: Collection[str] | None = None) -> str:
    """Delete the folders of stopped, failed and damaged runs, so that they start afresh."""
    planned = launched_manifest(root).planned()

    def incomplete(among: Collection[str]) -> dict[str, str]:
        state = survey_runs(root, among)
        require_known(state)
        ended = state.having("stopped", "failed", "damaged")
        return {name: state.states[name] for name in ended if (root / name).exists()}

    found, deleted = incomplete(planned if names is None else names), 0
    if found:
        kinds = ", ".join(f"{count} {now}" for now, count in Counter(found.values()).items())
        question = f"Delete {counted(len(found), 'run')} ({kinds}), checkpoints and logs included?"
        require_consent(question, skip=not ask)
        with lock_on(state_folder(root)):
            for name, now in incomplete(found).items():
                with contextlib.suppress(TimeoutError), lock_on(root / name, timeout=1):
                    if now == "damaged" or not RunFolder(root / name).done.exists():
                        shutil.rmtree(root / name)
                        deleted += 1
    return f"Deleted {counted(deleted, 'incomplete run')}."

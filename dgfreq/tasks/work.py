"""Tasks, and the record of which launch has claimed which. Kept in `<folder>/.dgfreq/`."""

import os
import shutil
from pathlib import Path
from typing import Any

import msgspec

from dgfreq.files import read_json, write_json
from dgfreq.runs.folder import state_folder
from dgfreq.runs.record import FORMAT_VERSION, check_version
from dgfreq.spec import Site
from dgfreq.tasks.config import Launcher


class Work(msgspec.Struct):
    """Tasks of one kind. A task's id names its folder, where it leaves `done` or `failure.json`.

    Attributes:
        module: has `run_task(payload, site, folder, stop)`, and `describe_task(payload, folder)`
            for the line that is printed when a task ends.
        payloads: JSON-like values by task id.
        memory: a rough need per task on a CPU, in bytes.
        imports: libraries that the tasks need besides `module`, to import once for all of them.
        kinds: by task id. Tasks of one kind share what they compile.
        groups: by task id, for a local launch's estimate. Tasks of one group take about as long.
    """

    module: str
    payloads: dict[str, Any]
    site: Site
    memory: int = 2**30
    imports: list[str] = []
    kinds: dict[str, str] = {}
    groups: dict[str, str] = {}


class Submission(msgspec.Struct):
    """One local launch or one job array. `jobs` lists the task ids of each of its jobs."""

    name: str
    root: str
    jobs: list[list[str]]
    launcher: Launcher
    job_id: str = ""
    format_version: int = FORMAT_VERSION

    @property
    def is_slurm(self) -> bool:
        return self.launcher.command_launcher == "slurm"

    @property
    def folder(self) -> Path:
        return state_folder(Path(self.root)) / "jobs" / self.name

    def job_failure(self, index: int) -> Path:
        """Where a job's script says what failed outside its tasks, such as a setup line."""
        return self.folder / f"failed-{index}"

    def job_log(self, index: int) -> Path:
        job = f"{self.job_id}_{index}" if len(self.jobs) > 1 else self.job_id
        if self.job_id:
            return self.folder / f"{job}_0_log.out"
        return self.folder  # The launch never learnt the id that names the log.

    def remove(self) -> None:
        shutil.rmtree(self.folder)

    def cancel(self) -> None:
        """Ask the processes that work on it to stop. SLURM's jobs are told by `scancel`."""
        (self.folder / "cancel").touch()

    def is_cancelled(self) -> bool:
        return (self.folder / "cancel").exists()

    def was_moved(self) -> bool:
        """Whether the folder of the tasks has been moved or deleted since this was saved."""
        return not (self.folder / "submission.json").exists()

    def save(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_json(self.folder / "submission.json", self)

    def save_with(self, work: Work) -> None:
        """Save this, and the part of `work` that its jobs will read."""
        self.save()
        payloads = {task: work.payloads[task] for job in self.jobs for task in job}
        kinds = {task: work.kinds[task] for task in payloads if task in work.kinds}
        part = msgspec.structs.replace(work, payloads=payloads, kinds=kinds, groups={})
        write_json(self.folder / "work.json", part)


def new_submission(root: Path, jobs: list[list[str]], launcher: Launcher) -> Submission:
    # The name is the job's, so it can be found even if the launch died before learning its id.
    return Submission(f"dgfreq-{os.urandom(6).hex()}", str(root), jobs, launcher)


def read_submissions(root: Path) -> list[Submission]:
    """Oldest first. Those made before the folder was moved or copied have another `root`."""
    paths = sorted(state_folder(root).glob("jobs/*/submission.json"), key=_written)
    submissions = list(filter(None, (read_json(path, Submission) for path in paths)))
    for submission in submissions:
        check_version(submission.format_version, root)
    return submissions


def _written(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:  # A refused submission is removed at once.
        return 0

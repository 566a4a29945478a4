"""Starting whichever tasks are missing, locally or on SLURM."""

import contextlib
import time
from pathlib import Path

from dgfreq.errors import UserError, counted
from dgfreq.files import check_writable, lock_on, make_writable_folder
from dgfreq.registry import bridge
from dgfreq.runs.folder import RunFolder, State
from dgfreq.tasks import reasons
from dgfreq.tasks.config import Launcher
from dgfreq.tasks.failures import wait_text, waits
from dgfreq.tasks.state import LAUNCHABLE, Survey, survey
from dgfreq.tasks.work import Work, new_submission, state_folder


def unknown_advice(state: Survey) -> str:
    return (
        f"{state.problem}\nTry again later. If this folder has left that cluster for good, delete "
        f"{state_folder(state.root) / 'jobs'}."
    )


def require_known(state: Survey) -> None:
    if unknown := state.having(State.UNKNOWN):
        raise UserError(
            f"Cannot tell whether {len(unknown)} runs are still in SLURM's queue, so nothing was "
            f"done. {unknown_advice(state)}"
        )


def _call_domainbeds_launcher(name: str, commands: list[str] | None) -> None:
    """Without commands it is only looked up. It may return before they have started."""
    from dgfreq.tasks.child import in_child

    def launch() -> None:
        launcher = bridge("lookup").command_launcher(name)
        if commands:
            launcher(commands)

    in_child(launch)


def check_launcher(root: Path, launcher: Launcher, dry_run: bool = False) -> list[str]:
    """Refuse, before any long work, what the launcher or the folder cannot do. Returns notes."""
    notes = []
    if launcher.command_launcher == "slurm":
        from dgfreq.tasks import queue, slurm

        notes = slurm.check(root, launcher)
        if not dry_run:
            queue.call("sbatch", "--version")
    elif launcher.command_launcher != "local":
        _call_domainbeds_launcher(launcher.command_launcher, None)
    if not dry_run:
        check_writable(root)
    return notes


def dispatch(work: Work, root: Path, launcher: Launcher, wait: bool = False) -> Survey:
    """Start the tasks that nobody has. A local launch, or `wait`, returns once they have ended."""
    make_writable_folder(state_folder(root))
    kind = launcher.command_launcher
    with contextlib.ExitStack() as launch:
        # One launch at a time looks and claims, so two shells never take the same task.
        with lock_on(state_folder(root)):
            state = survey(root, work.payloads)
            require_known(state)
            tasks = state.having(*LAUNCHABLE)
            for task in state.having(State.FAILED):
                RunFolder(root / task).failure.unlink(missing_ok=True)
            if tasks and kind == "slurm":
                from dgfreq.tasks import slurm

                slurm.submit(work, tasks, state, launcher)
            elif tasks:
                jobs = [tasks] if kind == "local" else [[task] for task in tasks]
                submission = new_submission(root, jobs, launcher)
                submission.save()
                launch.enter_context(lock_on(submission.folder))
        if tasks and kind == "local":
            from dgfreq.tasks.local import run_here

            run_here(work, submission)
        elif tasks and kind != "slurm":
            from dgfreq.tasks.job import command

            submission.save_with(work)
            _call_domainbeds_launcher(
                kind, [f"{command(submission)} {n}" for n in range(len(jobs))]
            )
    state = survey(root, work.payloads)
    return _wait_for(state) if kind == "local" or wait else state


def _wait_for(state: Survey) -> Survey:
    if busy := state.having(State.RUNNING, State.QUEUED):
        print(f"Waiting for {counted(len(busy), 'running or queued task')}.", flush=True)
    while state.having(State.RUNNING, State.QUEUED, State.UNKNOWN):
        if stuck := [group for group in waits(state) if reasons.is_final(group["reason"])]:
            raise UserError(wait_text(stuck))
        time.sleep(5 if state.jobs or state.problem else 1)
        state = survey(state.root, state.states)
    if not state_folder(state.root).exists():
        raise UserError(f"{state.root} was moved or deleted during the wait.")
    return state

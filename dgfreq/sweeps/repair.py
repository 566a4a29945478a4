"""The states of a sweep's runs, with those whose files are damaged, and their way out."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from dgfreq.files import lock_on
from dgfreq.runs.damage import results_damage, resume_damage, set_aside
from dgfreq.runs.folder import Failure, RunFolder
from dgfreq.tasks.state import Survey, survey
from dgfreq.tasks.work import state_folder


def survey_runs(root: Path, names: Iterable[str], thorough: bool = False) -> Survey:
    """`survey`, which also looks into the files. `thorough` reads every finished run's records."""
    state, prefix = survey(root, names), f"{root}{os.sep}"
    for name, now in state.states.items():
        if now == "done":
            cause = results_damage(prefix + name, thorough)
        elif now in ("stopped", "failed") and os.path.isdir(prefix + name):
            cause = resume_damage(RunFolder(prefix + name))
        else:
            continue
        if cause:
            state.states[name], state.failures[name] = "damaged", Failure("damaged", cause)
    return state


def set_damaged_aside(state: Survey) -> None:
    """Clear the folders of damaged runs, so that they train anew. Nothing is deleted."""
    with lock_on(state_folder(state.root)):
        # Another launch may have been faster.
        now = survey_runs(state.root, state.having("damaged"), thorough=True)
        for name in now.having("damaged"):
            folder = RunFolder(state.root / name)
            with contextlib.suppress(TimeoutError), lock_on(folder.path, timeout=3):
                print(f"{now.failures[name].cause} Its files are now in {set_aside(folder)}.")

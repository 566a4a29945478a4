"""Why tasks have no result, or still wait, and what to do about it."""

import re
from collections import Counter
from typing import Any

from dgfreq.errors import listing
from dgfreq.runs.folder import State
from dgfreq.tasks import reasons
from dgfreq.tasks.state import Survey

_REMEDIES = {
    State.STOPPED: "Launch again to resume.",
    State.FAILED: "Remove the cause, and launch again.",
    State.DAMAGED: "Restore the file, or launch again to set its files aside and train anew.",
    State.DIVERGED: "The same settings would diverge again, so a launch passes over it.",
}


def _cause(state: Survey, task: str) -> str:
    if task in state.failures:
        return state.failures[task].cause
    launcher = state.claims[task][0].launcher.command_launcher if task in state.claims else "local"
    if launcher in ("local", "slurm"):
        return "Stopped before the end: cancelled, or killed with its job."
    return f"Handed to the launcher {launcher}, and not running now. It may still be in its queue."


def failures(state: Survey) -> list[dict[str, Any]]:
    """The tasks that ended without a result, grouped by cause, commonest first."""
    groups: dict[str, dict[str, Any]] = {}
    for task in state.having(*_REMEDIES):
        cause = _cause(state, task)
        alike, now = re.sub(r"[0-9a-f]{8,}|\d+", "", cause), state.states[task]
        new = {"state": now, "cause": cause, "remedy": _REMEDIES[now], "logs": []}
        groups.setdefault(alike, new)["logs"].append(str(state.log_of(task)))
    return sorted(groups.values(), key=lambda group: -len(group["logs"]))


def failure_text(groups: list[dict[str, Any]]) -> str:
    return "\n".join(
        f"\n{len(group['logs'])} {group['state']}: {group['cause']}\n{group['remedy']}"
        + listing(list(dict.fromkeys(group["logs"])))
        for group in groups
    )


def waits(state: Survey) -> list[dict[str, Any]]:
    """The tasks of pending jobs, grouped by SLURM's reason, commonest first."""
    jobs = map(state.job_of, state.having(State.QUEUED)) if state.jobs else ()
    counts = Counter(job.waits_for for job in jobs if job and job.waits_for)
    return [
        {"reason": reason, "runs": count, "advice": reasons.advice(reason)}
        for reason, count in counts.most_common()
    ]


def wait_text(groups: list[dict[str, Any]]) -> str:
    return "\n".join(
        f"{group['runs']} waiting in SLURM's queue ({group['reason']}). {group['advice']}".rstrip()
        for group in groups
    )

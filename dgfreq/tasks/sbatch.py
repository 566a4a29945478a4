"""What a cluster profile and the environment mean as options of `sbatch`."""

import os
from typing import Any

import msgspec

from dgfreq.errors import UserError
from dgfreq.tasks.config import Launcher

_SHORT = """a array  A account  b begin  B extra-node-info  c cpus-per-task  C constraint
d dependency  D chdir  e error  F nodefile  G gpus  H hold  i input  J job-name  k no-kill
L licenses  m distribution  M clusters  n ntasks  N nodes  o output  O overcommit  p partition
q qos  Q quiet  s oversubscribe  S core-spec  t time  v verbose  w nodelist  W wait  x exclude"""
_LONG_NAMES = dict(zip(_SHORT.split()[::2], _SHORT.split()[1::2], strict=True))
_LONG_NAMES["cluster"] = "clusters"
_MANAGED = {"time", "job-name", "array", "output", "error", "signal", "dependency", "no-requeue"}
_MANAGED |= {"nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "open-mode", "wrap"}
_MANAGED |= {"wait", "test-only", "parsable", "quiet"}  # They change what sbatch answers.
# Of those, the ones that a cluster which forbids them can do without.
_DISPENSABLE = {"time", "nodes", "ntasks"}
# sbatch refuses two options of one group.
_EXCLUSIVE = (
    {"cpus-per-task", "cpus-per-gpu"},
    {"mem", "mem-per-cpu", "mem-per-gpu"},
    {"exclusive", "oversubscribe"},
)
_FROM_ENVIRONMENT = ("partition", "account", "qos", "constraint", "wckey", "reservation")
_CLUSTER_VARIABLES = ("SLURM_CLUSTERS", "SBATCH_CLUSTERS")


def _table(launcher: Launcher) -> dict[str, Any]:
    """The profile's [sbatch] table, by long names. False leaves an option out."""
    names = (key.lstrip("-").replace("_", "-") for key in launcher.sbatch)
    return {
        _LONG_NAMES.get(name, name): False if value == "" else value
        for name, value in zip(names, launcher.sbatch.values(), strict=True)
    }


def options(launcher: Launcher) -> dict[str, Any]:
    """Options by long name. True stands for one that takes no value."""
    table = _table(launcher)
    # Not by truth, since `mem = 0` asks for all of a node's memory.
    given = {name: value for name, value in table.items() if value is not False}
    defaults: dict[str, Any] = {name: getattr(launcher, name, "") for name in _FROM_ENVIRONMENT}
    defaults |= {"time": launcher.timeout_min, "nodes": 1, "ntasks": 1, "requeue": True}
    defaults |= {"cpus-per-task": launcher.cpus, "mem": launcher.mem_gb and f"{launcher.mem_gb}G"}
    gres, per_task = (str(given.get(name, "")) for name in ("gres", "tres-per-task"))
    if launcher.gpus and not ("gpu" in gres + per_task or any(n.startswith("gpus") for n in given)):
        amount = ":".join(filter(None, (launcher.gpu_type, str(launcher.gpus))))
        defaults[launcher.gpu_syntax] = f"gpu:{amount}" if launcher.gpu_syntax == "gres" else amount
        if gres and "gres" in defaults:
            given["gres"] = f"{defaults['gres']},{gres}"
    replaced = set(table).union(*(group for group in _EXCLUSIVE if group & given.keys()))
    if "cpu" in per_task:
        replaced.add("cpus-per-task")
    kept = {name: value for name, value in defaults.items() if value and name not in replaced}
    return kept | given


def clusters(launcher: Launcher) -> str:
    """The value of --clusters, or "" for the cluster of this login node."""
    return str(_table(launcher).get("clusters") or "")


def with_clusters(launcher: Launcher) -> Launcher:
    """Write the environment's cluster into the settings, so that any shell finds the jobs."""
    named = next(filter(None, map(os.environ.get, _CLUSTER_VARIABLES)), "")
    if clusters(launcher) or not named:
        return launcher
    return msgspec.structs.replace(launcher, sbatch=launcher.sbatch | {"clusters": named})


def inherited(launcher: Launcher) -> list[str]:
    """The SBATCH_* variables that fill a gap. The others would override our settings."""
    given = options(launcher) | _table(launcher)
    return [f"SBATCH_{name.upper()}" for name in _FROM_ENVIRONMENT if name not in given]


def effective_options(launcher: Launcher) -> dict[str, Any]:
    """`options`, and those that sbatch will take from the environment."""
    found = {name.removeprefix("SBATCH_").lower(): os.getenv(name) for name in inherited(launcher)}
    return {name: value for name, value in found.items() if value} | options(launcher)


def check(launcher: Launcher) -> list[str]:
    """Refuse the options that dgfreq must set itself. Returns notes on the environment."""
    for group in _EXCLUSIVE:
        if len(both := sorted(group & options(launcher).keys())) > 1:
            raise UserError(f"sbatch takes only one of {' and '.join(both)}. Edit the profile.")
    for name, value in _table(launcher).items():
        if name in _MANAGED and not (name in _DISPENSABLE and value is False):
            remedy = ", and set timeout_min" if name == "time" else ""
            raise UserError(
                f"dgfreq decides the sbatch option {name!r}. Remove it from the profile{remedy}."
            )
    applied = inherited(launcher)
    if not clusters(launcher):
        applied += [name for name in _CLUSTER_VARIABLES if os.environ.get(name)][:1]
    return [
        f"{name}={value} from the environment {'applies' if name in applied else 'is ignored'}."
        for name, value in sorted(os.environ.items())
        if name.startswith("SBATCH_") or name in _CLUSTER_VARIABLES
    ]

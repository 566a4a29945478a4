"""Making runs out of a sweep's finished ones, such as averages."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from dgfreq.runs.folder import State
from dgfreq.runs.manifest import changing_manifest, read_manifest
from dgfreq.runs.resolved import ResolvedRun
from dgfreq.spec import Site
from dgfreq.sweeps.launch import RunTask
from dgfreq.sweeps.request import sites_of
from dgfreq.tasks.config import Launcher
from dgfreq.tasks.dispatch import check_launcher, dispatch
from dgfreq.tasks.state import Survey
from dgfreq.tasks.work import Work


def make_derived(
    root: Path,
    module: str,
    runs: Mapping[str, ResolvedRun],
    successors: Mapping[str, str],
    site: Site,
    launcher: Launcher,
) -> Survey:
    """Enter the runs into the sweep, and wait until the tasks of `module` have made them.

    Each is made with the data and the plugins of its first member.

    Args:
        successors: for an earlier derived run, the one that supersedes it once it is done.
    """
    for note in check_launcher(root, launcher):
        print(f"note: {note}")
    firsts = {run.derived_from[0] for run in runs.values()}
    launches = [launch for launch in read_manifest(root).launches if firsts & set(launch.runs)]
    found = zip(launches, sites_of(root, launches, site), strict=True)
    sites = {name: its_site for launch, its_site in found for name in launch.runs}
    bare = msgspec.structs.replace(site, plugins=())
    work = Work(module, {}, bare, 2**32, ["torch._dynamo", "timm"])
    # They are entered first, so that `prune` keeps their members meanwhile.
    with changing_manifest(root) as manifest:
        for name, run in runs.items():
            first = run.derived_from[0]
            task = RunTask(run, sites[first], run.spec.row_name or run.spec.algorithm)
            work.payloads[name] = msgspec.to_builtins(task)
            # They are superseded along with their members.
            manifest.runs[name] = run.replace(code=run.code | manifest.runs[first].code)
            if first in manifest.single_source:
                manifest.single_source.add(name)
        manifest.withdrawn -= runs.keys()
    state = dispatch(work, root, launcher, wait=True)
    done = set(state.having(State.DONE))
    with changing_manifest(root) as manifest:
        manifest.withdrawn |= runs.keys() - done
        manifest.replaced |= {old for old, new in successors.items() if new in done}
        manifest.replaced -= done
        manifest.update_superseded()
    return state

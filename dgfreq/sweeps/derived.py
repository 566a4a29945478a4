"""Making runs out of a sweep's finished ones: averages, and adapted models."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from dgfreq.reporting import leaderboard, print_board
from dgfreq.reporting.entries import Entry, Trial
from dgfreq.reporting.grouping import group_runs
from dgfreq.runs.collect import Run, collect
from dgfreq.runs.folder import RunFolder, State
from dgfreq.runs.manifest import changing_manifest, launched_manifest
from dgfreq.runs.resolved import ResolvedRun
from dgfreq.spec import Site
from dgfreq.sweeps.launch import RunTask
from dgfreq.sweeps.request import sites_of
from dgfreq.tasks.config import Launcher
from dgfreq.tasks.dispatch import check_launcher, dispatch
from dgfreq.tasks.failures import failure_text, failures
from dgfreq.tasks.work import Work


def _place(run: ResolvedRun) -> Any:
    """Equal for a derived run and a later one that replaces it, since it has more members."""
    return run.row_id, run.spec.test_envs, run.spec.trial_seed, run.spec.seed


class DerivedRuns:
    """The runs that one command adds to a sweep.

    Attributes:
        planned: those, by their folders' names.
        code: the versions of the pieces of code that they have, and their members lack.
        problems: why a row is left out, or has failed.
    """

    def __init__(self, root: Path) -> None:
        self.root, self.manifest, self.runs = root, launched_manifest(root), collect([root]).runs
        self.planned: dict[str, ResolvedRun] = {}
        self.code: dict[str, str] = {}
        self.problems: list[str] = []
        self.earlier = {
            os.path.basename(run.path): run.resolved
            for run in self.runs
            if run.resolved.derived_from and os.path.dirname(run.path) == str(root)
        }
        self._folders = {run.run_id: name for name, run in self.earlier.items()}

    def searches(self) -> Iterator[tuple[Entry, Trial, list[Run]]]:
        """The finished draws that the sweep has trained, for each current row, target and trial."""
        trained = {str(self.root / name) for name in self.manifest.runs.keys() - self.earlier}
        for entry in (entry for group in group_runs(self.runs)[0] for entry in group.entries):
            fewest = min((len(held) for _, held in entry.index), default=0)
            for (trial, held), draws in sorted(entry.index.items()):
                runs = [run for _, run in sorted(draws.items()) if run.path in trained]
                # Runs that hold out one more domain serve only leave-one-domain-out selection.
                is_reported = runs and (len(held) == fewest or runs[0].for_single_source)
                if is_reported and not entry.superseded:
                    yield entry, trial, runs

    def have_checkpoints(self, entry: Entry, runs: Sequence[Run]) -> bool:
        if all(RunFolder(run.path).checkpoint("selected").exists() for run in runs):
            return True
        self.leave_out(entry, "its runs lack checkpoints, after --skip_model_save or `sweep prune`")
        return False

    def leave_out(self, entry: Entry, reason: str) -> None:
        self.problems.append(f"{entry.label} is left out: {reason}.")

    def add(
        self,
        trial: Trial,
        members: Sequence[Run],
        command: str,
        method: str,
        hparams: Mapping[str, Any] = {},
        code: Mapping[str, str] = {},
    ) -> None:
        """Plan what `command` makes by `method` of a search's draws, which are given best first."""
        # The last draw's command is this row's, whereas draw 0 may be shared with another row.
        newest = max(members, key=lambda run: run.spec.hparams_seed)
        last, asked = newest.resolved, self.manifest.runs[os.path.basename(newest.path)].spec
        given = {name: value for name, value in asked.hparams.items() if name not in asked.searched}
        fixed = {k: v for k, v in last.hparams.items() if k in given or k not in last.searched}
        spec = msgspec.structs.replace(
            asked, hparams=given | {command: method}, searched=(), hparams_seed=0, seed=trial[1]
        )
        run = last.replace(
            spec=spec,
            hparams=fixed | {command: method, **hparams},
            searched=(),
            code=last.code | dict(code),
            derived_from=tuple(os.path.basename(run.path) for run in members),
        )
        self.planned[self._folders.get(run.run_id, f"{method}-{run.run_id}")] = run
        self.code |= code

    def make(self, module: str, site: Site, launcher: Launcher, plugins: Sequence[str] = ()) -> int:
        """Have the tasks of `module` make the runs, and print the tables. Returns an exit status.

        Each task gets the data and the plugins of its first member, and `plugins`.
        """
        if self.planned:
            for note in check_launcher(self.root, launcher):
                print(f"note: {note}")
            state = dispatch(self._enter(module, site, plugins), self.root, launcher, wait=True)
            done = set(state.having(State.DONE))
            places = {_place(run) for name, run in self.planned.items() if name in done}
            with changing_manifest(self.root) as manifest:
                manifest.withdrawn |= self.planned.keys() - done
                manifest.replaced |= {k for k, run in self.earlier.items() if _place(run) in places}
                manifest.replaced -= done
                manifest.update_superseded()
            if groups := failures(state):
                self.problems.append(failure_text(groups))
            print()
            print_board(leaderboard([self.root], rules=["usual"], kinds=["accuracy"]))
        for problem in dict.fromkeys(self.problems):
            print(problem, file=sys.stderr)
        return 1 if self.problems else 0

    def _enter(self, module: str, site: Site, plugins: Sequence[str]) -> Work:
        """Enter the runs into the sweep first, so that `prune` keeps their members meanwhile."""
        firsts = {run.derived_from[0] for run in self.planned.values()}
        launches = [launch for launch in self.manifest.launches if firsts & set(launch.runs)]
        sites: dict[str, Site] = {}
        for launch, its in zip(launches, sites_of(self.root, launches, site), strict=True):
            its = msgspec.structs.replace(its, plugins=(*its.plugins, *plugins))
            sites |= dict.fromkeys(launch.runs, its)
        bare = msgspec.structs.replace(site, plugins=())
        work = Work(module, {}, bare, 2**32, ["torch._dynamo", "timm"])
        with changing_manifest(self.root) as manifest:
            for name, run in self.planned.items():
                first, method = run.derived_from[0], name.rpartition("-")[0]
                title = f"{run.spec.row_name or run.spec.algorithm} + {method}"
                RunTask(run, sites[first], title).add_to(work, name)
                # They are superseded along with their members.
                manifest.runs[name] = run.replace(code=run.code | manifest.runs[first].code)
                if first in manifest.single_source:
                    manifest.single_source.add(name)
            manifest.code |= self.code
            manifest.withdrawn -= self.planned.keys()
        return work

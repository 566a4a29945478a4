"""`sweep launch`: plan, check, confirm and start."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from dgfreq.errors import UserError, counted, listing
from dgfreq.files import make_writable_folder
from dgfreq.reporting.labels import describe as describe_settings
from dgfreq.reporting.labels import rounded
from dgfreq.reporting.selection import saved_pick
from dgfreq.runs.collect import Run
from dgfreq.runs.folder import RunFolder, State, state_folder
from dgfreq.runs.manifest import Manifest, changing_manifest, launched_manifest, read_manifest
from dgfreq.runs.resolved import ResolvedRun, encode
from dgfreq.runs.results_file import parse
from dgfreq.spec import Site, target_name
from dgfreq.sweeps.cleanup import set_damaged_aside
from dgfreq.sweeps.edits import keep_copy
from dgfreq.sweeps.plan import describe
from dgfreq.sweeps.request import LaunchRequest
from dgfreq.sweeps.status import estimate, survey_runs
from dgfreq.sweeps.update import Checked, ManifestUpdate
from dgfreq.tasks.child import in_child
from dgfreq.tasks.config import Launcher
from dgfreq.tasks.dispatch import check_launcher, dispatch, require_known
from dgfreq.tasks.flags import confirm
from dgfreq.tasks.pool import preload
from dgfreq.tasks.state import LAUNCHABLE, Survey
from dgfreq.tasks.work import Work


class RunTask(msgspec.Struct):
    """A worker's payload.

    Attributes:
        title: what progress lines call its row.
        peers: how many runs, this one included, would share its compiled code.
    """

    run: ResolvedRun
    site: Site
    title: str
    peers: int = 1

    def add_to(self, work: Work, name: str) -> None:
        work.payloads[name] = msgspec.to_builtins(self)
        work.groups[name] = f"{self.title} on {self.run.spec.dataset}"


def describe_task(payload: Any, folder: Path) -> str:
    """A line such as "PhaMa on PACS, target A, seed 0: 81.2% on the target"."""
    task, files = msgspec.convert(payload, RunTask), RunFolder(folder)
    spec, dataset, scores = task.run.spec, task.run.spec.dataset, ""
    with contextlib.suppress(OSError, ValueError, IndexError):  # It may have no records.
        run = Run(str(folder), *parse(files.results.read_bytes(), str(folder))[0][-1])
        dataset, pick = run.record.dataset_title, saved_pick(run)
        if files.done.exists():
            what = "" if run.select_by == "accuracy" else " accuracy"
            scores = f": {pick.accuracy(spec.test_envs):.1%}{what} on the target"
            if run.record.val_acc is not None:
                scores += f", {run.results.validation[pick.at]:.1%} on validation"
    target = target_name(task.run.domains, spec.test_envs)
    draw = f", draw {spec.hparams_seed}" if spec.hparams_seed else ""
    if spec.searched:
        draw = ", " + describe_settings({k: rounded(spec.hparams[k]) for k in spec.searched})
    return f"{task.title} on {dataset}, target {target}, seed {spec.trial_seed}{draw}{scores}"


def _titles(runs: Mapping[str, ResolvedRun]) -> dict[str, str]:
    """For each run, its row's name, or its algorithm and the settings that it does not share."""
    values = defaultdict(set)
    for run in runs.values():
        values[run.spec.algorithm].add(encode(run.spec.row_hparams()))
    rows = {name: list(map(msgspec.json.decode, texts)) for name, texts in values.items()}
    titles = {}
    for name, run in runs.items():
        others, asked = rows[run.spec.algorithm], run.spec.row_hparams().items()
        varied = {k: v for k, v in asked if any(other.get(k) != v for other in others)}
        settings = f" ({describe_settings(varied)})" if varied else ""
        titles[name] = run.spec.row_name or run.spec.algorithm + settings
    return titles


def _check(
    root: Path, request: LaunchRequest, same_code: bool, local: bool, skip_check: bool
) -> Checked:
    def plan_and_check() -> Checked:
        sweep = request.sweep()
        asked = request.runs(sweep)
        if sweep:
            print(describe(asked), flush=True)

        from dgfreq.sweeps.preflight import Preflight

        preflight = Preflight(root, read_manifest(root), request.site, same_code)
        checked = preflight.check(asked, local)
        checked.unchecked = {} if skip_check else preflight.new_methods()
        checked.sweep = msgspec.to_builtins(sweep)
        return checked

    checked = in_child(plan_and_check, request.site.plugins)
    for name, hparams in checked.unchecked.items():
        checked.notes += _check_method(name, hparams, request.site.plugins)
    return checked


def _check_method(name: str, hparams: dict[str, Any], plugins: Sequence[str]) -> list[str]:
    """Refuse a method whose numbers would be wrong. Returns a note if it could not be checked."""

    def quick_check() -> list[tuple[str, str]]:
        from dgfreq.checks import findings

        return list(map(tuple, findings(name, hparams, quick=True)))  # type: ignore[arg-type]

    try:
        found = in_child(quick_check, plugins)
    except UserError as error:
        found = [("error", str(error))]
    if faults := [text for kind, text in found if kind == "unsound"]:
        raise UserError(
            f"{name} would give wrong numbers.{listing(faults)}\n"
            "Mend it, with `dgfreq check`. To launch it as it is, give --skip_check."
        )
    return [f"{name} was not checked. {text}" for kind, text in found if kind == "error"]


def covered_runs(root: Path, requests: Sequence[LaunchRequest]) -> set[str]:
    """The sweep's runs that a launch would ask for, in whichever version of the code they are."""
    manifest, asked = launched_manifest(root), set[str]()
    update = ManifestUpdate(root, manifest)

    def id_of(run: ResolvedRun) -> str:
        return update.with_precision(run).replace(code=dict.fromkeys(run.code, "")).run_id

    def resolve(request: LaunchRequest) -> Checked:
        from dgfreq.sweeps.preflight import Preflight

        preflight = Preflight(root, manifest, request.site, same_code=False)
        preflight.resolve(request.runs(request.sweep()))
        return preflight.checked

    for request in requests:
        checked = in_child(functools.partial(resolve, request), request.site.plugins)
        update.resolve_provisional(checked)
        asked.update(map(id_of, checked.runs))
    planned = manifest.planned()
    if names := {name for name, run in planned.items() if id_of(run) in asked}:
        return names
    raise UserError(
        f"These flags describe none of the {len(planned)} runs in {root}. Give those of its "
        "launch, or only --output_dir for all its runs."
    )


def launch(
    requests: Sequence[LaunchRequest],
    root: Path,
    launcher: Launcher,
    dry_run: bool,
    ask: bool,
    same_code: bool = False,
    skip_check: bool = False,
) -> Survey | None:
    """Start the runs that are missing. Returns their states, or None if it was not to start."""
    if RunFolder(root).info.exists():
        raise UserError(f"{root} is the folder of a single run. Choose another --output_dir.")
    local, notes = launcher.command_launcher == "local", check_launcher(root, launcher, dry_run)
    # Each run loads the plugins that it was launched with. Every optimiser imports dynamo.
    site = msgspec.structs.replace(requests[-1].site, plugins=())
    work = Work("dgfreq.sweeps.worker", {}, site, imports=["torch._dynamo"])
    if requests[-1].continued is not None:
        print(describe([spec for request in requests for spec in request.runs(None)]), flush=True)
    if local and not dry_run:
        preload(work)  # Once, for the check and for the runs.
    checks = [_check(root, request, same_code, local, skip_check) for request in requests]

    def updated(manifest: Manifest) -> ManifestUpdate:
        update = ManifestUpdate(root, manifest)
        for request, checked in zip(requests, checks, strict=True):
            update.add(request, checked)
        return update

    update = updated(read_manifest(root))
    state = survey_runs(root, update.shapes, thorough=True)
    missing = state.having(*LAUNCHABLE)
    for line in dict.fromkeys((*(line for c in checks for line in c.data), *update.changes)):
        print(line)
    _print_counts(state, update.manifest.runs)
    require_known(state)
    print("Checked the data, the hyperparameters and the weights.", flush=True)
    for note in dict.fromkeys((*update.notes, *notes)):
        print(f"note: {note}", flush=True)
    if dry_run:
        if missing and launcher.command_launcher == "slurm":
            from dgfreq.tasks import slurm

            print(f"\n{slurm.batch_script(root, missing, launcher)}")
        return None
    if missing and not confirm(f"Launch {counted(len(missing), 'run')}?", skip=not ask):
        return None
    make_writable_folder(root)
    make_writable_folder(state_folder(root))
    with changing_manifest(root) as manifest:
        update = updated(manifest)  # Afresh, since another launch may have entered its runs since.
        for checked in checks:
            for folder, files in checked.files.items():
                keep_copy(root, folder, files)
    set_damaged_aside(state, manifest)
    _add_tasks(work, update, missing)
    work.memory = max(checked.memory for checked in checks)
    work.imports += {name for checked in checks for name in checked.imports}
    return dispatch(work, root, launcher)


def _print_counts(state: Survey, runs: Mapping[str, ResolvedRun]) -> None:
    counts, missing = Counter(state.states.values()), state.having(*LAUNCHABLE)
    print(
        f"{counts[State.DONE]} done, {counts[State.RUNNING] + counts[State.QUEUED]} queued or "
        f"running, {counts[State.DIVERGED]} diverged, {len(missing)} to do."
    )
    if missing and (sentence := estimate(state, runs, missing)):
        print(sentence)
    if damaged := counts[State.DAMAGED]:
        print(f"{damaged} damaged, whose files will be set aside before they train anew.")


def _add_tasks(work: Work, update: ManifestUpdate, missing: Sequence[str]) -> None:
    manifest, shapes = update.manifest, update.shapes
    peers = Counter(shapes[name] for name in missing if name in shapes)
    titles = _titles({name: manifest.runs[name] for name in shapes})
    sites = {name: launch.site for launch in manifest.launches for name in launch.runs}
    for name, shape in shapes.items():
        RunTask(manifest.runs[name], sites[name], titles[name], peers[shape]).add_to(work, name)
        if not sites[name].plugins:  # A user's code could carry state from one run to the next.
            work.kinds[name] = shape

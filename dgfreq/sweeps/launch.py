"""`sweep launch`: plan, check, confirm and start."""

from collections import Counter
from pathlib import Path

import msgspec

from dgfreq.errors import UserError, counted
from dgfreq.files import lock_on, make_writable_folder
from dgfreq.registry import load_plugins
from dgfreq.runs.folder import RunFolder
from dgfreq.sweeps.checked import Checked
from dgfreq.sweeps.enrolment import Enrolment
from dgfreq.sweeps.manifest import read_manifest
from dgfreq.sweeps.plan import describe
from dgfreq.sweeps.repair import set_damaged_aside, survey_runs
from dgfreq.sweeps.request import Order
from dgfreq.sweeps.status import estimate
from dgfreq.sweeps.titles import row_titles
from dgfreq.tasks.child import in_child
from dgfreq.tasks.config import Launcher
from dgfreq.tasks.dispatch import check_launcher, dispatch, require_known
from dgfreq.tasks.flags import confirm
from dgfreq.tasks.pool import preload
from dgfreq.tasks.state import LAUNCHABLE, Survey
from dgfreq.tasks.work import Work, state_folder


def _check(root: Path, order: Order, local: bool) -> Checked:
    manifest = read_manifest(root)
    unnamed = {name: manifest.runs[name] for name in sorted(manifest.unnamed)}

    def plan_and_check() -> Checked:
        load_plugins(order.site.plugins)
        sweep = order.sweep() if order.continued is None else None
        asked = order.runs(sweep)
        print(describe(asked), flush=True)

        from dgfreq.sweeps.preflight import check

        return check(root, order, sweep, asked, unnamed, local)

    return in_child(plan_and_check)


def launch(
    order: Order, root: Path, launcher: Launcher, dry_run: bool, ask: bool, same_code: bool = False
) -> Survey | None:
    """Start the runs that are missing. Returns their states, or None if it was not to start."""
    if RunFolder(root).info.exists():
        raise UserError(f"{root} is the folder of a single run. Choose another --output_dir.")
    local, notes = launcher.command_launcher == "local", check_launcher(root, launcher, dry_run)
    work = Work("dgfreq.sweeps.worker", {}, order.site, imports=["torch._dynamo"])
    if local and not dry_run:
        preload(work)  # Once, for the check and for the runs.
    checked = _check(root, order, local)
    enrolment = Enrolment(root, order, checked, same_code)
    state = survey_runs(root, enrolment.runs, thorough=True)
    missing = state.having(*LAUNCHABLE)
    for line in (*checked.data, *enrolment.changes):
        print(line)
    print(
        f"{len(state.having('done'))} done, {len(state.having('running', 'queued'))} queued or "
        f"running, {len(state.having('diverged'))} diverged, {len(missing)} to do."
    )
    if missing and (sentence := estimate(state, enrolment.runs, missing)):
        print(sentence)
    if damaged := state.having("damaged"):
        print(f"{len(damaged)} damaged, whose files will be set aside before they train anew.")
    require_known(state)
    print("Checked the data, the hyperparameters and the weights.", flush=True)
    for note in (*enrolment.notes, *notes):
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
    with lock_on(state_folder(root)):
        # Afresh, since another launch may have entered its runs in the meantime.
        enrolment = Enrolment(root, order, checked, same_code)
        enrolment.save()
    set_damaged_aside(state)
    alike = Counter(enrolment.shapes[name] for name in missing if name in enrolment.shapes)
    titles = row_titles(enrolment.runs)
    for name, spec in enrolment.runs.items():
        data_dir = order.site_of(spec.dataset).data_dir
        work.payloads[name] = {"spec": msgspec.to_builtins(spec), "data_dir": data_dir}
        work.payloads[name]["title"] = titles[name]
        work.payloads[name]["runs_of_its_shape"] = alike[enrolment.shapes[name]]
    work.memory, work.imports = checked.memory, checked.imports
    work.kinds = enrolment.shapes
    return dispatch(work, root, launcher)

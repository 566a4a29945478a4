"""One run of a sweep, as a task."""

from pathlib import Path
from typing import Any

import msgspec

from dgfreq.errors import UserError
from dgfreq.files import lock_on
from dgfreq.runs.folder import RunFolder
from dgfreq.signals import StopFlag
from dgfreq.spec import RunSpec, Site
from dgfreq.sweeps.manifest import read_plan, read_precision, save_precision
from dgfreq.sweeps.titles import describe_run
from dgfreq.tasks.work import state_folder
from dgfreq.training import hardware
from dgfreq.training.run import train_run
from dgfreq.training.settings import Settings


def _decide_precision(root: Path, site: Site) -> str:
    """The sweep's precision, which the first run to ask decides by its own device."""
    native = hardware.choose_precision("auto", hardware.choose_device(site.device))
    with lock_on(state_folder(root)):
        if not (precision := read_precision(root)):
            save_precision(root, precision := native)
    return precision


def run_task(payload: Any, site: Site, folder: Path, stop: StopFlag) -> None:
    spec, root = msgspec.convert(payload["spec"], RunSpec), folder.parent
    site = msgspec.structs.replace(site, data_dir=payload["data_dir"])
    code = read_plan(root).counted_as(Settings.of(spec, site).code)
    if edited := [part for part in spec.code | code if code.get(part) != spec.code.get(part)]:
        raise UserError(
            f"The code of {', '.join(edited)} changed after this run was launched. Launch again to "
            "train the new version, or with --same_code if the edit changes no result."
        )
    if spec.precision == "auto" and not RunFolder(folder).checkpoint("resume").exists():
        spec = msgspec.structs.replace(spec, precision=_decide_precision(root, site))
    peers = payload.get("runs_of_its_shape", 1)
    train_run(spec, site, folder, stop, echo=False, same_code=True, peers=peers)


def describe_task(payload: Any, folder: Path) -> str:
    return describe_run(payload["title"], msgspec.convert(payload["spec"], RunSpec), folder)

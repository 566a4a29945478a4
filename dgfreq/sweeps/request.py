"""What a launch asks for: its flags, over a sweep file or over what the folder has stored."""

import importlib.util
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from dgfreq.errors import UserError
from dgfreq.registry import DATASETS, DOMAINBED_BENCHMARKS, locate_plugins
from dgfreq.runs.manifest import Launch, Manifest, read_manifest
from dgfreq.runs.resolved import encode
from dgfreq.spec import RunSpec, Site
from dgfreq.sweeps.config import Sweep
from dgfreq.sweeps.edits import copy_folder
from dgfreq.sweeps.plan import in_trials, narrowed, plan
from dgfreq.tasks.config import convert, read_toml

# Every target, and three seeds so that the table has intervals.
_DEMO = {
    "datasets": ["MiniDigits"],
    "single_test_envs": True,
    "n_hparams": 1,
    "n_trials": 3,
    "steps": 151,
}
# So that the demo and its report take under three minutes on two slow cores.
_QUICK_STEPS, _QUICK_HPARAMS = 101, {"backbone": "convnet32", "batch_size": 12, "lr": 0.003}


@dataclass
class LaunchRequest:
    """A launch's inputs. Making one runs no code of the user's; `sweep` and `runs` may.

    Attributes:
        base, flags: a sweep's keys, from a file or the folder, and from the command line.
        continued: the folder's own runs, if the command describes no sweep.
    """

    site: Site
    base: dict[str, Any] = field(default_factory=dict)
    flags: dict[str, Any] = field(default_factory=dict)
    file: str | None = None
    is_demo: bool = False
    continued: list[RunSpec] | None = None

    def sweep(self) -> Sweep | None:
        if self.continued is not None:
            return None
        base = convert(self.base, Sweep, self.file)
        if "algorithms" in self.flags:
            base = narrowed(base, self.flags["algorithms"])
        values = {"algorithms": ["ERM", "PhaMa"]} | self.base | self.flags
        values |= {name: getattr(base, name) for name in ("grid", "search", "variants")}
        values["plugins"] = []
        if self.site.data_dir and not (self.is_demo or self.file or values.get("datasets")):
            values["datasets"] = _benchmarks_in(Path(self.site.data_dir))
            values["datasets"] += ["Folder"] if self.site.has_table else []
        sweep = convert(_DEMO | values if self.is_demo else values, Sweep, self.file)
        if not (sweep.datasets and sweep.algorithms):
            raise UserError(
                "Name the --datasets and the --algorithms, as flags or in a sweep file."
            )
        return sweep.overridden(base.hparams, self.flags.get("hparams", {}))

    def runs(self, sweep: Sweep | None) -> list[RunSpec]:
        return plan(sweep, self.site) if sweep else self.continued or []


def _benchmarks_in(data_dir: Path) -> list[str]:
    folders = {name: data_dir / DATASETS.get(name).DIRECTORY for name in DOMAINBED_BENCHMARKS}
    return [name for name, folder in folders.items() if folder.is_dir()]


def requests_from(
    root: Path, site: Site, file: str | None, flags: Mapping[str, Any]
) -> list[LaunchRequest]:
    """One request or, to continue a sweep, one for each of the launches that it consists of."""
    request = LaunchRequest(site, read_toml(file), dict(flags), file)
    if isinstance(hparams := request.base.get("hparams", {}), dict) and "select_by" in request.base:
        request.base["hparams"] = {"select_by": request.base.pop("select_by")} | hparams
    if file or "datasets" in flags:
        named = convert(request.base, Sweep, file).plugins
        # A file's paths are relative to it.
        near = (str(Path(file or "").parent / p) if p.endswith(".py") else p for p in named)
        request.site = msgspec.structs.replace(site, plugins=site.plugins or locate_plugins(near))
        return [request]
    manifest = read_manifest(root)
    if manifest.runs and flags.keys() <= {"n_trials"}:
        return _continuations(root, manifest, site, flags.get("n_trials"))
    latest = next((launch for launch in reversed(manifest.launches) if launch.sweep), None)
    if not (latest and latest.sweep) or (latest.is_demo and "algorithms" in flags):
        only_demo = all(run.spec.dataset == "MiniDigits" for run in manifest.runs.values())
        request.is_demo = only_demo and not site.data_dir
        # These settings suit no other protocol or search, and must not replace an older demo's.
        is_older = any("lr" not in run.spec.hparams for run in manifest.runs.values())
        if request.is_demo and not (is_older or flags.keys() & {"protocol", "n_hparams"}):
            request.base = {"steps": _QUICK_STEPS, "hparams": _QUICK_HPARAMS}
        return [request]
    request.base, request.is_demo = latest.sweep, latest.is_demo
    if "algorithms" in flags:  # Each needs the plugins that it was last launched with.
        last = {manifest.runs[k].spec.algorithm: one for one in manifest.launches for k in one.runs}
        earlier = [last.get(name, latest) for name in flags["algorithms"]]
        plugins = tuple(dict.fromkeys(p for launch in earlier for p in launch.site.plugins))
        copies = {k: folder for launch in earlier for k, folder in launch.copies.items()}
        latest = Launch(msgspec.structs.replace(latest.site, plugins=plugins), [], copies=copies)
    (request.site,) = sites_of(root, [latest], site)
    return [request]


def _continuations(
    root: Path, manifest: Manifest, site: Site, n_trials: int | None
) -> list[LaunchRequest]:
    if n_trials is not None:
        convert({"n_trials": n_trials}, Sweep, None)
    planned = manifest.planned()
    launches = [launch for launch in manifest.launches if planned.keys() & launch.runs]
    requests = []
    for launch, stored_site in zip(launches, sites_of(root, launches, site), strict=True):
        specs = [planned[name].spec for name in launch.runs if name in planned]
        request = LaunchRequest(stored_site, launch.sweep or {}, is_demo=launch.is_demo)
        if n_trials:
            firsts = (msgspec.structs.replace(spec, trial_seed=0, seed=0) for spec in specs)
            specs = in_trials(list({encode(spec): spec for spec in firsts}.values()), n_trials)
            request.base = request.base and request.base | {"n_trials": n_trials}
        request.continued = specs
        requests.append(request)
    return requests or [LaunchRequest(site, continued=[])]


def sites_of(root: Path, launches: Sequence[Launch], given: Site) -> list[Site]:
    """Where earlier launches find their data and plugins, unless the command says otherwise."""
    names = [{Path(plugin).name for plugin in launch.site.plugins} for launch in launches]
    if not given.plugins:
        _require_plugins(root, launches)
    sites = []
    for launch, its_names in zip(launches, names, strict=True):
        # A given plugin takes the place of those with its name. One with a new name is for all.
        of_others = set().union(*names) - its_names
        plugins = tuple(plugin for plugin in given.plugins if Path(plugin).name not in of_others)
        sites.append(
            msgspec.structs.replace(
                given,
                data_dir=given.data_dir or launch.site.data_dir,
                plugins=plugins or launch.site.plugins,
                allow_partial_data=given.allow_partial_data or launch.site.allow_partial_data,
                tensorboard=given.tensorboard or launch.site.tensorboard,
            )
        )
        if given.plugins and not plugins:
            _require_plugins(root, [launch])
    return sites


def _require_plugins(root: Path, launches: Sequence[Launch]) -> None:
    """The plugins must be where they were. Copies in the sweep run only if the user names them."""
    copies = {p: launch.copies.get(p, "") for launch in launches for p in launch.site.plugins}
    if not (lost := [plugin for plugin in copies if not _is_outside(plugin, root)]):
        return
    words, folders = [], []
    for plugin, name in copies.items():
        copy = copy_folder(root, name)
        if plugin in lost and not plugin.endswith(".py"):
            folders.append(str(copy))
        is_copied = plugin in lost and plugin.endswith(".py")
        words += ["--plugin", str(copy / Path(plugin).name) if is_copied else plugin]
    path = f"PYTHONPATH={shlex.quote(':'.join(folders))} " if folders else ""
    raise UserError(
        f"This sweep needs the plugin {', '.join(lost)}, which is missing here or lies in the "
        "sweep's own folder. Give your copy as --plugin. Or read the one that the sweep has kept "
        f"and, if you trust it, run:\n  {path}python -m dgfreq.sweep launch "
        + shlex.join(["--output_dir", str(root), *words])
    )


def _is_outside(plugin: str, root: Path) -> bool:
    places = [plugin]
    if not plugin.endswith(".py"):
        package = plugin.partition(".")[0]
        spec = importlib.util.find_spec(package) if package.isidentifier() else None
        places = [*(spec.submodule_search_locations or [str(spec.origin)])] if spec else []
        places = places or [
            str(p.absolute()) for p in (Path(package), Path(f"{package}.py")) if p.exists()
        ]
    paths = [Path(place) for place in places]
    return bool(paths) and all(
        p.is_absolute() and p.exists() and not p.resolve().is_relative_to(root) for p in paths
    )

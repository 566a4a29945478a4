"""What a launch asks for: its flags, over a sweep file or over what the folder has stored."""

import importlib.util
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from dgfreq.errors import UserError
from dgfreq.files import digest
from dgfreq.registry import DATASETS, DOMAINBED_BENCHMARKS, locate_plugins
from dgfreq.runs.folder import RunFolder
from dgfreq.spec import RunSpec, Site
from dgfreq.sweeps.config import Sweep
from dgfreq.sweeps.manifest import Manifest, StoredPlan, launched_manifest, read_manifest, read_plan
from dgfreq.sweeps.plan import narrowed, plan
from dgfreq.tasks.child import in_child
from dgfreq.tasks.config import convert, read_toml
from dgfreq.tasks.work import state_folder

# Every target, and three seeds so that the table has intervals. The length suits two cores.
_DEMO = {
    "datasets": ["MiniDigits"],
    "single_test_envs": True,
    "n_hparams": 1,
    "n_trials": 3,
    "steps": 151,
}


@dataclass
class Order:
    """A launch's inputs. Making one runs no code of the user's; `sweep` and `runs` may.

    Attributes:
        base, flags: a sweep's keys, from a file or the folder, and from the command line.
        continued: the folder's own runs, if the command describes no sweep.
        data_dirs: by dataset, where the folder has stored them and the command gives none.
    """

    site: Site
    base: dict[str, Any] = field(default_factory=dict)
    flags: dict[str, Any] = field(default_factory=dict)
    file: str | None = None
    is_demo: bool = False
    continued: list[RunSpec] | None = None
    data_dirs: dict[str, str | None] = field(default_factory=dict)

    def site_of(self, dataset: str) -> Site:
        return msgspec.structs.replace(
            self.site, data_dir=self.site.data_dir or self.data_dirs.get(dataset)
        )

    def sweep(self) -> Sweep:
        base = convert(self.base, Sweep, self.file)
        if "algorithms" in self.flags:
            base = narrowed(base, self.flags["algorithms"])
        values = {"algorithms": ["ERM", "PhaMa"]} | self.base | self.flags
        values |= {"grid": base.grid, "variants": base.variants, "plugins": []}
        if self.site.data_dir and not (self.is_demo or self.file or values.get("datasets")):
            values["datasets"] = _benchmarks_in(Path(self.site.data_dir))
        sweep = convert(_DEMO | values if self.is_demo else values, Sweep, self.file)
        if not (sweep.datasets and sweep.algorithms):
            raise UserError(
                "Name the --datasets and the --algorithms, as flags or in a sweep file."
            )
        return sweep.overridden(base.hparams, self.flags.get("hparams", {}))

    def runs(self, sweep: Sweep | None) -> list[RunSpec]:
        return plan(sweep, self.site_of) if sweep else self.continued or []


def _benchmarks_in(data_dir: Path) -> list[str]:
    folders = {name: data_dir / DATASETS.get(name).DIRECTORY for name in DOMAINBED_BENCHMARKS}
    return [name for name, folder in folders.items() if folder.is_dir()]


def order_from(root: Path, site: Site, file: str | None, flags: Mapping[str, Any]) -> Order:
    order = Order(site, read_toml(file), dict(flags), file)
    if file or "datasets" in flags:
        named = convert(order.base, Sweep, file).plugins
        # A file's paths are relative to it.
        near = (str(Path(file or "").parent / p) if p.endswith(".py") else p for p in named)
        order.site = msgspec.structs.replace(site, plugins=site.plugins or locate_plugins(near))
        return order
    manifest, stored = read_manifest(root), read_plan(root)
    if manifest.runs and not flags:
        order.continued = list(manifest.planned().values())
    elif stored.sweep and not (stored.is_demo and "algorithms" in flags):
        order.base, order.is_demo = msgspec.to_builtins(stored.sweep), stored.is_demo
    else:
        only_demo = all(spec.dataset == "MiniDigits" for spec in manifest.runs.values())
        order.is_demo = only_demo and not site.data_dir
        return order
    order.data_dirs = _data_dirs(root, manifest) | stored.data_dirs
    wanted = {f"{s.algorithm} on {s.dataset}" for s in manifest.planned().values()}
    if "algorithms" in flags:
        wanted = {f"{a} on {d}" for a in flags["algorithms"] for d in order.base["datasets"]}
    order.site = msgspec.structs.replace(
        site,
        plugins=site.plugins or stored_plugins(root, stored, wanted),
        allow_partial_data=site.allow_partial_data or stored.allow_partial_data,
        tensorboard=site.tensorboard or stored.tensorboard,
    )
    return order


def covered_runs(root: Path, order: Order) -> set[str]:
    """The sweep's runs that `order` asks for, in whichever version of the code they are."""

    def request(spec: RunSpec) -> str:
        row = spec.dataset, spec.algorithm, spec.protocol, spec.hparams
        lengths = spec.steps, spec.holdout_fraction
        return digest(*row, *lengths, spec.test_envs, spec.hparams_seed, spec.trial_seed)

    planned = launched_manifest(root).planned()
    asked = in_child(lambda: set(map(request, order.runs(order.sweep()))), order.site.plugins)
    if names := {name for name, spec in planned.items() if request(spec) in asked}:
        return names
    raise UserError(
        f"These flags describe none of the {len(planned)} runs in {root}. Give those of its "
        "launch, or only --output_dir for all its runs."
    )


def _data_dirs(root: Path, manifest: Manifest) -> dict[str, str | None]:
    """Format version 1 kept them only in the runs."""
    found: dict[str, str | None] = {}
    for name in sorted(manifest.unnamed):
        dataset = manifest.runs[name].dataset
        if dataset not in found and (info := RunFolder(root / name).read_info()):
            found[dataset] = info.data_dir
    return found


def stored_plugins(root: Path, stored: StoredPlan, wanted: set[str]) -> tuple[str, ...]:
    """The plugins where they were. Those in the sweep's folder run only if the user names them."""
    named = (plugin for key, own in stored.plugins.items() if key in wanted for plugin in own)
    plugins = list({Path(plugin).name: plugin for plugin in named}.values())
    if not (lost := [plugin for plugin in plugins if not _is_outside(plugin, root)]):
        return tuple(plugins)
    words, folders = [], []
    for plugin in plugins:
        copy = state_folder(root) / "code" / stored.sources.get(plugin, "")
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

"""`sweep bundle`: one folder from which a stranger can check a sweep's tables and repeat it."""

import json
import os
import shlex
import shutil
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from dgfreq.errors import UserError, counted
from dgfreq.reporting import leaderboard, render
from dgfreq.reporting.grouping import group_runs
from dgfreq.reporting.marks import listed
from dgfreq.reporting.selected import reported_picks
from dgfreq.runs.collect import Run, collect
from dgfreq.runs.folder import RunFolder, State
from dgfreq.runs.manifest import Launch, launched_manifest
from dgfreq.runs.predictions import CHECKPOINTS, read_predictions, write_predictions
from dgfreq.runs.record import UNRECORDED
from dgfreq.spec import Site
from dgfreq.sweeps.anonymous import Anonymiser
from dgfreq.sweeps.config import Sweep
from dgfreq.sweeps.edits import copy_folder, keep_copy

_TABLES = {"txt": "text", "csv": "csv", "tex": "latex"}
_README = """\
# Results, and how to repeat them

`runs/` has each run's records and predictions, `tables/` the tables, and `versions.txt` the
versions of dgfreq and its libraries. Run these commands in this folder.

The tables, from the records:

```sh
python -m dgfreq.leaderboard --input_dir runs
```

All runs again, and their tables. This executes the source in `code*/`, so read it first. Other
hardware may round differently.

```sh
{commands}
python -m dgfreq.leaderboard --input_dir repeat
```

{remarks}
"""


def _joined(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any] | None:
    """One sweep for two that differ only in their algorithms, as when a baseline was added."""
    algorithms = first["algorithms"] + second["algorithms"]
    if len(set(algorithms)) < len(algorithms):
        return None

    def common(sweep: dict[str, Any]) -> dict[str, Any]:
        tables = {k: table for k, table in sweep.items() if isinstance(table, dict)}
        shared = {k: {n: v for n, v in t.items() if n not in algorithms} for k, t in tables.items()}
        return sweep | shared | {"algorithms": algorithms}

    if (joined := common(first)) != common(second):
        return None
    for sweep in (first, second):
        for key in (key for key, table in sweep.items() if isinstance(table, dict)):
            joined[key] |= {k: v for k, v in sweep[key].items() if k in sweep["algorithms"]}
    return joined


class _Bundle:
    """A bundle while it is written.

    Attributes:
        code: by folder, the plugins' files. Launches share a folder unless their files differ.
        sweeps: the contents of each sweep file, and the words before and after its command.
        versions: of each piece of code, after the launches that have been added.
    """

    def __init__(self, root: Path, folder: Path) -> None:
        self.root, self.folder, self.manifest = root, folder, launched_manifest(root)
        self.anonymiser = Anonymiser(root)
        self.code: dict[str, dict[str, bytes]] = {}
        self.sweeps: list[tuple[dict[str, Any], tuple[str, str]]] = []
        self.versions: dict[str, str] = {}
        self.data_variables: dict[str, str] = {}
        self.remarks: list[str] = []

    def write(self, name: str, contents: str | bytes) -> None:
        contents = contents.encode() if isinstance(contents, str) else contents
        self.anonymiser.search(name, contents)
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)

    def _clean_line(self, line: bytes) -> str:
        """A record or a `run.json`."""
        try:
            values = json.loads(line)
        except ValueError:  # It is damaged or half written, and stays so.
            return "damaged\n"
        flags = values.get("args", values)
        flags |= dict.fromkeys(flags.keys() & {"data_dir", "output_dir"})
        if isinstance(flags.get("hparams"), str):
            flags["hparams"] = json.dumps(self.anonymiser.clean(json.loads(flags["hparams"])))
        return json.dumps(self.anonymiser.clean(values)) + "\n"

    def add_run(self, run: Run) -> None:
        """Logs stay behind, since they name hosts and paths anywhere."""
        files, place = RunFolder(run.path), f"runs/{os.path.basename(run.path)}"
        for path in filter(Path.exists, (files.info, files.results)):
            lines = filter(bytes.strip, path.read_bytes().splitlines())
            self.write(f"{place}/{path.name}", "".join(map(self._clean_line, lines)))
        if failure := files.read_failure():
            self.write(f"{place}/failure.json", json.dumps({"kind": failure.kind, "cause": ""}))
        if files.done.exists():
            self.write(f"{place}/done", "done")
        for checkpoint in CHECKPOINTS if run.state is State.DONE else ():
            if stored := read_predictions(run.path, checkpoint):
                columns = stored.names.columns
                columns["image"] = list(map(self.anonymiser.image_name, columns["image"]))
                self.anonymiser.search(f"{place}/predictions", msgspec.json.encode(stored.names))
                write_predictions(self.folder / place, checkpoint, stored)

    def add_models(self, runs: list[Run]) -> None:
        """Those that the tables report."""
        from dgfreq.training import checkpoints

        picks = (pick for group in group_runs(runs)[0] for _, pick in reported_picks(group))
        for path in {RunFolder(pick.run.path).checkpoint(pick.checkpoint()) for pick in picks}:
            if not path.exists():
                self.remarks.append("Some of the reported models were not kept.")
                continue
            contents = self.anonymiser.clean(checkpoints.read(path))
            checkpoints.save([self.folder / "runs" / path.parent.name / path.name], contents)

    def _add_code(self, launch: Launch) -> tuple[str, list[str]]:
        """The folder of a launch's source as the sweep kept it, and the plugins within that."""
        versions = {item for name in launch.runs for item in self.manifest.runs[name].code.items()}
        kept = [
            state.folder
            for piece, states in self.manifest.known_code.items()
            for state in states
            if (piece, state.version) in versions
        ]
        kept += [launch.copies.get(plugin, "") for plugin in launch.site.plugins]
        files = {
            str(path.relative_to(copy)): path.read_bytes()
            for copy in (copy_folder(self.root, name) for name in kept if name)
            for path in copy.rglob("*")
            if path.is_file() and "__pycache__" not in path.parts
        }
        fitting = (k for k, has in self.code.items() if has | files == files | has)
        folder = next(fitting, f"code{len(self.code) + 1}" if self.code else "code")
        self.code.setdefault(folder, {}).update(files)
        installed = [entry.module for entry in metadata.entry_points(group="dgfreq.plugins")]
        modules = {k.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for k in files}
        plugins = []
        for plugin in (*launch.site.plugins, *modules.intersection(installed)):
            copies = [k for k in files if f"/{plugin}".endswith(f"/{k}")]
            name = max(copies, key=len, default=Path(plugin).name)
            plugins.append(f"{folder}/{name}" if plugin.endswith(".py") else plugin)
            if not (copies or plugin in modules):
                self.remarks.append(f"The source of the plugin `{name}` was not kept.")
        return folder, plugins

    def add_launch(self, launch: Launch) -> None:
        """Its source and its sweep file."""
        folder, plugins = self._add_code(launch)
        launch.copies = {Path(plugin).name: folder for plugin in plugins}
        runs = [self.manifest.runs[name] for name in launch.runs]
        if not launch.sweep or any(UNRECORDED in run.code.values() for run in runs):
            lacking = "source" if launch.sweep else "sweep file"
            self.remarks += [f"No {lacking} was kept for {run.spec.algorithm}." for run in runs]
        if not launch.sweep:
            return
        sweep = msgspec.to_builtins(Sweep()) | self.anonymiser.clean(launch.sweep)
        sweep["plugins"] = plugins
        if len(precisions := {run.precision for run in runs}) == 1:
            sweep["precision"] = precisions.pop()  # `auto` may mean another on another machine.
        probed = [r.hparams.get("probe_start") for r in runs if r.spec.hparams.get("shared_start")]
        if probed and not any(probed):  # The sweep began before format version 3.
            sweep["hparams"]["probe_start"] = False
        before = f"PYTHONPATH={folder} " * any(not p.endswith(".py") for p in plugins)
        after = " --allow_partial_data" * launch.site.allow_partial_data
        versions = {piece: version for run in runs for piece, version in run.code.items()}
        # Its source is not that of the first launch, but the sweep has taken it for the same.
        if folder != "code" and versions | self.versions == self.versions | versions:
            after += " --same_code"
        self.versions |= versions
        if data := launch.site.data_dir:
            number = len(self.data_variables) + 1 if self.data_variables else ""
            variable = self.data_variables.setdefault(data, f"DATA{number}")
            after += f' --data_dir "${variable}"'
            self.remarks.append(
                f"Set `{variable}` to the `--data_dir` of {', '.join(sweep['datasets'])}."
            )
            if data.endswith(".toml") and Path(data).is_file():
                self.write(f"data/{variable}.toml", Path(data).read_bytes())
                self.remarks.append(f"It is `data/{variable}.toml`, once put beside its table.")
        for number, (other, words) in enumerate(self.sweeps):
            if words == (before, after) and (joined := _joined(other, sweep)):
                self.sweeps[number] = joined, words
                return
        self.sweeps.append((sweep, (before, after)))

    def _commands(self) -> list[str]:
        """Write the sweep files. Returns the commands that repeat all runs."""
        commands, defaults, before = [], msgspec.to_builtins(Sweep()), ""
        for number, (sweep, (before, after)) in enumerate(self.sweeps, start=1):
            name = f"sweep{number}.toml" if number > 1 else "sweep.toml"
            self.write(name, tomli_w.dumps({k: v for k, v in sweep.items() if v != defaults[k]}))
            flags = f"--output_dir repeat --skip_confirmation{after}"
            commands.append(f"{before}python -m dgfreq.sweep launch {name} {flags}")
        for run in self.manifest.planned(True).values():
            for command in run.spec.hparams.keys() & {"average", "adapt"}:
                flags = f"--input_dir repeat --method {shlex.quote(run.spec.hparams[command])}"
                if size := run.hparams.get("adapt_batch_size"):
                    flags += f" --batch_size {size}"
                commands.append(f"{before}python -m dgfreq.{command} {flags}")
            for piece, version in run.code.items():
                if piece.startswith("the adapter") and not version.startswith("revision"):
                    self.remarks.append(f"No source was kept for {piece}. It needs its --plugin.")
        return list(dict.fromkeys(commands))

    def finish(self) -> None:
        """Write all that is about the whole sweep. The tables come from the bundle's records."""
        commands, manifest = "\n".join(self._commands()), self.manifest
        for folder, files in self.code.items():
            for name, contents in files.items():
                self.write(f"{folder}/{name}", contents)
            keep_copy(self.folder / "runs", folder, files)  # A launch into `runs` offers it.
        for launch in manifest.launches:
            plugins = tuple(Path(plugin).name for plugin in launch.site.plugins)
            launch.site = Site(plugins=plugins)
            launch.copies = {name: launch.copies.get(name, "") for name in plugins}
        cleaned = self.anonymiser.clean(json.loads(msgspec.json.encode(manifest)))
        self.write("runs/.dgfreq/manifest.json", json.dumps(cleaned))
        for suffix, style in _TABLES.items():
            board = leaderboard(self.folder / "runs", superseded=style != "latex")
            text = render(board, style).replace(f"{self.folder}{os.sep}", "")
            self.write(f"tables/leaderboard.{suffix}", text + "\n")
        self.write("versions.txt", "".join(f"{k}=={v}\n" for k, v in manifest.libraries.items()))
        if self.anonymiser.stand_ins:
            self.remarks.append("Paths under `external/` stand for files that are not included.")
        remarks = "\n".join(f"- {remark}" for remark in dict.fromkeys(self.remarks))
        self.write("README.md", _README.format(commands=commands, remarks=remarks).rstrip() + "\n")


def bundle(root: Path, to: Path, with_models: bool) -> list[str]:
    """Write the bundle, whole or not at all. Returns what to tell the user."""
    if to.is_relative_to(root) or (to.exists() and not (to.is_dir() and not any(to.iterdir()))):
        raise UserError(f"--to must be a new or empty folder outside the sweep, and {to} is not.")
    made = _Bundle(root, to.with_name(f".{to.name}.{os.urandom(4).hex()}.tmp"))
    found, planned = collect([root]).runs, made.manifest.planned()
    runs = [run for run in found if os.path.dirname(run.path) == str(root)]
    if not any(run.state is State.DONE for run in runs):
        raise UserError(f"{root} has no finished run yet.")
    try:
        for launch in (one for one in made.manifest.launches if planned.keys() & one.runs):
            made.add_launch(launch)
        for run in runs:
            made.add_run(run)
        if with_models:
            made.add_models(runs)
        made.finish()
        made.folder.replace(to)
    finally:
        shutil.rmtree(made.folder, ignore_errors=True)
    notes = [remark for remark in dict.fromkeys(made.remarks) if "kept" in remark]
    if others := len(found) - len(runs):
        notes.append(f"Left out, as they lie in other folders: {counted(others, 'run')}.")
    if paths := [f"{path} is now {name}" for path, name in made.anonymiser.stand_ins.items()]:
        notes.append(f"{listed(paths)}.")
    lines = [f"Wrote {counted(len(runs), 'run')} to {to}.", *(f"note: {note}" for note in notes)]
    for text, places in made.anonymiser.found.items():
        lines.append(f"warning: {text!r} may identify you. It is in {listed(places, ', ')}.")
    return lines

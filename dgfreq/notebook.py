"""Training from Python, as in a notebook."""

import dataclasses
import itertools
import json
from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn

import dgfreq
from dgfreq import train
from dgfreq.errors import UserError
from dgfreq.runs.folder import RunFolder
from dgfreq.signals import StopFlag
from dgfreq.training.code import CELL


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    """A finished run. `path` is its folder, which every command takes."""

    path: Path

    @property
    def records(self) -> pd.DataFrame:
        """A row for each evaluation, with the scores and the values that the method logged."""
        lines = RunFolder(self.path).results.read_text().splitlines()
        return pd.DataFrame(map(json.loads, lines))

    def model(self, checkpoint: str = "selected") -> nn.Module:
        """What `dgfreq.load` gives for this run."""
        return dgfreq.load(self.path, checkpoint)

    def predictions(self, checkpoint: str = "selected") -> pd.DataFrame:
        """What `dgfreq.predictions` gives for this run."""
        return dgfreq.predictions(self.path, checkpoint)


def _words(name: str, value: Any) -> list[str]:
    """A keyword argument as the command line has it."""
    if value is None or isinstance(value, bool):
        return [f"--{name}"] if value else []
    if isinstance(value, list | tuple):
        texts = list(map(str, value))
        return [f"--plugin={text}" for text in texts] if name == "plugin" else [f"--{name}", *texts]
    return [f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"]


def fit(algorithm: str = "ERM", output_dir: str | Path | None = None, **flags: Any) -> TrainedRun:
    """Train one model, as `dgfreq train` does with the flags of the same names.

    Without `output_dir`, each call trains in a new folder, such as `train_output_1`.
    """
    folders = (Path(f"train_output_{number}") for number in itertools.count(1))
    path = Path(output_dir or next(f for f in folders if not f.exists())).expanduser().absolute()
    flags |= {"algorithm": algorithm, "output_dir": path}
    try:
        args = train.parser().parse_args([w for item in flags.items() for w in _words(*item)])
    except SystemExit:
        raise UserError("dgfreq.fit takes the flags of `dgfreq train`. See above.") from None
    info = RunFolder(path).read_info()
    if info and any(v.startswith(CELL) for v in info.code.values()) and not args.same_code:
        raise UserError(
            f"{path} holds a run of code from a cell, which may have been edited since. Choose "
            "another output_dir, or give same_code=True if the code is the same."
        )
    stop = StopFlag()
    with stop.installed():  # Afterwards Ctrl-C interrupts cells again.
        train.run(args, stop)
    return TrainedRun(path)

"""Sweep files and cluster profiles. See docs/sweeps.md and docs/slurm.md."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from dgfreq.errors import UserError, suggest
from dgfreq.files import read_text

Positive = Annotated[int, msgspec.Meta(ge=1)]
Count = Annotated[int, msgspec.Meta(ge=0)]
# One line of a batch script's header.
Word = Annotated[str, msgspec.Meta(pattern=r"\A[^\n\r]*\Z")]
T = TypeVar("T", bound=msgspec.Struct)


class Launcher(msgspec.Struct, frozen=True):
    """How tasks are run: the contents of a cluster profile."""

    command_launcher: Literal["local", "slurm"] = "local"
    max_parallel: Positive | None = None
    runs_per_gpu: Positive = 1
    retries: Count = 2
    partition: Word = ""
    account: Word = ""
    qos: Word = ""
    constraint: Word = ""
    wckey: Word = ""
    gpus: Count = 1
    gpu_type: Word = ""
    gpu_syntax: Literal["gres", "gpus-per-node", "gpus-per-task", "gpus"] = "gres"
    cpus: Positive = 4
    mem_gb: Positive | None = None
    timeout_min: Positive = 240
    setup: list[str] = []
    runs_per_task: Positive | None = None
    max_requeues: Count = 50
    sbatch: dict[Word, Word | int | bool] = {}


class Sweep(msgspec.Struct, frozen=True):
    """The contents of a sweep file. None means the protocol's choice."""

    datasets: list[str] = []
    algorithms: list[str] = []
    protocol: Literal["domainbed", "paper"] | None = None
    n_hparams: Positive | None = None
    n_hparams_from: Count = 0
    n_trials: Positive = 3
    single_test_envs: bool = False
    test_envs: list[int] = []
    hparams: dict[str, Any] = {}
    grid: dict[str, Any] = {}
    variants: dict[str, list[dict[str, Any]]] = {}
    steps: int | None = None
    checkpoint_freq: int | None = None
    holdout_fraction: float | None = None
    precision: str = "auto"
    save_model_every_checkpoint: bool = False
    skip_model_save: bool = False
    gradient_probe: int = 0

    def overridden(self, stored: dict[str, Any], flags: dict[str, Any]) -> "Sweep":
        """With `--hparams` over the file's, key by key, wherever the file sets that key."""

        def without(table: dict[str, Any], own: Any = ()) -> dict[str, Any]:
            return {
                key: without(value, flags.get(key, ())) if isinstance(value, dict) else value
                for key, value in table.items()
                if isinstance(value, dict) or (key not in flags and key not in own)
            }

        hparams = without(stored)
        for key, value in flags.items():
            hparams[key] = hparams.get(key, {}) | value if isinstance(value, dict) else value
        variants = {
            name: [without(variant, flags.get(name, ())) for variant in rows]
            for name, rows in self.variants.items()
        }
        return msgspec.structs.replace(
            self, hparams=hparams, grid=without(self.grid), variants=variants
        )


def read_toml(path: str | None) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(Path(path))) if path else {}
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None


def convert(values: dict[str, Any], kind: type[T], source: str | None) -> T:
    """`values` as a `kind`, or a message that names the key at fault."""
    where = f"In {source} or the flags: " if source else ""
    for key in values:
        if key not in kind.__struct_fields__:
            raise UserError(f"{where}unknown key {key!r}. {suggest(key, kind.__struct_fields__)}")
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise UserError(f"{where}{str(error).replace('$.', '')}.") from None

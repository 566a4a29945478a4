"""Sweep files. See docs/sweeps.md."""

from typing import Any

import msgspec

from dgfreq.tasks.config import Count, Positive


def is_range(value: Any) -> bool:
    return isinstance(value, dict) and list(value) in (["uniform"], ["log_uniform"])


def is_subtable(value: Any) -> bool:
    """Whether a table's entry holds the entries of an algorithm or a dataset."""
    return isinstance(value, dict) and not is_range(value)


class Sweep(msgspec.Struct, frozen=True):
    """The contents of a sweep file. None means the protocol's choice."""

    datasets: list[str] = []
    algorithms: list[str] = []
    protocol: str | None = None
    n_hparams: Positive | None = None
    n_hparams_from: Count = 0
    n_trials: Positive = 3
    single_test_envs: bool = False
    single_source: bool = False
    test_envs: list[int] = []
    val_envs: list[int] = []
    hparams: dict[str, Any] = {}
    grid: dict[str, Any] = {}
    search: dict[str, Any] = {}
    variants: dict[str, list[dict[str, Any]]] = {}
    steps: int | None = None
    checkpoint_freq: int | None = None
    holdout_fraction: float | None = None
    precision: str = "auto"
    save_model_every_checkpoint: bool = False
    skip_model_save: bool = False
    gradient_probe: int = 0
    plugins: list[str] = []

    def overridden(self, stored: dict[str, Any], flags: dict[str, Any]) -> "Sweep":
        """A copy in which each key of `--hparams` replaces that key wherever the file sets it."""

        def without(table: dict[str, Any], replaced: Any = ()) -> dict[str, Any]:
            return {
                key: without(value, [*replaced, *flags.get(key, ())])
                if is_subtable(value)
                else value
                for key, value in table.items()
                if is_subtable(value) or (key not in flags and key not in replaced)
            }

        hparams = without(stored)
        for key, value in flags.items():
            hparams[key] = hparams.get(key, {}) | value if isinstance(value, dict) else value
        variants = {
            name: [without(variant, flags.get(name, ())) for variant in rows]
            for name, rows in self.variants.items()
        }
        tables = {"grid": without(self.grid), "search": without(self.search), "variants": variants}
        return msgspec.structs.replace(self, hparams=hparams, **tables)

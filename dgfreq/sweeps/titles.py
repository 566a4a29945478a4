"""What progress lines call a run."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from dgfreq.protocols import protocol_named
from dgfreq.runs.folder import RunFolder
from dgfreq.spec import RunSpec, target_name


def row_titles(runs: Mapping[str, RunSpec]) -> dict[str, str]:
    """For each run, its row's name, or its algorithm and what sets that row apart."""
    rows: dict[Any, dict[str, Any]] = defaultdict(dict)
    for spec in runs.values():
        rows[spec.algorithm, spec.dataset][repr(spec.row_hparams())] = spec.row_hparams()
    varied = {
        key: {
            k for one in own.values() for k in one if any(o.get(k) != one[k] for o in own.values())
        }
        for key, own in rows.items()
    }
    titles = {}
    for name, spec in runs.items():
        keys = sorted(varied[spec.algorithm, spec.dataset] & spec.hparams.keys())
        settings = ", ".join(f"{key}={json.dumps(spec.hparams[key])}" for key in keys)
        titles[name] = spec.row_name or spec.algorithm + (f" ({settings})" if settings else "")
    return titles


def describe_run(title: str, spec: RunSpec, folder: Path) -> str:
    """A line such as "PhaMa on PACS, target A, seed 0: 81.2% on the target"."""
    records, own = [], RunFolder(folder)
    with contextlib.suppress(OSError, ValueError):
        records = [json.loads(line) for line in own.results.read_bytes().splitlines()]
    dataset, target = spec.dataset, "+".join(map(str, spec.test_envs))
    if records:
        dataset = records[0].get("dataset_title") or dataset
        target = target_name(records[0]["domains"], spec.test_envs)
    text = f"{title} on {dataset}, target {target}, seed {spec.trial_seed}"
    if spec.hparams_seed:
        text += f", draw {spec.hparams_seed}"
    if not (records and own.done.exists()):
        return text
    chosen = records[-1]
    if not chosen["single_source"]:
        scores = [record["val_acc"] for record in records]
        chosen = records[protocol_named(spec.protocol).best_evaluation(scores)]
    text += f": {fmean(chosen[f'env{env}_in_acc'] for env in spec.test_envs):.1%} on the target"
    return text + (f", {chosen['val_acc']:.1%} on validation" if "val_acc" in chosen else "")

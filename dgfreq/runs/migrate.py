"""The reader of format versions 1 and 2. No other module knows what they lack.

Their manifests stored a run's command, and not what it resolved to. Such runs are `provisional`
until a launch resolves them. Version 1 also recorded no code, searches or frequencies.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dgfreq.files import read_json
from dgfreq.runs.record import FORMAT_VERSION, NEUTRAL, UNRECORDED, Record
from dgfreq.runs.resolved import ResolvedRun, RunInfo, encode

# The built-in algorithms of release 0.1.0, and the hyperparameters of theirs that it searched.
_SEARCHED = {
    "ERM": (),
    "AmplitudeMix": ("mix_eta",),
    "FACT": ("mix_eta", "fact_weight"),
    "PhaMa": ("mix_eta", "phama_beta"),
    "HARS": ("hars_prob",),
    "CDES": ("cdes_prob",),
    "APR": ("apr_prob",),
    "InputMixup": ("mixup_alpha",),
    "CutMix": ("cutmix_alpha", "cutmix_prob"),
    "Cutout": ("cutout_side",),
    "MixStyle": ("mixstyle_prob", "mixstyle_alpha"),
    "DSU": ("dsu_prob",),
    "PAdaIN": ("padain_prob",),
    "CORAL": ("mmd_gamma",),
}
_NEVER_SEARCHED = set(
    "backbone pretrained image_size data_augmentation augmentation normalization optimizer "
    "nesterov epochs lr_drops lr_gamma freeze_bn nonlinear_classifier class_balanced swad recipe "
    "swad_n_converge swad_n_tolerance swad_tolerance_ratio test_radii band_radii data_seed "
    "data_radius data_peak data_fit_steps".split()
)
_COMMON = ("lr", "weight_decay", "batch_size", "resnet_dropout")
# timm's families with BatchNorm1d layers, which `freeze_bn` then left live.
HALF_FROZEN = ("levit", "efficientvim")


def _code_of(
    algorithm: str, dataset: str, hparams: Mapping[str, Any], fixed: Collection[str]
) -> dict[str, str]:
    """`Record.code`, in version 1, for a run whose command set the names in `fixed`."""
    code = {algorithm: "revision 1" if algorithm in _SEARCHED else UNRECORDED}
    if (algorithm, dataset) == ("FACT", "OfficeHome") and "fact_weight" not in fixed:
        code[algorithm] = "revision 1, with PACS's weight"
    if hparams.get("swad"):
        code["swad"] = "revision 1"
    if hparams.get("freeze_bn") and hparams.get("backbone", "").startswith(HALF_FROZEN):
        code["freeze_bn"] = "revision 1"
    return code


def _searched_of(
    algorithm: str, protocol: str, hparams: Mapping[str, Any], fixed: Collection[str]
) -> tuple[str, ...]:
    """`Record.searched`, likewise."""
    if protocol == "paper":
        common = ["lr", "weight_decay"]
    elif hparams.get("recipe") in ("photos", "imagenet"):
        common = list(_COMMON)
    else:
        common = ["lr", "batch_size", "resnet_dropout"]
    # A plugin may have searched any of its own.
    of_method = _SEARCHED.get(algorithm, hparams.keys() - _NEVER_SEARCHED - set(_COMMON))
    return tuple(sorted({*common, *of_method}.difference(fixed)))


def _piece(name: str, algorithm: str) -> str:
    """Today's name for a piece of code."""
    return f"{algorithm} patches" if name == "plugins that register nothing" else name


def _renamed(code: Mapping[str, str], algorithm: str) -> dict[str, str]:
    return {_piece(name, algorithm): version for name, version in code.items()}


def upgrade_record(record: Record, evaluated_steps: Sequence[float]) -> None:
    """Fill in what today's records have."""
    args = record.args
    record.code, record.derived_from = _renamed(record.code, args.algorithm), record.members
    if record.hparams.get("class_balanced"):
        record.acc_metric = record.table_metric = "balanced_accuracy"
    if record.format_version > 1:
        return
    fixed = json.loads(args.hparams or "{}")
    record.code = _code_of(args.algorithm, args.dataset, record.hparams, fixed)
    record.searched = _searched_of(args.algorithm, record.protocol, record.hparams, fixed)
    record.evaluate_every = args.checkpoint_freq
    if record.protocol != "paper" and len(evaluated_steps) > 1:
        record.evaluate_every = int(evaluated_steps[1])


def rightly_named(line: dict[str, Any]) -> dict[str, Any]:
    """An earlier record of a run that goes on, whose "acc" must not be balanced accuracy."""
    if line["format_version"] > 2 or not line["hparams"].get("class_balanced"):
        return line
    return {re.sub(r"^(val|env.*)_acc$", r"\1_balanced_accuracy", k): v for k, v in line.items()}


def is_resolved_by(record: Record, evaluations: int) -> bool:
    """In version 1, only a second record shows how often a run is evaluated."""
    return record.format_version > 1 or evaluations > 1 or record.step + 1 == record.steps


def with_class_names(recorded: ResolvedRun, planned: ResolvedRun) -> ResolvedRun:
    """Older records lack the names behind a head from text, which a later launch has added."""
    piece = f"class names of {planned.spec.dataset}"
    if piece in recorded.code or piece not in planned.code:
        return recorded
    return recorded.replace(code=recorded.code | {piece: planned.code[piece]})


def upgrade_info(info: dict[str, Any], path: Path) -> dict[str, Any]:
    """A `run.json`. `as_started` completes it."""
    spec = info["spec"]
    algorithm = spec["algorithm"]
    if info["format_version"] == 1:
        info["code"] = _code_of(
            algorithm, spec["dataset"], info["hparams"], spec.get("hparams", ())
        )
        info["libraries"] = {"dgfreq": "0.1.0"}
    # Users' code was hashed in another way, so its versions say nothing about today's files.
    source = {
        piece: UNRECORDED if re.match("[0-9a-f]{8}", version) else version
        for piece, version in _renamed(info.get("source") or info["code"], algorithm).items()
    }
    code = _renamed(info["code"], algorithm)
    return info | {"code": code, "source": source, "provisional": True}


def as_started(info: RunInfo, today: ResolvedRun, usual_frequency: int | None) -> RunInfo:
    """Complete a provisional `run.json`, by what its command resolves to today."""
    neutral = {name: value for name, value in NEUTRAL.items() if name in today.hparams}
    hparams = today.hparams | neutral | info.hparams
    if info.format_version == 1:
        every = info.spec.checkpoint_freq or usual_frequency
        info = info.replace(searched=today.searched, evaluate_every=every)
    names = {piece: v for piece, v in today.code.items() if piece.startswith("class names of")}
    return info.replace(
        hparams=hparams,
        steps=today.steps,
        weights=today.weights,
        split=today.split,
        domains=today.domains,
        code=info.code | names,
        source=info.source | names,
        format_version=FORMAT_VERSION,
        provisional=False,
    )


def _launches(root: Path, runs: Mapping[str, Any], plan: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A launch for each algorithm on each dataset, since their plugins were stored that way."""
    folders = defaultdict(list)
    for name, spec in runs.items():
        folders[spec["algorithm"], spec["dataset"]].append(name)
    sweep, launches = plan.get("sweep"), []
    latest: dict[str, Any] = {"runs": [], "sweep": sweep, "is_demo": plan.get("is_demo", False)}
    for (algorithm, dataset), names in folders.items():
        site = {key: plan.get(key, False) for key in ("allow_partial_data", "tensorboard")}
        site["plugins"] = plan.get("plugins", {}).get(f"{algorithm} on {dataset}", [])
        # Version 1 kept the data's folder only in the runs.
        in_runs = (_data_dir(root / name / "run.json") for name in names if not plan)
        site["data_dir"] = plan.get("data_dirs", {}).get(dataset, next(filter(None, in_runs), None))
        launch = {"site": site, "runs": names, "copies": plan.get("sources", {})}
        if sweep and algorithm in sweep["algorithms"] and dataset in sweep["datasets"]:
            latest |= launch | {"runs": latest["runs"] + names}
        else:
            launches.append(launch)
    return launches + [latest] if latest["runs"] else launches


def _data_dir(path: Path) -> str | None:
    found = re.search(rb'"data_dir": ?("[^"]*")', path.read_bytes() if path.exists() else b"")
    return found and json.loads(found[1])


def upgrade_manifest(old: dict[str, Any], path: Path) -> dict[str, Any]:
    """A `manifest.json`, with the `plan.json` and `precision.json` beside it."""
    plan = read_json(path.with_name("plan.json")) or {}
    precision = read_json(path.with_name("precision.json")) or "auto"
    runs, code, known = {}, {}, defaultdict(list)
    for name, spec in old["runs"].items():
        runs[name] = {
            "spec": spec,
            "code": _renamed(spec.get("code", {}), spec["algorithm"]),
            "precision": spec.get("precision", "auto").replace("auto", precision),
            "derived_from": [name] if name in old.get("averages", ()) else [],
            "provisional": True,
        }
    pieces = {
        (name, _piece(name, spec["algorithm"]))
        for spec in old["runs"].values()
        for name in spec.get("code", ())
    }
    for name, piece in pieces:
        if name in plan.get("code", ()):
            code[piece] = plan["code"][name]
        for key, folder in plan.get("sources", {}).items():
            if re.fullmatch(rf"{re.escape(name)} [0-9a-f]{{8}}\S*", key):
                version = key.rpartition(" ")[2]
                counted = plan["vouched"].get(name, {}).get(version, version)
                state = {"version": counted, "source": "", "folder": folder}
                known[piece].append(state | {"vouched": counted != version})
    corrected = [name for name, run in runs.items() if "format version 1" in run["code"].values()]
    return old | {
        "format_version": FORMAT_VERSION,
        "runs": runs,
        "launches": _launches(path.parent.parent, old["runs"], plan),
        "code": code,
        "known_code": known,
        "precision": precision,
        "libraries": plan.get("libraries", {}),
        "replaced": [*old.get("replaced", ()), *corrected],
    }


class Siblings:
    """Places provisional runs in the rows of recorded runs that the same command asked for."""

    def __init__(self, recorded: Iterable[ResolvedRun]) -> None:
        self.by_command: dict[bytes, dict[str, ResolvedRun]] = defaultdict(dict)
        self.by_benchmark: dict[tuple[str, str], ResolvedRun] = {}
        for run in recorded:
            self.by_command[self._command(run)][run.row_id] = run
            self.by_benchmark[run.spec.dataset, run.spec.protocol] = run

    @staticmethod
    def _command(run: ResolvedRun) -> bytes:
        spec = run.spec
        row = spec.dataset, spec.protocol, spec.algorithm, spec.row_hparams(), spec.choice
        return encode((row, spec.steps, spec.checkpoint_freq))

    def complete(self, run: ResolvedRun) -> ResolvedRun:
        """A sibling's values with the run's seeds. Without a sibling, what its command says."""
        spec = run.spec
        fitting = [
            other
            for other in self.by_command[self._command(run)].values()
            if run.code in ({}, other.code)
            and run.precision in ("auto", other.precision)
            and spec.holdout_fraction in (None, other.spec.holdout_fraction)
        ]
        if fitting:
            sibling = max(fitting, key=lambda other: other.spec.hparams_seed)
            searched = tuple(name for name in sibling.searched if name not in spec.hparams)
            return sibling.replace(spec=spec, searched=searched)
        near = self.by_benchmark.get((spec.dataset, spec.protocol), run)
        return run.replace(
            hparams=spec.hparams,
            steps=spec.steps,
            evaluate_every=spec.checkpoint_freq,
            dataset_fingerprint=near.dataset_fingerprint,
            split=near.split,
            domains=near.domains,
        )


def upgrade_resume(contents: dict[str, Any], hparams: Mapping[str, Any]) -> None:
    """Bring the contents of a `resume.pt` up to date."""
    if contents["format_version"] > 1:
        return
    for group in contents["algorithm"].get("optimizer", {}).get("param_groups", ()):
        group["own_lr"] = hparams["lr"]  # The schedule then gave every group this rate.
    contents["averaging"] = {}
    if old := contents["swad"]:
        swad = {"segment": old["segment"] or [], "segment_steps": old["segment_steps"]}
        swad["recent"] = old["pending"]
        if old["window"]:
            # Its pending segments are not in the mean yet. Empty ones stand for those that are.
            gap = hparams["swad_n_tolerance"] - len(old["pending"])
            swad["recent"] = [([], old["threshold"], -1)] * gap + old["pending"]
            swad |= {name: old[name] for name in ("threshold", "mean", "window")}
            swad["optimum"] = old["window"][0]
        contents["averaging"] = swad

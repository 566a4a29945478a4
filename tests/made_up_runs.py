"""Run folders with chosen numbers, for the tests of tables."""

import json

from dgfreq.hparams import Fixed, Uniform, left_to_search, resolve
from dgfreq.reporting import dataframe
from dgfreq.runs.record import FORMAT_VERSION
from dgfreq.runs.resolved import ResolvedRun
from dgfreq.spec import RunSpec

OURS = {"format_version": 1, "backbone": "resnet18", "weights": "resnet18.tv_in1k", "steps": 201}


def write_run(sweep, test_envs=(0,), accuracy=0.8, done=True, args=None, envs=4, stop=None, **keys):
    """A run in DomainBed's format, unless `keys` say otherwise. With `stop`, it got that far."""
    args = {
        "dataset": "PACS",
        "algorithm": "ERM",
        "test_envs": list(test_envs),
        "hparams_seed": 0,
        "trial_seed": 0,
    } | (args or {})
    sweep.mkdir(parents=True, exist_ok=True)
    (folder := sweep / f"run{len(list(sweep.iterdir()))}").mkdir()
    steps = keys.pop("evaluated", (0, 100, 200))
    with (folder / "results.jsonl").open("w") as file:
        for step in (step for step in steps if stop is None or step <= stop):
            draw = accuracy if callable(accuracy) else lambda: accuracy
            scores = {f"env{i}_{split}_acc": draw() for i in range(envs) for split in ("in", "out")}
            record = {"args": args, "hparams": {"lr": 0.1}, "step": step, "loss": 1.0}
            print(json.dumps(record | scores | keys), file=file)
    if done and stop is None:
        (folder / "done").touch()
    return folder


SPACE = {
    "lr": Uniform(1, 2, default=0.1),
    "decay": Uniform(1, 2, default=0.0),
    "normalization": Fixed(default="imagenet"),
    "backbone": Fixed(default="resnet18"),
}


def resolved_run(algorithm="ERM", env=0, draw=0, trial=0, fixed=None, resolved=None, **fields):
    """A run on PACS whose command `fixed` some hyperparameters. It searches two."""
    spec = RunSpec("PACS", algorithm, (env,), "domainbed", fixed or {}, draw, trial)
    space = SPACE | {k: Fixed(default=v) for k, v in spec.hparams.items() if k not in SPACE}
    hparams = resolve(space, spec.hparams, (), draw, trial)
    return ResolvedRun(
        spec=spec,
        hparams=hparams | (resolved or {}),
        searched=tuple(sorted(left_to_search(space, spec.hparams, hparams, (), draw))),
        steps=201,
        evaluate_every=100,
        weights="resnet18.tv_in1k",
        precision="fp32",
        dataset_fingerprint="f",
        split="seeded 80/20",
        domains=tuple("ACPS"),
        code={algorithm: "revision 1"},
    ).replace(**fields)


def write_ours(
    sweep, algorithm="ERM", env=0, accuracy=0.8, draw=0, trial=0, fixed=None, resolved=None, **keys
):
    """The records of a `resolved_run`."""
    run = resolved_run(algorithm, env, draw, trial, fixed, resolved)
    args = {"algorithm": algorithm, "hparams_seed": draw, "trial_seed": trial}
    args["hparams"] = json.dumps(fixed) if fixed else None
    shared = "hparams searched steps evaluate_every weights dataset_fingerprint code".split()
    record = {name: getattr(run, name) for name in shared} | {"format_version": FORMAT_VERSION}
    return write_run(sweep, [env], accuracy, args=args | keys.pop("args", {}), **record | keys)


def cells(*folders, rule="training_domain", kind="accuracy", **options):
    frame = dataframe(folders, rules=[rule], kinds=[kind], **options)
    return {(cell.row, cell.column): cell for cell in frame.itertuples()}


def column(found, name):
    """By row, the texts in one column of `cells`."""
    return {row: cell.text for (row, other), cell in found.items() if other == name}

"""From a run's specification to its classes and hyperparameters. No data is read."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec

from dgfreq.algorithms import Algorithm
from dgfreq.datasets import Data, Dataset
from dgfreq.errors import UserError, library
from dgfreq.files import digest
from dgfreq.hparams import Space, left_to_search, resolve
from dgfreq.networks import BUILT_IN_BACKBONES, Architecture, architecture_named
from dgfreq.networks.weights import files_of
from dgfreq.protocols import Protocol, protocol_named
from dgfreq.protocols.common import COMMON
from dgfreq.protocols.inputs import NORMALIZATIONS
from dgfreq.registry import ALGORITHMS, DATASETS, METRICS, load_plugins
from dgfreq.runs import migrate
from dgfreq.runs.folder import RunFolder
from dgfreq.runs.record import NEUTRAL, Record
from dgfreq.runs.resolved import ResolvedRun, RunInfo
from dgfreq.sources import UserCode
from dgfreq.spec import RunSpec, Site
from dgfreq.training.code import user_code_of, versions_of
from dgfreq.training.splits import Splits, has_validation

# DomainBed's ways to choose a network, in the order in which they win.
_BACKBONE_SWITCHES = {
    ("resnet18", True): "resnet18",
    ("resnet50_augmix", False): "resnet50",
    ("resnet50_augmix", True): "resnet50.ram_in1k",
}
_VIT_SWITCHES = ("vit", "dinov2", "vit_attn_tune", "vit_dropout")
# Reset for methods that do not train, since a sweep may set them for all its algorithms.
_OF_TRAINING = """
    lr weight_decay optimizer resnet_dropout lr_schedule warmup_steps probe_steps head_lr_factor
    grad_clip accumulate trainable swad sma
""".split()


def _without_switches(overrides: Mapping[str, Any]) -> dict[str, Any]:
    if asked := [name for name in _VIT_SWITCHES if overrides.get(name)]:
        raise UserError(
            f"DomainBed's {asked[0]} chooses a model that its own code builds, which dgfreq does "
            'not copy. For DINOv2, set "backbone": "vit_base_patch14_dinov2.lvd142m". For '
            'vit_attn_tune, set "trainable": "attention", and for vit_dropout, resnet_dropout.'
        )
    switches = {name for name, _ in _BACKBONE_SWITCHES}
    plain = {k: v for k, v in overrides.items() if k not in (*switches, *_VIT_SWITCHES)}
    for name in overrides.keys() & switches:
        COMMON["pretrained"].check(name, overrides[name])
    for (name, value), backbone in _BACKBONE_SWITCHES.items():
        if overrides.get(name) is value:
            if plain.setdefault("backbone", backbone) != backbone:
                raise UserError(f"The hyperparameters {name} and backbone disagree. Give one.")
            break
    return plain


def _declared_by(algorithm: Any) -> Space:
    return {k: v for k, v in algorithm.HPARAMS.items() if v is not COMMON.get(k)}


def _weights_normalization(architecture: Architecture) -> str:
    """The weights' own normalisation. A named one goes by its name, so both spellings match."""
    named = (
        name for name, values in NORMALIZATIONS.items() if values == architecture.normalization
    )
    return next(named, "auto")


def _resolve_hparams(
    spec: RunSpec, algorithm: Any, dataset: Dataset, notes: list[str]
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Every value, and the names of those that are left to the search."""
    protocol, overrides = protocol_named(spec.protocol), _without_switches(spec.hparams)
    shared, of_method = protocol.space(dataset, overrides.get("recipe")), _declared_by(algorithm)
    space = shared | of_method
    if spec.searched:  # Its values are among the overrides, and all others keep their defaults.
        spec = msgspec.structs.replace(spec, hparams_seed=0)
    if hasattr(algorithm, "upstream_space"):
        space |= algorithm.upstream_space(spec, dataset)
    tags = (dataset.name, dataset.family)
    hparams = resolve(space, overrides, tags, spec.hparams_seed, spec.trial_seed)
    searched = left_to_search(space, overrides, hparams, tags, spec.hparams_seed)

    hparams["probe_start"] &= hparams["shared_start"] and algorithm.TRAINS
    METRICS.get(hparams["select_by"])  # Refuses an unknown name.
    if "pretrained" not in overrides and hparams["backbone"] in BUILT_IN_BACKBONES:
        hparams["pretrained"] = False
    if not hparams["pretrained"] and "freeze_bn" not in overrides | of_method:
        hparams["freeze_bn"] = False  # There are no statistics to keep.
    if not algorithm.TRAINS:
        hparams |= {name: space[name].default_for(tags) for name in searched - of_method.keys()}
        hparams |= {name: COMMON[name].default for name in _OF_TRAINING}
        searched &= of_method.keys() - set(_OF_TRAINING)
    architecture = architecture_named(hparams["backbone"], hparams["pretrained"])
    asked = overrides.get(
        "normalization", of_method.get("normalization", COMMON["normalization"]).default
    )
    if asked == "auto":
        hparams["normalization"] = shared["normalization"].default
        if architecture.weights:
            hparams["normalization"] = _weights_normalization(architecture)
    if protocol.skips_small_dropout and not architecture.domainbed_dropout:
        if overrides.get("resnet_dropout"):
            notes.append(
                f"resnet_dropout is 0, since DomainBed applies none to {hparams['backbone']}."
            )
        hparams["resnet_dropout"] = 0.0
        searched.discard("resnet_dropout")
    if hparams["lr_schedule"] == "cosine":
        if overrides.get("lr_drops"):
            raise UserError('lr_drops needs "lr_schedule": "steps". Give one of the two.')
        hparams["lr_drops"] = []
    return hparams, spec.searched or tuple(sorted(searched))


def _steps(spec: RunSpec, algorithm: Any, dataset: Dataset, epochs: int) -> int | None:
    """The length of the run, or None if it is given in epochs."""
    if not algorithm.TRAINS:
        return 1
    usual = protocol_named(spec.protocol).steps.get(dataset.name, dataset.N_STEPS)
    return spec.steps or (None if epochs else usual)


@dataclasses.dataclass(frozen=True)
class Settings:
    """A resolved run, with the classes that it needs.

    Attributes:
        user_code: the pieces of `run.code` that are the user's. The first answers for whatever
            the run goes on to read.
    """

    run: ResolvedRun
    algorithm: type[Algorithm]
    dataset: Dataset
    user_code: dict[str, UserCode]
    notes: list[str]

    @classmethod
    def of(cls, spec: RunSpec, site: Site) -> "Settings":
        """Resolve `spec`, all but its data, or say what is wrong with it."""
        spec.check()
        if site.tensorboard:
            library("tensorboard", "tensorboard", "--tensorboard")
        plugins = load_plugins(site.plugins)
        dataset = DATASETS.get(spec.dataset)(site.data_dir, spec.hparams, site.allow_partial_data)
        algorithm = ALGORITHMS.get(spec.algorithm)
        if not issubclass(algorithm, Algorithm):
            raise UserError(f"{spec.algorithm} must derive from dgfreq.algorithms.Algorithm.")
        if not protocol_named(spec.protocol).data_gives_roles:
            dataset.check_test_envs(spec.test_envs)
        notes = list(getattr(algorithm, "NOTES", ()))
        hparams, searched = _resolve_hparams(spec, algorithm, dataset, notes)
        often = hparams["swad"] or protocol_named(spec.protocol).evaluates_often
        usual = dataset.SWAD_FREQ if often else _usual_frequency(spec, dataset)
        user_code = user_code_of(spec.algorithm, algorithm, hparams, plugins)
        run = ResolvedRun(
            spec=spec,
            hparams=hparams,
            searched=searched,
            steps=_steps(spec, algorithm, dataset, hparams["epochs"]),
            evaluate_every=spec.checkpoint_freq or usual,
            weights=architecture_named(hparams["backbone"], hparams["pretrained"]).weights,
            precision=spec.precision if algorithm.BF16 else "fp32",
            code=versions_of(spec.algorithm, algorithm, hparams, user_code),
        )
        settings = cls(run, algorithm, dataset, user_code, notes)
        settings._check_combination()
        return settings

    def with_data(self, data: Data, splits: Splits) -> "Settings":
        """Complete the run, once its data has been read."""
        names = {
            piece: digest(list(map(str, data.classes)))[:8] for piece in self.class_names_piece
        }
        self._refuse_weights_that_saw([splits.names[env] for env in splits.targets])
        run = self.run.replace(
            dataset_fingerprint=splits.fingerprint,
            split=splits.kind,
            domains=tuple(splits.names),
            code=self.run.code | names,
        )
        return dataclasses.replace(self, run=run)

    def _refuse_weights_that_saw(self, targets: list[str]) -> None:
        if not (backbone := self.hparams["backbone"]).startswith("run:"):
            return
        results = RunFolder(files_of(backbone)[0].parent).results
        for line in results.read_text().splitlines()[:1] if results.exists() else ():
            record = msgspec.json.decode(line, type=Record)
            seen = {k for env, k in enumerate(record.domains) if env not in record.args.test_envs}
            if record.args.dataset == self.spec.dataset and (both := seen.intersection(targets)):
                raise UserError(
                    f"The backbone {backbone!r} was trained on {min(both)}, which is this run's "
                    "target. Start from a run that held that domain out."
                )

    def with_run(self, run: ResolvedRun) -> "Settings":
        """These classes, with the values that a run was planned or started with."""
        neutral = {name: value for name, value in NEUTRAL.items() if name in self.hparams}
        hparams = self.hparams | neutral | run.hparams
        if "@" in (run.weights or ""):  # They count by their content, and may have been moved.
            if run.weights != self.run.weights:
                raise UserError(
                    f"The weights of {self.hparams['backbone']!r} have changed since this run was "
                    "planned. Restore them, or launch again."
                )
            hparams["backbone"] = self.hparams["backbone"]
        return dataclasses.replace(self, run=run.replace(hparams=hparams))

    def completed(self, info: RunInfo) -> RunInfo:
        """A `run.json` of this command, with whatever an older format left out."""
        if not info.provisional:
            return info
        return migrate.as_started(info, self.run, _usual_frequency(info.spec, self.dataset))

    @property
    def class_names_piece(self) -> list[str]:
        """A head from text depends on the classes' names, which then count as a piece of code."""
        return (
            [f"class names of {self.spec.dataset}"] if self.hparams["head_init"] == "text" else []
        )

    def renamed_classes(self, run: ResolvedRun) -> str:
        return "".join(k for k in self.class_names_piece if self.run.code[k] != run.code.get(k))

    @property
    def spec(self) -> RunSpec:
        return self.run.spec

    @property
    def hparams(self) -> dict[str, Any]:
        return self.run.hparams

    @property
    def steps(self) -> int | None:
        return self.run.steps

    @property
    def evaluate_every(self) -> int | None:
        return self.run.evaluate_every

    @property
    def protocol(self) -> Protocol:
        return protocol_named(self.spec.protocol)

    @property
    def architecture(self) -> Architecture:
        return architecture_named(self.hparams["backbone"], self.hparams["pretrained"])

    def _check_combination(self) -> None:
        spec, hparams = self.spec, self.hparams
        if len(set(self.dataset.INPUT_SHAPE[1:])) > 1:
            raise UserError(
                f"{spec.dataset} has the INPUT_SHAPE {self.dataset.INPUT_SHAPE}, and dgfreq "
                "resizes every image to a square. Declare a square, and pad the images if need be."
            )
        if spec.protocol not in self.algorithm.PROTOCOLS:
            raise UserError(
                f"{spec.algorithm} cannot follow the {spec.protocol} protocol, since it has its "
                f"own optimiser and batches. Use --protocol {self.algorithm.PROTOCOLS[0]}."
            )
        if spec.precision == "bf16" and not self.algorithm.BF16:
            raise UserError(f"{spec.algorithm} needs float32. Use --precision auto or fp32.")
        if self.protocol.by_epochs and hparams["class_balanced"]:
            raise UserError(
                f"class_balanced needs --protocol domainbed; `{spec.protocol}` trains by epochs."
            )
        if self.protocol.by_epochs and not (spec.steps or hparams["epochs"]):
            raise UserError(f"The {spec.protocol} protocol needs epochs above 0, or --steps.")
        if hparams["nesterov"] and hparams["optimizer"] != "sgd" and "nesterov" in spec.hparams:
            raise UserError('nesterov needs "optimizer": "sgd".')
        if hparams["swad"] and hparams["sma"]:
            raise UserError("swad and sma are two ways to average the weights. Choose one.")
        if hparams["head_init"] == "text" and (
            hparams["nonlinear_classifier"] or not hparams["pretrained"]
        ):
            raise UserError(
                "A head from text is linear, and needs the pretrained weights of a CLIP backbone, "
                "such as vit_base_patch16_clip_224.openai."
            )
        if hparams["swad"] and not has_validation(spec, self.dataset):
            raise UserError(
                f"swad needs validation data. On {spec.dataset}, give --holdout_fraction."
            )


def _usual_frequency(spec: RunSpec, dataset: Dataset) -> int | None:
    return None if protocol_named(spec.protocol).by_epochs else dataset.CHECKPOINT_FREQ

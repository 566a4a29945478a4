"""From a run's specification to its classes and hyperparameters. No data is read."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from dgfreq.algorithms import Algorithm
from dgfreq.datasets import Dataset
from dgfreq.errors import UserError, library
from dgfreq.hparams import Fixed, Space, resolve
from dgfreq.networks import OWN_BACKBONES, Architecture, architecture_named
from dgfreq.protocols import Protocol, protocol_named
from dgfreq.protocols.common import COMMON
from dgfreq.protocols.inputs import NORMALIZATIONS
from dgfreq.registry import ALGORITHMS, DATASETS
from dgfreq.runs import migrate
from dgfreq.runs.folder import RunInfo
from dgfreq.runs.record import NEUTRAL, essential
from dgfreq.spec import RunSpec, Site, canonical
from dgfreq.training.code import code_of
from dgfreq.training.splits import has_validation

# DomainBed's ways to choose a network, in the order in which they win.
_BACKBONE_SWITCHES = {
    ("resnet18", True): "resnet18",
    ("resnet50_augmix", False): "resnet50",
    ("resnet50_augmix", True): "resnet50.ram_in1k",
}
_VIT_SWITCHES = ("vit", "dinov2", "vit_attn_tune", "vit_dropout")
# What a sweep may set for all its algorithms, and what means nothing to one that does not train.
_OF_TRAINING = """
    lr weight_decay optimizer resnet_dropout lr_schedule warmup_steps probe_steps head_lr_factor
    grad_clip trainable swad sma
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


def _own_space(algorithm: Any) -> Space:
    return {k: v for k, v in algorithm.HPARAMS.items() if v is not COMMON.get(k)}


def _weights_normalization(architecture: Architecture) -> str:
    """The weights' own normalisation. A named one goes by its name, so both spellings match."""
    named = (name for name, own in NORMALIZATIONS.items() if own == architecture.normalization)
    return next(named, "auto")


def _resolve_hparams(
    spec: RunSpec, algorithm: Any, dataset: Dataset, notes: list[str]
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Every value, and the names of those that are left to the search."""
    protocol, overrides = protocol_named(spec.protocol), _without_switches(spec.hparams)
    shared, own = protocol.space(dataset, overrides.get("recipe")), _own_space(algorithm)
    space = shared | own
    if hasattr(algorithm, "upstream_space"):
        space |= algorithm.upstream_space(spec, dataset)
    tags = (dataset.name, dataset.family)
    hparams = resolve(space, overrides, tags, spec.hparams_seed, spec.trial_seed)
    searched = {
        name
        for name, declared in space.items()
        if not isinstance(declared, Fixed)
        # Draw 0 takes the defaults, so spelling one out changes nothing there.
        and (
            name not in overrides
            or (not spec.hparams_seed and hparams[name] == declared.default_for(tags))
        )
    }

    if "pretrained" not in overrides and hparams["backbone"] in OWN_BACKBONES:
        hparams["pretrained"] = False
    if not hparams["pretrained"] and "freeze_bn" not in overrides | own:
        hparams["freeze_bn"] = False  # There are no statistics to keep.
    if not algorithm.TRAINS:
        hparams |= {name: COMMON[name].default for name in _OF_TRAINING}
        searched = set()
    architecture = architecture_named(hparams["backbone"], hparams["pretrained"])
    asked = overrides.get(
        "normalization", own.get("normalization", COMMON["normalization"]).default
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
    return hparams, tuple(sorted(searched))


@dataclasses.dataclass(frozen=True)
class Settings:
    """What a specification resolves to. `Record` explains the attributes of the same names."""

    spec: RunSpec
    algorithm: type[Algorithm]
    dataset: Dataset
    hparams: dict[str, Any]
    searched: tuple[str, ...]
    evaluate_every: int | None
    code: dict[str, str]
    notes: list[str]

    @classmethod
    def of(cls, spec: RunSpec, site: Site) -> "Settings":
        """Resolve `spec`, or say what is wrong with it."""
        spec.check()
        if site.tensorboard:
            library("tensorboard", "tensorboard", "--tensorboard")
        dataset = DATASETS.get(spec.dataset)(site.data_dir, spec.hparams, site.allow_partial_data)
        algorithm = ALGORITHMS.get(spec.algorithm)
        if not issubclass(algorithm, Algorithm):
            raise UserError(f"{spec.algorithm} must derive from dgfreq.algorithms.Algorithm.")
        dataset.check_test_envs(spec.test_envs)
        notes = list(getattr(algorithm, "NOTES", ()))
        hparams, searched = _resolve_hparams(spec, algorithm, dataset, notes)
        often = hparams["swad"] or protocol_named(spec.protocol).evaluates_often
        usual = dataset.SWAD_FREQ if often else _usual_frequency(spec, dataset)
        code = code_of(spec.algorithm, algorithm, hparams, site.plugins)
        every = spec.checkpoint_freq or usual
        settings = cls(spec, algorithm, dataset, hparams, searched, every, code, notes)
        settings._check_combination()
        return settings

    def as_started(self, info: RunInfo) -> "Settings":
        """These classes, with the values that a stored run resolved to when it started."""
        spec = info.spec
        neutral = {name: value for name, value in NEUTRAL.items() if name in self.hparams}
        hparams = self.hparams | neutral | info.hparams
        searched, every, code = info.searched, info.evaluate_every, info.code
        if info.format_version == 1:
            searched = migrate.searched_of(spec.algorithm, spec.protocol, hparams, spec.hparams)
            every = spec.checkpoint_freq or _usual_frequency(spec, self.dataset)
            code = migrate.code_of(spec.algorithm, spec.dataset, hparams, spec.hparams)
        return dataclasses.replace(
            self, spec=spec, hparams=hparams, searched=searched, evaluate_every=every, code=code
        )

    @property
    def protocol(self) -> Protocol:
        return protocol_named(self.spec.protocol)

    @property
    def architecture(self) -> Architecture:
        return architecture_named(self.hparams["backbone"], self.hparams["pretrained"])

    @property
    def steps(self) -> int | None:
        """The length of the run, or None if it is given in epochs."""
        if not self.algorithm.TRAINS:
            return 1
        usual = self.protocol.steps.get(self.dataset.name, self.dataset.N_STEPS)
        return self.spec.steps or (None if self.hparams["epochs"] else usual)

    def training(self) -> dict[str, Any]:
        """How the run trains, in a form that does not depend on how that was spelt."""
        spec, every = self.spec, self.evaluate_every
        if every and self.steps:
            every = min(every, max(1, self.steps - 1))
        values = canonical(essential(self.hparams, self.architecture.weights))
        if spec.choice:
            values["the values by target"] = spec.choice
        return values | {
            "dataset": spec.dataset,
            "algorithm": spec.algorithm,
            "protocol": spec.protocol,
            "hparams_seed": spec.hparams_seed,
            "the search": self.searched if spec.hparams_seed else (),
            "trial_seed": spec.trial_seed,
            "steps": self.steps,
            "checkpoint_freq": every,
        }

    def _check_combination(self) -> None:
        spec, hparams = self.spec, self.hparams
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

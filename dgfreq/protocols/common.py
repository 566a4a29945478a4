"""The hyperparameters that every algorithm has. Protocols replace many of these defaults."""

import math

from dgfreq.hparams import Choice, Fixed, LogUniform, Space
from dgfreq.protocols.inputs import NORMALIZATIONS

UNIT = (0, 1)
AT_LEAST_ONE = (1, math.inf)

COMMON: Space = {
    "lr": LogUniform(-5, -3.5, default=5e-5, positive=True, doc="Learning rate."),
    "weight_decay": LogUniform(-6, -2, default=0.0, doc="L2 penalty; decoupled for AdamW."),
    "batch_size": LogUniform(
        *(3, 5.5),
        base=2,
        default=32,
        limits=(1, 65536),
        doc="Images per source domain (`domainbed`), or in all (`paper`).",
    ),
    "backbone": Fixed(default="resnet50.ram_in1k", doc="One of ours, timm's, or your weights."),
    "pretrained": Fixed(default=True, doc="Start from timm's weights. False for our backbones."),
    "image_size": Fixed(default=224, limits=(8, 1024), doc="Side of the network's input."),
    "data_augmentation": Fixed(default=True, doc="False turns `augmentation` off."),
    "augmentation": Fixed(default="domainbed", doc="What is done to training images."),
    "normalization": Fixed(
        default="auto",
        allowed=("auto", *NORMALIZATIONS),
        doc="Mean and deviation of the input: the weights' own, or without weights the recipe's.",
    ),
    "optimizer": Fixed(default="adam", doc="Any of torch's or timm's. `sgd` has momentum 0.9."),
    "nesterov": Fixed(default=False, doc="Nesterov momentum, for SGD."),
    "epochs": Fixed(default=0, doc="Length of the run, unless 0 or `--steps` is given."),
    "lr_schedule": Fixed(
        default="steps", allowed=("steps", "cosine"), doc="`lr_drops`, or a cosine decay to 0."
    ),
    "warmup_steps": Fixed(default=0, doc="Steps over which the rate rises linearly."),
    "lr_drops": Fixed(default=[], limits=UNIT, doc="Shares of the run after which lr drops."),
    "lr_gamma": Fixed(default=0.1, limits=UNIT, doc="The factor of each drop."),
    "head_lr_factor": Fixed(default=1.0, positive=True, doc="The head's rate, relative to `lr`."),
    "probe_steps": Fixed(default=0, doc="The first steps, in which the backbone does not train."),
    "trainable": Fixed(
        default="all",
        allowed=("all", "head", "attention", "lora"),
        doc="What trains in the network. The head always does.",
    ),
    "lora_rank": Fixed(default=2, limits=AT_LEAST_ONE, doc="The rank of LoRA's updates."),
    "head_init": Fixed(
        default="random", allowed=("random", "text"), doc="With CLIP, the class names can set it."
    ),
    "head_prompt": Fixed(default="a photo of a {}.", doc="The text around each class's name."),
    "shared_start": Fixed(default=False, doc="All draws of a search start from the same weights."),
    "probe_start": Fixed(default=True, doc="With `shared_start`, a random head is probed first."),
    "grad_clip": Fixed(default=0.0, doc="The largest norm of the gradient. 0 does not clip."),
    "accumulate": Fixed(
        default=1, limits=AT_LEAST_ONE, doc="The number of parts in which a batch is processed."
    ),
    "resnet_dropout": Choice(
        (0.0, 0.1, 0.5), default=0.0, limits=(0, 0.99), doc="Dropout on the penultimate vector."
    ),
    "freeze_bn": Fixed(default=False, doc="Keep batch-norm statistics as they were loaded."),
    "nonlinear_classifier": Fixed(default=False, doc="DomainBed's three-layer classifier."),
    "class_balanced": Fixed(default=False, doc="Draw every class equally often (`domainbed`)."),
    "sma": Fixed(default=False, doc="Report the moving average (Arpit et al., 2022)."),
    "sma_start": Fixed(default=100, limits=(2, math.inf), doc="The update at which it begins."),
    "swad": Fixed(default=False, doc="Report the SWAD average (Cha et al., 2021)."),
    "swad_n_converge": Fixed(default=3, limits=AT_LEAST_ONE, doc="SWAD's optimum patience."),
    "swad_n_tolerance": Fixed(default=6, limits=AT_LEAST_ONE, doc="SWAD's overfit patience."),
    "swad_tolerance_ratio": Fixed(
        default=0.3, defaults={"VLCS": 0.2}, doc="Rise in loss that SWAD calls overfitting."
    ),
}

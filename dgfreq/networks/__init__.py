"""Backbones that expose their stages, and the classifier built on them."""

from dgfreq.networks.backbone import Backbone
from dgfreq.networks.catalogue import BUILT_IN_BACKBONES, Architecture, architecture_named
from dgfreq.networks.network import Featurizer, Network

__all__ = [
    "BUILT_IN_BACKBONES",
    "Architecture",
    "Backbone",
    "Featurizer",
    "Network",
    "architecture_named",
]

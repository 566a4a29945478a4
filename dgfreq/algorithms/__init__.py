"""The methods, a file each. Importing this package registers them."""

from dgfreq.algorithms.afa import AFA
from dgfreq.algorithms.amplitude_mix import AmplitudeMix
from dgfreq.algorithms.apr import APR
from dgfreq.algorithms.base import Algorithm
from dgfreq.algorithms.cdes import CDES
from dgfreq.algorithms.cirl import CIRL
from dgfreq.algorithms.coral import CORAL
from dgfreq.algorithms.cutmix import CutMix
from dgfreq.algorithms.cutout import Cutout
from dgfreq.algorithms.dsu import DSU
from dgfreq.algorithms.erm import ERM
from dgfreq.algorithms.fact import FACT
from dgfreq.algorithms.fda import FDA
from dgfreq.algorithms.hars import HARS
from dgfreq.algorithms.hybrid_augment import HybridAugment
from dgfreq.algorithms.input_mixup import InputMixup
from dgfreq.algorithms.linear_probe import LinearProbe, ZeroShot
from dgfreq.algorithms.miro import MIRO
from dgfreq.algorithms.mixstyle import MixStyle
from dgfreq.algorithms.padain import PAdaIN
from dgfreq.algorithms.pasta import PASTA
from dgfreq.algorithms.phama import PhaMa
from dgfreq.algorithms.sagm import SAGM
from dgfreq.algorithms.sam import SAM

__all__ = [
    "AFA",
    "APR",
    "CDES",
    "CIRL",
    "CORAL",
    "DSU",
    "ERM",
    "FACT",
    "FDA",
    "HARS",
    "MIRO",
    "PASTA",
    "SAGM",
    "SAM",
    "Algorithm",
    "AmplitudeMix",
    "CutMix",
    "Cutout",
    "HybridAugment",
    "InputMixup",
    "LinearProbe",
    "MixStyle",
    "PAdaIN",
    "PhaMa",
    "ZeroShot",
]

"""The plugin of the sweep in `version2`: a method, and a backbone with small checkpoints."""

from timm.models import register_model
from torch import nn

from dgfreq.algorithms import ERM
from dgfreq.hparams import Uniform
from dgfreq.registry import ALGORITHMS


@register_model
def study_net(pretrained=False, in_chans=3, **unused):
    layers = nn.Conv2d(in_chans, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers)


@ALGORITHMS.register
class Dimmed(ERM):
    HPARAMS = ERM.HPARAMS | {"dimming": Uniform(0.5, 1.0, default=0.8)}

    def losses(self, images, labels):
        return super().losses(images / self.hparams["dimming"], labels)

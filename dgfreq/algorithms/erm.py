import torch.nn.functional as F
from torch import Tensor

from dgfreq.algorithms.base import Algorithm
from dgfreq.registry import ALGORITHMS


@ALGORITHMS.register
class ERM(Algorithm):
    """Empirical risk minimisation: cross-entropy on the augmented batch."""

    REPLAYABLE = True

    def losses(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(self.predict(images), labels)}

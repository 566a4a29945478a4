"""Methods that put a linear head on a frozen backbone."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dgfreq.algorithms.base import Algorithm, Minibatches
from dgfreq.errors import UserError
from dgfreq.hparams import Fixed, LogUniform
from dgfreq.registry import ALGORITHMS

# The logit of a class without training images. The other logits have the mean 0.
_NEVER = -30.0


class FrozenBackbone(Algorithm):
    """The trainer calls `fit` once instead of `update`, and evaluates on cached features."""

    TRAINS = False

    def fit(self, features: Tensor, labels: np.ndarray) -> dict[str, float]:
        """Set the head from all training images' (N, D) features. Returns values to log."""
        return {}


@ALGORITHMS.register
class ZeroShot(FrozenBackbone):
    """CLIP with a head made from the class names, and no training (Radford et al., 2021)."""

    HPARAMS = Algorithm.HPARAMS | {
        "head_init": Fixed(default="text", allowed=("text",), doc="It has no other head."),
    }

    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, Any]:
        return {}


@ALGORITHMS.register
class LinearProbe(FrozenBackbone):
    """Logistic regression, by scikit-learn's L-BFGS, on a frozen backbone's features."""

    HPARAMS = Algorithm.HPARAMS | {
        "probe_c": LogUniform(-3, 2, default=1.0, positive=True, doc="Inverse of the L2 penalty."),
        "nonlinear_classifier": Fixed(default=False, allowed=(False,), doc="The head is linear."),
    }

    def fit(self, features: Tensor, labels: np.ndarray) -> dict[str, float]:
        from sklearn.linear_model import LogisticRegression
        from threadpoolctl import threadpool_limits

        balance = "balanced" if self.hparams["class_balanced"] else None
        solver = LogisticRegression(class_weight=balance, max_iter=5000)
        # The same as its parameter C, which scikit-learn 1.10 deprecates.
        image_weights = np.full(len(labels), self.hparams["probe_c"])
        # The bias has no penalty, so centring leaves the optimum alone. It saves iterations.
        mean = features.mean(0)
        with threadpool_limits(torch.get_num_threads()):
            solver.fit((features - mean).numpy(), labels, image_weights)
        fitted = torch.tensor(np.column_stack([solver.coef_, solver.intercept_])).float()
        if len(solver.classes_) == 2:  # scikit-learn then gives the difference of the two logits.
            fitted = torch.cat([-fitted, fitted]) / 2
        weight = torch.zeros(self.num_classes, len(mean))
        bias = torch.full((self.num_classes,), _NEVER)
        weight[solver.classes_] = fitted[:, :-1]
        bias[solver.classes_] = fitted[:, -1] - fitted[:, :-1] @ mean
        self.network.classifier.load_state_dict({"weight": weight, "bias": bias})
        return {"iterations": int(solver.n_iter_[0])}

    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, Any]:
        raise UserError("LinearProbe takes no steps on batches. Run it with `dgfreq train`.")

    def frozen_weights(self) -> dict[str, Tensor]:
        """Checkpoints leave out a backbone that timm can fetch, or each draw would hold a copy."""
        is_timms = self.hparams["pretrained"] and ":" not in self.hparams["backbone"]
        return self.network.featurizer.state_dict(prefix="network.featurizer.") if is_timms else {}

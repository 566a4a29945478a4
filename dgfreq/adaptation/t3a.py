import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dgfreq.adaptation.base import Adapter, entropy
from dgfreq.errors import UserError
from dgfreq.registry import ADAPTERS


@ADAPTERS.register
class T3A(Adapter):
    """Each class's prototype is the mean of its most confident features (Iwasawa and Matsuo, 2021).

    With `supports` of None it keeps them all, where the authors' code drops one at every batch.
    """

    NAME = "t3a"
    SETTINGS = tuple({"supports": count} for count in (100, 1, 5, 20, 50, None))
    supports: Tensor
    settled: Tensor

    def build(self) -> None:
        rows = self._head_and_input(torch.zeros(2, *self.input_shape))[0].weight.detach().clone()
        self.register_buffer("supports", rows)
        self.register_buffer("settled", torch.zeros_like(rows))  # The sums of those that stay.

    def _head_and_input(self, images: Tensor) -> tuple[nn.Linear, Tensor]:
        """The linear layer that gives the model's logits, and the features that it got."""
        calls = []
        layers = [module for module in self.model.modules() if isinstance(module, nn.Linear)]
        hooks = [
            layer.register_forward_hook(lambda *call: calls.append(call))
            for layer in layers
            if layer.out_features == self.num_classes
        ]
        logits = self.model(images)
        for hook in hooks:
            hook.remove()
        for layer, (features,), output in calls:
            if torch.equal(output, logits):
                return layer, features
        raise UserError("T3A needs a model whose logits are the output of one linear layer.")

    def predict(self, images: Tensor) -> Tensor:
        head, features = self._head_and_input(images)
        supports = torch.cat([self.supports, features.detach()])
        supports = supports[entropy(head(supports)).argsort(stable=True)]
        members = F.one_hot(head(supports).argmax(1), self.num_classes)
        if count := self.settings["supports"]:
            kept = (members * members.cumsum(0)).sum(1) <= count
            supports, members = supports[kept], members[kept]
        sums = self.settled + members.T.to(supports) @ F.normalize(supports, dim=1)
        self.supports, self.settled = (supports, self.settled) if count else (supports[:0], sums)
        return features @ F.normalize(sums, dim=1).T

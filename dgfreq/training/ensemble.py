"""Several models as one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Ensemble(nn.Module):
    """The mean of its members' logits.

    A linear layer takes the mean, so that the ensemble's penultimate features, which diagnostics
    read, are the logits of all members and not the features of one.
    """

    def __init__(self, members: Sequence[nn.Module], num_classes: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.input_shape, self.num_classes = members[0].input_shape, num_classes
        self.mean = nn.Linear(len(members) * num_classes, num_classes, bias=False)
        self.mean.weight.data = torch.eye(num_classes).repeat(1, len(members)) / len(members)
        sizes = [getattr(member, "EVAL_BATCH", None) for member in members]
        self.EVAL_BATCH = next(filter(None, sizes), None)

    def forward(self, images: Tensor) -> Tensor:
        return self.mean(torch.cat([member(images) for member in self.members], dim=1))

    predict = forward

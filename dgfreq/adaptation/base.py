"""What an adapter declares. Evaluation shuffles its batches, and resets it after each domain."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn


class Adapter(nn.Module):
    """A trained model that adapts to the images it is given. Register it with `ADAPTERS`.

    Attributes:
        model: the run's model, in evaluation mode. The adapter may change it.
        settings: one of `SETTINGS`.
    """

    # The candidates, of which validation chooses one. Without validation data it is the first.
    SETTINGS: ClassVar[Sequence[Mapping[str, Any]]] = ({},)
    # False if an image's prediction depends on no other image of its domain.
    SEES_TARGET: ClassVar[bool] = True
    # Of a built-in adapter. Raise it when its results change.
    REVISION: ClassVar[int] = 1

    def __init__(
        self,
        model: Any,
        settings: Mapping[str, Any],
        batch_size: int = 64,
        seed: int = 0,
        statistics: Mapping[str, Tensor] = {},
    ) -> None:
        super().__init__()
        self.model, self.settings = model.eval(), dict(settings)
        self.input_shape, self.num_classes = model.input_shape, model.num_classes
        self.EVAL_BATCH = batch_size if self.SEES_TARGET else getattr(model, "EVAL_BATCH", None)
        self.EVAL_SEED = seed
        for name, tensor in statistics.items():
            self.register_buffer(name, tensor.clone())
        self.build()

    def build(self) -> None:
        """Prepare the model, and create the state that `predict` keeps."""

    def source_statistics(self, batches: Iterator[Tensor]) -> dict[str, Tensor]:
        """What it needs to know of the training images. Each is a buffer in `predict`."""
        return {}

    def predict(self, images: Tensor) -> Tensor:
        """Adapt to a batch, and return its (B, classes) logits. Gradients are off."""
        return self.model(images)

    def forward(self, images: Tensor) -> Tensor:
        return self.predict(images)


def entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)

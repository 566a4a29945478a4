"""From the rows and the draws of a step to its images and labels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dgfreq.augment.pipeline import augment, draw_uniform, prepare
from dgfreq.augment.transfer import to_device
from dgfreq.datasets import Data
from dgfreq.errors import UserError
from dgfreq.protocols.inputs import Augmentation
from dgfreq.training.compiling import compiled


class Batches:
    """Makes augmented batches on a device.

    Attributes:
        compiles: whether the augmentation is compiled. It turns false if that fails.
    """

    def __init__(
        self, data: Data, device: torch.device, size: int, augmentation: Augmentation
    ) -> None:
        self.data, self.device, self.size, self.augmentation = data, device, size, augmentation
        self.compiles, self._checked = False, set[Any]()

    def make(self, rows: np.ndarray, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        (pixels, sizes), uniform = self.data.images.fetch(rows), draw_uniform(rng, len(rows))
        settings = self.size, self.device, self.augmentation, uniform, self._augment
        return prepare(pixels, sizes, *settings), to_device(self.data.labels[rows], self.device)

    def _augment(self, pixels: Tensor, sizes: Tensor, uniform: Tensor, *settings: Any) -> Tensor:
        if self.compiles:
            try:
                return self._compiled([pixels, sizes, uniform], *settings)
            except Exception as error:  # The node may lack a compiler, or its card be too old.
                self.compiles, reason = False, " ".join(str(error).split())[:200]
                print(f"note: The augmentation goes on uncompiled. {reason}", flush=True)
        if self.device.type == "cpu":
            return augment(pixels, sizes, uniform, *settings)
        return self._with_check(augment, [pixels, sizes, uniform], *settings)

    def _compiled(self, inputs: list[Tensor], size: int, recipe: Any, resize: bool) -> Tensor:
        """The code serves every batch size, and images up to 1.5, 3, 6 ... times `size`."""
        longest = size * 3 // 2
        while longest < max(inputs[0].shape[1:3]):
            longest *= 2
        inputs = [tensor.contiguous().detach() for tensor in inputs]  # Views would be told apart.
        for tensor in inputs:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        if resize:
            torch._dynamo.maybe_mark_dynamic(inputs[0], [1, 2])
        return self._with_check(compiled(augment), inputs, size, recipe, resize, longest)

    def _with_check(
        self, function: Callable[..., Tensor], inputs: list[Tensor], *settings: Any
    ) -> Tensor:
        """New code must augment a few images as the CPU does, which tests compare with Pillow."""
        images = function(*inputs, *settings)
        if settings not in self._checked:
            pixels, sizes, uniform = (tensor[:4].cpu() for tensor in inputs)
            expected = augment(pixels, sizes, uniform, *settings)
            # Use the median: one crop may round differently on a GPU.
            if not (images[:4].cpu() - expected).abs().amax((1, 2, 3)).median() <= 1e-3:
                raise UserError(
                    f"With torch {torch.__version__}, this GPU augments images otherwise than the "
                    "CPU. Please report that, and use another version of torch or --device cpu."
                )
            self._checked.add(settings)
        return images

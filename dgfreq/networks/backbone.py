"""A feature extractor with named stages."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from dgfreq.errors import UserError

_SHORTCUT_NAMES = {"shortcut", "downsample", "se"}


class Backbone(nn.Module):
    """Maps normalised (B, C, H, W) images to the (B, n_outputs) penultimate vector.

    Args:
        body: the network, without a classifier.
        stages: the names of the modules in `body` whose outputs are the stages, shallow first.
        stem: likewise for the places before the first stage where DSU acts.
    """

    n_outputs: int
    stage_channels: list[int]

    def __init__(self, body: nn.Module, stages: Sequence[str], stem: Sequence[str] = ()) -> None:
        super().__init__()
        self.body = body
        self.stage_names, self.stem_names = tuple(stages), tuple(stem)

    def forward(self, images: Tensor) -> Tensor:
        return self.body(images)

    def stage_modules(self) -> list[nn.Module]:
        return [self.body.get_submodule(name) for name in self.stage_names]

    def stem_modules(self) -> list[nn.Module]:
        return [self.body.get_submodule(name) for name in self.stem_names]

    def main_convolutions(self) -> list[nn.Module]:
        """The convolutions that are not part of a shortcut or a gate."""
        return [
            module
            for name, module in self.body.named_modules()
            if isinstance(module, nn.Conv2d) and _SHORTCUT_NAMES.isdisjoint(name.split("."))
        ]

    @contextlib.contextmanager
    def tapped(self) -> Iterator[list[Tensor]]:
        """A list that a forward pass fills with the stages' raw outputs (see `as_map`)."""
        outputs = [torch.empty(0)] * len(self.stage_names)

        def keep(index: int, module: nn.Module, inputs: object, output: Tensor) -> None:
            outputs[index] = output

        with contextlib.ExitStack() as hooks:
            for index, module in enumerate(self.stage_modules()):
                hooks.enter_context(module.register_forward_hook(functools.partial(keep, index)))
            yield outputs

    def as_map(self, output: Tensor) -> Tensor:
        """A stage's raw output as (B, C, H, W). Transformers lose their class tokens."""
        if output.ndim == 3:
            patches = output[:, getattr(self.body, "num_prefix_tokens", 0) :]
            side = math.isqrt(patches.shape[1])
            return patches.transpose(1, 2).unflatten(2, (side, side))
        return output if self.has_plain_maps else output.permute(0, 3, 1, 2)

    @property
    def has_plain_maps(self) -> bool:
        """Whether the stages come out as (B, C, H, W)."""
        tokens = hasattr(self.body, "num_prefix_tokens")
        return not tokens and "NHWC" not in str(getattr(self.body, "output_fmt", ""))

    @torch.no_grad()
    def measure(self, name: str, input_shape: Sequence[int]) -> None:
        """Find the output sizes with one image, which also shows that the input size fits."""
        try:
            with self.tapped() as outputs:
                self.n_outputs = self.eval()(torch.zeros(1, *input_shape)).shape[1]
            self.stage_channels = [self.as_map(output).shape[1] for output in outputs]
        except (RuntimeError, AssertionError) as error:
            raise UserError(
                f"The backbone {name!r} cannot take {input_shape[1]}x{input_shape[2]} images "
                f"({error}). Change the hyperparameter backbone or image_size."
            ) from None
        self.train()


class _SpatialMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: "torch.autograd.function.FunctionCtx", maps: Tensor) -> Tensor:
        ctx.shape = maps.shape  # type: ignore[attr-defined]
        return maps.mean((2, 3))

    @staticmethod
    def backward(ctx: "torch.autograd.function.FunctionCtx", gradient: Tensor) -> Tensor:  # type: ignore[override]
        shape = ctx.shape  # type: ignore[attr-defined]
        spread = (gradient / (shape[2] * shape[3]))[:, :, None, None].expand(shape)
        return spread.contiguous(memory_format=torch.channels_last)


class GlobalPool(nn.Module):
    """Global average pooling whose gradient is channels-last, like the maps that it meets.

    PyTorch's own is not, which sends the backward passes of ReLU and batch norm down slow paths.
    """

    def forward(self, maps: Tensor) -> Tensor:
        return _SpatialMean.apply(maps)

"""A feature extractor with named stages."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dgfreq.errors import UserError

_SHORTCUT_NAMES = {"shortcut", "downsample", "se"}


@contextlib.contextmanager
def outputs_of(modules: Sequence[nn.Module]) -> Iterator[list[Any]]:
    """A list that a forward pass fills with the modules' outputs."""
    outputs: list[Any] = [None] * len(modules)

    def keep(index: int, module: nn.Module, inputs: object, output: Any) -> None:
        outputs[index] = output

    with contextlib.ExitStack() as hooks:
        for index, module in enumerate(modules):
            hooks.enter_context(module.register_forward_hook(functools.partial(keep, index)))
        yield outputs


class Backbone(nn.Module):
    """Maps normalised (B, C, H, W) images to the (B, n_outputs) penultimate vector.

    Args:
        body: the network, without a classifier.
        stages: the names of the modules in `body` whose outputs are the stages, shallow first.
        stem: likewise for the places before the first stage where DSU acts.

    Attributes:
        has_plain_maps: whether the stages come out as (B, C, H, W), so that a hook can change them.
    """

    n_outputs: int

    def __init__(self, body: nn.Module, stages: Sequence[str], stem: Sequence[str] = ()) -> None:
        super().__init__()
        self.body = body
        self.stage_names, self.stem_names = tuple(stages), tuple(stem)
        self.name, self.has_plain_maps = "", True
        self._channels: list[int] = []

    def forward(self, images: Tensor) -> Tensor:
        return self.body(images)

    def _require_stages(self) -> None:
        if not self.stage_names:
            raise UserError(
                f"This method needs the stages of its backbone, and timm does not expose those of "
                f"{self.name!r}. Choose another backbone."
            )

    @property
    def stage_channels(self) -> list[int]:
        self._require_stages()
        return self._channels

    def stage_modules(self) -> list[nn.Module]:
        self._require_stages()
        return [self.body.get_submodule(name) for name in self.stage_names]

    def stem_modules(self) -> list[nn.Module]:
        return [self.body.get_submodule(name) for name in self.stem_names]

    def landmarks(self) -> list[nn.Module]:
        """The end of the stem, where it is known, and of each quarter of the network."""
        body: Any = self.body
        if hasattr(body, "patch_embed") and hasattr(body, "num_prefix_tokens"):
            ends = dict.fromkeys(
                max(1, len(body.blocks) * quarter // 4) for quarter in (1, 2, 3, 4)
            )
            return [body.patch_embed, *(body.blocks[end - 1] for end in ends)]
        return self.stem_modules()[-1:] + self.stage_modules()

    def main_convolutions(self) -> list[nn.Module]:
        """The convolutions that are not part of a shortcut or a gate."""
        return [
            module
            for name, module in self.body.named_modules()
            if isinstance(module, nn.Conv2d) and _SHORTCUT_NAMES.isdisjoint(name.split("."))
        ]

    def attention_modules(self) -> list[nn.Module]:
        """The self-attention layers, with their projections."""
        found = {
            module
            for name, module in self.body.named_modules()
            if re.search("Attention|Attn", type(module).__name__) or name.endswith(".attn")
        }
        # A block may be named after the attention in it, but also holds an MLP.
        inner = (m for m in self.body.modules() if found.intersection(m.modules()) == {m})
        return [module for module in inner if list(module.parameters())]

    def tapped(self) -> contextlib.AbstractContextManager[list[Any]]:
        """A list that a forward pass fills with the stages' raw outputs (see `as_map`)."""
        return outputs_of(self.stage_modules())

    def as_map(self, output: Any) -> Tensor:
        """A stage's raw output as (B, C, H, W). Transformers lose their class tokens."""
        if not isinstance(output, Tensor):
            output = output[0]  # Some stages pass on a class token or a size beside their maps.
        if output.ndim == 3:
            side = math.isqrt(output.shape[1] - getattr(self.body, "num_prefix_tokens", 0))
            return output[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
        # Images are square, so the two equal axes are the height and the width.
        _, first, second, third = output.shape
        declared = "NHWC" in str(getattr(self.body, "output_fmt", ""))
        channels_last = declared if first == second == third else first == second
        return output.permute(0, 3, 1, 2) if channels_last else output

    @torch.no_grad()
    def measure(self, name: str, input_shape: Sequence[int]) -> None:
        """Find the output sizes with one image, which also shows that the input size fits."""
        self.name, image = name, torch.zeros(1, *input_shape)
        known = dict(self.body.named_modules())
        if not all(stage in known for stage in self.stage_names):
            self.stage_names = ()
        try:
            with outputs_of([known[stage] for stage in self.stage_names]) as outputs:
                self.n_outputs = self.eval()(image).shape[1]
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UserError(
                f"The backbone {name!r} cannot take {input_shape[1]}x{input_shape[2]} images "
                f"({error}). Change the hyperparameter backbone or image_size."
            ) from None
        self.train()
        # timm may name a module that it never calls, or one that works on parts of an image.
        if any(output is None or len(self.as_map(output)) != 1 for output in outputs):
            self.stage_names, outputs = (), []
        maps = [self.as_map(output) for output in outputs]
        self._channels = [stage.shape[1] for stage in maps]
        self.has_plain_maps = all(stage is raw for stage, raw in zip(maps, outputs, strict=True))

"""Forward and backward passes as one CUDA graph, so that a GPU does not wait for Python."""

import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from dgfreq.algorithms import Algorithm
from dgfreq.algorithms.base import Minibatches

# Of a logged value. Compiled code in bfloat16 rounds otherwise than plain code.
_TOLERANCE = 0.02


class Replay:
    """`algorithm.update`, with the same draws and kernels.

    A step of a new kind is taken by `warm_up`, which lets cuDNN and cuFFT make their plans. The
    next one is recorded, within `compiling()`, and later ones replay it. The optimiser stays
    outside, since its settings change.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        warm_up: Callable[[Minibatches], dict[str, Any]],
        compiling: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.algorithm, self.warm_up, self.compiling = algorithm, warm_up, compiling
        self.stream, self.replays = torch.cuda.Stream(), 0
        self.has_room: bool | None = None
        self.kind: Hashable = None
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: list[Tensor] = []
        self.losses: dict[str, Tensor] = {}
        self.gradients: list[tuple[Tensor, Tensor | None]] = []

    def update(self, minibatches: Minibatches) -> dict[str, Any]:
        if self.has_room is False:
            return self.warm_up(minibatches)
        images, labels = zip(*minibatches, strict=True)
        kind = sum(map(len, labels)), images[0].shape[1:], self.algorithm.replay_key()
        if kind != self.kind:
            self.kind, self.graph, self.losses, self.gradients = kind, None, {}, []
            self.inputs, self.replays = [torch.cat(images), torch.cat(labels)], 0
            return self._first_update(minibatches)
        for parts, whole in zip((images, labels), self.inputs, strict=True):
            torch.cat(parts, out=whole)
        self.algorithm.refresh_varying()
        self.replays += 1
        # Replays 1, 2, 4, 8 and so on, since a number that the graph has frozen may drift slowly.
        expected = self._plain_losses(minibatches) if self.replays.bit_count() == 1 else {}
        self.graph = self.graph or self._record()
        self.graph.replay()
        for name, plain in expected.items():
            replayed = float(self.losses[name])
            is_close = math.isclose(replayed, plain, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE / 10)
            if math.isfinite(plain) and not is_close:
                raise ArithmeticError(f"the replayed {name} is {replayed:.4g}, not {plain:.4g}")
        for parameter, gradient in self.gradients:
            parameter.grad = gradient
        self.algorithm.finish_update()
        return {name: value.clone() for name, value in self.losses.items()}

    def _first_update(self, minibatches: Minibatches) -> dict[str, Any]:
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            values = self.warm_up(minibatches)
        torch.cuda.synchronize()
        if self.has_room is None:
            # A graph keeps its activations, which evaluation could otherwise reuse.
            self.has_room = torch.cuda.mem_get_info()[0] >= torch.cuda.memory_reserved()
        return values

    @torch.no_grad()
    def _plain_losses(self, minibatches: Minibatches) -> dict[str, float]:
        """This step's losses without the graph. The model and the draws are left as they were."""
        algorithm, rng = self.algorithm, self.algorithm.rng
        tensors = [*algorithm.parameters(), *algorithm.buffers()]
        before, rng_state = [tensor.clone() for tensor in tensors], rng.get_state()
        with torch.random.fork_rng([rng.device] if rng.device.type == "cuda" else []):
            losses = {k: float(value) for k, value in algorithm.domain_losses(minibatches).items()}
        rng.set_state(rng_state)
        for tensor, values in zip(tensors, before, strict=True):
            tensor.copy_(values)
        return losses

    def _record(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        if torch.__version__ < "2.14":  # Later versions find the generator themselves.
            graph.register_generator_state(self.algorithm.rng)
        recording = torch.cuda.graph(graph, stream=self.stream)
        with self.algorithm.holding_varying(), self.compiling(), recording:
            losses = self.algorithm.losses(*self.inputs)
            losses["loss"].backward()
        self.losses = self.algorithm.to_log(losses)
        self.gradients = [(p, p.grad) for p in self.algorithm.parameters()]
        return graph

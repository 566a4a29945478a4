"""DomainBed's algorithm contract, with the parts that all our methods share."""

import contextlib
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from dgfreq.algorithms.optimizers import OptimizerTracker, build_optimizer, protocol_groups
from dgfreq.errors import UserError
from dgfreq.hparams import Space, resolve
from dgfreq.networks import Network
from dgfreq.networks.modes import restrict_training
from dgfreq.protocols import PROTOCOLS
from dgfreq.protocols.common import COMMON

Minibatches = Sequence[tuple[Tensor, Tensor]]
M = TypeVar("M", bound=nn.Module)


class Algorithm(nn.Module):
    """A method. Most override only `losses`. Images are (B, C, H, W), in [0, 1].

    Resuming is exact if a method keeps its state in parameters, buffers, `self.steps` and
    optimisers. The trainer reseeds every generator before each step.

    Attributes:
        network: what is validated, tested and saved, unless `predict` is overridden.
        steps: the number of updates done. The trainer counts them.
        steps_per_epoch, steps_per_run: set by the trainer, after `build`.
        host_rng: a NumPy generator, for draws that decide what code runs.
        synchronise: whether `update` returns floats, which makes the host wait for a GPU.
    """

    HPARAMS: ClassVar[Space] = COMMON
    PROTOCOLS: ClassVar[tuple[str, ...]] = tuple(PROTOCOLS)
    # Of a built-in method. Raise it when its results change, so that sweeps train it again.
    REVISION: ClassVar[int] = 1
    # False for a method that has nothing to learn. Its run is one evaluation, with no search.
    TRAINS: ClassVar[bool] = True
    BF16: ClassVar[bool] = True
    # Set if a prediction depends on the rest of its batch. Evaluation then shuffles.
    EVAL_BATCH: ClassVar[int | None] = None
    # Set if `losses` runs the same kernels with the same constants until `replay_key` changes, so
    # that a GPU can replay them without Python. Subclasses do not inherit it.
    REPLAYABLE: ClassVar[bool] = False
    # The modules that a model's checkpoint leaves out, unless `predict` is overridden.
    TRAINING_ONLY: ClassVar[tuple[str, ...]] = ("teacher",)
    # The advice that ends a run whose weights never moved.
    IF_IT_DOES_NOT_TRAIN: ClassVar[str] = "`dgfreq check` shows which of them get no gradient."

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        num_domains: int,
        hparams: Mapping[str, Any],
    ) -> None:
        super().__init__()
        self.input_shape = tuple(input_shape)
        self.num_classes, self.num_domains = num_classes, num_domains
        self.hparams = resolve(self.HPARAMS, {}) | dict(hparams)
        self.steps, self.steps_per_epoch, self.steps_per_run = 0, 1.0, 5001
        self.synchronise, self.has_used_backward = True, False
        self._optimizer: torch.optim.Optimizer | None = None
        self.optimizer_tracker = OptimizerTracker()
        self._rng: torch.Generator | None = None
        self.reseed(int(torch.randint(2**31, ())))
        self._varying: dict[str, Tensor] = {}
        self._holds_varying = False
        self._frozen: list[nn.Module] = []
        self._in_eval_mode: list[nn.Module] = []
        self.build()
        restrict_training(self, self.hparams["trainable"])
        # What `build` put into evaluation mode stays there.
        self._in_eval_mode = [m for m in self.modules() if not m.training]

    def build(self) -> None:
        """Create the modules. Extend this to add some; they are trained with the network."""
        self.network = Network(self.input_shape, self.num_classes, self.hparams)

    def freeze(self, module: M) -> M:
        """Declare, in `build`, a module that never changes, such as a reference network.

        It stays in evaluation mode and out of the optimiser. Unless it is part of `network`, it
        also stays out of checkpoints, since `build` makes it again.
        """
        self._frozen.append(module)
        self._in_eval_mode += module.modules()
        return module.requires_grad_(False).eval()

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Parameters with settings of their own, as torch's optimisers take them.

        For example `[{"params": self.extra.parameters(), "lr": 10 * self.hparams["lr"]}]`. All
        the other parameters get the protocol's settings.
        """
        return []

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._in_eval_mode:
            module.training = False
        return self

    def losses(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Scalars to log, for a batch from all source domains. "loss" is minimised."""
        raise NotImplementedError(f"{type(self).__name__} must define `losses` or `update`.")

    def domain_losses(self, minibatches: Minibatches) -> dict[str, Tensor]:
        """Like `losses`, for a method that tells the domains apart.

        `minibatches[i]` is always source i. It is empty if the step has no image of that domain.
        """
        images, labels = zip(*minibatches, strict=True)
        return self.losses(torch.cat(images), torch.cat(labels))

    def check_length(self, steps: int) -> None:
        """Called before training. Raise a UserError if the method needs a longer run."""

    def replay_key(self) -> Hashable:
        """For a `REPLAYABLE` method, the Python values that change which code `losses` runs."""
        return None

    def varying(self, name: str) -> Tensor:
        """What the method called `name` returns, as a tensor that a replayed step keeps up to date.

        Use it for a number that changes with `steps`, such as a ramped weight.
        """
        device = self.rng.device
        if name not in self._varying or self._varying[name].device != device:
            self._varying[name] = torch.zeros((), device=device)
        if not self._holds_varying:
            self._varying[name].fill_(getattr(self, name)())
        return self._varying[name].clone()

    def refresh_varying(self) -> None:
        for name, tensor in self._varying.items():
            tensor.fill_(getattr(self, name)())

    @contextlib.contextmanager
    def holding_varying(self) -> Iterator[None]:
        """While a CUDA graph is recorded, let `varying` read its tensors without setting them."""
        self._holds_varying = True
        try:
            yield
        finally:
            self._holds_varying = False

    def after_step(self) -> None:
        """Called once after each update, when `steps` has been counted."""

    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, Any]:
        """One step on an (images, labels) pair per source domain. Returns values to log."""
        losses = self.backward(minibatches)
        self.finish_update()
        return self.to_log(losses)

    def backward(self, minibatches: Minibatches) -> dict[str, Tensor]:
        """Add the gradient of `domain_losses` to the parameters', and return the losses.

        With `accumulate`, it takes the batch in that many parts, and each has its share.
        """
        self.has_used_backward, count = True, self.hparams.get("accumulate", 1)
        if count == 1:
            return self._backward_of_part(minibatches, 1)
        # The images are dealt out in turn, so that the parts are alike in size and in domains.
        *starts, total = itertools.accumulate((len(y) for _, y in minibatches), initial=0)
        sums: dict[str, Any] = {}
        for number in range(min(count, total)):
            slices = (slice((number - start) % count, None, count) for start in starts)
            part = [
                (x[s].contiguous(), y[s]) for (x, y), s in zip(minibatches, slices, strict=True)
            ]
            share = sum(len(labels) for _, labels in part) / total
            for key, value in self._backward_of_part(part, share).items():
                sums[key] = sums.get(key, 0) + share * torch.as_tensor(value).detach()
        return sums

    def _backward_of_part(self, minibatches: Minibatches, share: float) -> dict[str, Tensor]:
        losses = self.domain_losses(minibatches)
        self.check_scalars(losses, "losses")
        if not getattr(losses.get("loss"), "requires_grad", False):
            raise UserError(
                f'{type(self).__name__}.losses must return a "loss" that has a gradient. It is '
                f"missing or detached, among {', '.join(losses)}."
            )
        (losses["loss"] if share == 1 else share * losses["loss"]).backward()
        return losses

    def check_scalars(self, values: Any, source: str) -> None:
        """Refuse what the method called `source` returned, unless it can be logged."""
        source = f"{type(self).__name__}.{source}"
        if not isinstance(values, Mapping):
            found = type(values).__name__
            raise UserError(
                f'{source} must return a dictionary like {{"loss": loss}}, not {found}.'
            )
        for key, value in values.items():
            shape = tuple(getattr(value, "shape", ()))
            if math.prod(shape) != 1 or not hasattr(value, "__float__"):
                found = f"of shape {shape}" if shape else f"a {type(value).__name__}"
                raise UserError(f"{source} must log single numbers, and {key!r} is {found}.")

    def to_log(self, losses: Mapping[str, Tensor]) -> dict[str, Any]:
        values = {key: torch.as_tensor(value).detach() for key, value in losses.items()}
        return {key: value.item() for key, value in values.items()} if self.synchronise else values

    def finish_update(self) -> None:
        """Step `optimizer`. It also counts the step, for a loop other than the trainer's."""
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
        self.after_step()

    def predict(self, images: Tensor) -> Tensor:
        """The (B, classes) logits. Override it to predict with more than `network`."""
        return self.network(images)

    def forward(self, images: Tensor) -> Tensor:
        return self.predict(images)

    def predictor(self) -> nn.Module:
        """The network, or the whole algorithm if it overrides `predict`."""
        plain = type(self).predict is Algorithm.predict and type(self.network) is Network
        return self.network if plain else self

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The protocol's optimiser, for every parameter that the method gives no other."""
        if self._optimizer is None:
            groups = protocol_groups(self, self.parameter_groups(), self.hparams)
            self._optimizer = build_optimizer(groups, self.hparams)
            self.optimizer_tracker.protocol = self._optimizer
            self.optimizer_tracker.refresh(self)
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer

    @property
    def rng(self) -> torch.Generator:
        """A torch generator on the model's device."""
        device = next(self.parameters()).device
        if self._rng is None or self._rng.device != device:
            self._rng = torch.Generator(device).manual_seed(self._seed)
        return self._rng

    def reseed(self, seed: int) -> None:
        self._seed, self.host_rng = seed, np.random.default_rng(seed)
        if self._rng is not None:
            self._rng.manual_seed(seed)  # In place, since a CUDA graph may hold it.

    def permutation(self, count: int) -> Tensor:
        """The numbers below `count` in a random order, on the model's device."""
        return torch.randperm(count, generator=self.rng, device=self.rng.device)

    def frozen_weights(self) -> dict[str, Tensor]:
        """The entries of `state_dict` that checkpoints leave out."""
        in_network = set(self.network.modules()) if hasattr(self, "network") else set()
        left_out = {part for module in self._frozen for part in module.modules()} - in_network
        owners = {k for k, m in self.named_modules(remove_duplicate=False) if m in left_out}
        return {k: v for k, v in self.state_dict().items() if k.rpartition(".")[0] in owners}

    def stored_weights(self) -> dict[str, Tensor]:
        frozen = self.frozen_weights()
        return {name: value for name, value in self.state_dict().items() if name not in frozen}

    def weights_to_predict(self) -> dict[str, Tensor]:
        """What a model's checkpoint holds."""
        weights = self.stored_weights()
        if self.predictor() is self:
            return weights
        return {k: v for k, v in weights.items() if k.partition(".")[0] not in self.TRAINING_ONLY}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load what `weights_to_predict` or `stored_weights` returned."""
        left_out = self.state_dict().keys() - self.weights_to_predict().keys()
        as_built = {name: value for name, value in self.state_dict().items() if name in left_out}
        self.load_state_dict(as_built | dict(weights))

    def training_state(self) -> dict[str, Any]:
        """Everything that the next update depends on."""
        names = {parameter: name for name, parameter in self.named_parameters()}
        groups, tracker = self.optimizer.param_groups, self.optimizer_tracker
        return {
            "weights": self.stored_weights(),
            "optimizer": self.optimizer.state_dict(),
            "optimized": [[names.get(p) for p in group["params"]] for group in groups],
            "other_optimizers": tracker.states(self, self.optimizer),
            "remade_optimizers": sorted(tracker.remade),
            "steps": self.steps,
        }

    def load_training_state(self, state: dict[str, Any]) -> None:
        """Restore what `training_state` returned, when a run resumes."""
        self.load_state_dict(self.frozen_weights() | state["weights"])
        optimizer, tracker = self.optimizer, self.optimizer_tracker
        sizes = [len(group["params"]) for group in state["optimizer"]["param_groups"]]
        if sizes != [len(group["params"]) for group in optimizer.param_groups]:
            optimizer.param_groups = self._saved_groups(state)
        optimizer.load_state_dict(state["optimizer"])
        tracker.load(self, state.get("other_optimizers", {}), state.get("remade_optimizers", ()))
        self.steps = state["steps"]

    def _saved_groups(self, state: dict[str, Any]) -> list[dict[str, Any]]:
        """What `optimizer` held when it was saved. Before format version 3, that was everything."""
        if "optimized" not in state:
            return protocol_groups(self, self.parameter_groups(), self.hparams)
        return [{"params": list(map(self.get_parameter, names))} for names in state["optimized"]]

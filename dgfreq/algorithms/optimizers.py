"""A method's optimisers: making the protocol's, and keeping track of those that it makes itself."""

import gc
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dgfreq.algorithms.attributes import attributes
from dgfreq.errors import UserError, suggest

Groups = list[dict[str, Any]]
# timm's Muon is taken, since torch's refuses all weights but matrices.
_OF_TORCH = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "Muon")
}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def protocol_groups(method: nn.Module, special: Groups, hparams: Mapping[str, Any]) -> Groups:
    """The ordinary parameters, then the head if it has another rate, then the `special` groups."""
    special = [group | {"params": _as_list(group["params"])} for group in special]
    taken = {parameter for group in special for parameter in group["params"]}
    if hparams["head_lr_factor"] != 1:
        head = getattr(getattr(method, "network", None), "classifier", nn.Identity())
        if not (parameters := [p for p in head.parameters() if p not in taken]):
            raise UserError(
                f"head_lr_factor cannot act on {type(method).__name__}, which has no "
                "`network.classifier` or gives it a group of its own."
            )
        special.insert(0, {"params": parameters, "lr": hparams["lr"] * hparams["head_lr_factor"]})
        taken.update(parameters)
    groups: Groups = [{"params": [p for p in method.parameters() if p not in taken]}, *special]
    for group in groups:
        group["params"] = [parameter for parameter in group["params"] if parameter.requires_grad]
    return [group for group in groups if group["params"]]


def _as_list(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def _start_momenta(optimizer: Optimizer, *_: Any) -> None:
    """Fused SGD fails if some parameters get their first gradient later, as after a probe."""
    for parameter in parameters_of(optimizer):
        if parameter not in optimizer.state:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def match_layouts(optimizer: Optimizer) -> None:
    """Lay gradients and states out in memory as their weights are.

    A fused optimiser pairs values by their address. Our convolutions are channels-last, and a
    gradient that a method has computed by hand may not be.
    """
    for weight in (p for p in parameters_of(optimizer) if p.ndim == 4):
        tensors = (weight.grad, *optimizer.state.get(weight, {}).values())
        for tensor in (t for t in tensors if isinstance(t, Tensor) and t.ndim == 4):
            if tensor.is_contiguous() != weight.is_contiguous():
                tensor.data = torch.empty_like(weight).copy_(tensor.data)


def build_optimizer(groups: Groups, hparams: Mapping[str, Any]) -> Optimizer:
    name, settings = hparams["optimizer"], {key: hparams[key] for key in ("lr", "weight_decay")}
    if name == "sgd":
        sgd = torch.optim.SGD(
            groups, momentum=0.9, nesterov=hparams["nesterov"], fused=True, **settings
        )
        sgd.register_step_pre_hook(_start_momenta)
        return sgd
    if name in ("adam", "adamw"):
        return _OF_TORCH[name](groups, fused=True, **settings)
    return other_optimizer(name, settings["weight_decay"])(groups, settings["lr"])


def other_optimizer(name: str, weight_decay: float) -> Callable[[Groups, float], Optimizer]:
    """torch's optimiser of that name, or else timm's, once it has shown that it can step."""
    import timm.optim

    known = {*_OF_TORCH, *map(str, timm.optim.list_optimizers())}
    if name not in known:
        raise UserError(f"The hyperparameter optimizer cannot be {name!r}. {suggest(name, known)}")

    def make(groups: Groups, lr: float) -> Optimizer:
        if name not in _OF_TORCH:
            return timm.optim.create_optimizer_v2(groups, name, lr, weight_decay)  # type: ignore[arg-type]
        # Each of these has 0 as its default, if it has a weight decay at all.
        return _OF_TORCH[name](groups, lr, **{"weight_decay": weight_decay} if weight_decay else {})

    weight = nn.Parameter(torch.ones(2, 2))
    weight.grad = torch.ones(2, 2)
    try:
        with torch.random.fork_rng(devices=[]):
            make([{"params": [weight]}], 0.1).step()
    except Exception as error:  # It needs a closure, second derivatives or another library.
        raise UserError(f"The optimizer {name} cannot be used here: {error}") from None
    return make


class OptimizerTracker:
    """Finds a method's optimisers, by names that are the same when its run resumes.

    Attributes:
        protocol: the optimiser that the hyperparameters describe, once it is made.
        kept: those in the method's attributes, by path, as `refresh` last saw them.
        elsewhere: others that hold its parameters, such as one in a closure.
        waiting: the saved states of optimisers that the resumed method has yet to make.
        remade: the paths at which the method has replaced an optimiser.
    """

    def __init__(self) -> None:
        self.protocol: Optimizer | None = None
        self.kept: dict[str, Optimizer] = {}
        self.elsewhere: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.waiting: dict[str, Any] = {}
        self.remade: set[str] = set()
        self._survivors = 0

    def _forget_dropped(self) -> None:
        """An optimiser that the method has dropped may linger in a cycle of references."""
        if len(self.elsewhere) > self._survivors:
            gc.collect()
        self._survivors = len(self.elsewhere)

    def _in_attributes(self, method: nn.Module) -> dict[str, Optimizer]:
        paths: dict[Optimizer, str] = {}
        for path, value in attributes(method):
            if isinstance(value, Optimizer) and not path.startswith("optimizer_tracker."):
                paths.setdefault(value, path)
        return {path: optimizer for optimizer, path in paths.items()}

    def _named(self, method: nn.Module, kept: dict[str, Optimizer]) -> list[tuple[str, Optimizer]]:
        """`kept`, and the others by their class and their first parameter."""
        named = list(kept.items())
        names: dict[Tensor, str] = {p: name for name, p in method.named_parameters()}
        for optimizer in self.elsewhere:
            first = next((names[p] for p in parameters_of(optimizer) if p in names), "")
            named.append((f"{type(optimizer).__name__} of {first}", optimizer))
        return named

    def _leave_to(self, others: Iterable[Optimizer]) -> None:
        """Take their parameters out of the protocol's optimiser."""
        if ours := self.protocol:
            taken = {p for other in others if other is not ours for p in parameters_of(other)}
            for group in ours.param_groups:
                group["params"] = [p for p in group["params"] if p not in taken]
            for parameter in taken:
                ours.state.pop(parameter, None)

    def search_process(self, method: nn.Module) -> None:
        """Before training, find also the optimisers that no attribute leads to."""
        if type(method).__module__.startswith("dgfreq."):
            return  # Ours hide none, and the search takes a twentieth of a second.
        parameters, kept = set(method.parameters()), self._in_attributes(method).values()
        self.elsewhere.update(
            value
            for value in gc.get_objects()
            if issubclass(type(value), Optimizer)
            and value not in kept
            and not parameters.isdisjoint(parameters_of(value))
        )
        self._forget_dropped()
        self._leave_to(self.elsewhere)

    def refresh(self, method: nn.Module) -> None:
        """Notice new optimisers, and give them their parameters and their saved states."""
        before, self.kept = self.kept, self._in_attributes(method)
        self.remade |= {path for path, new in self.kept.items() if before.get(path, new) is not new}
        self.elsewhere -= self.kept.values()
        self._leave_to(self.kept.values())
        for name, optimizer in self._named(method, self.kept):
            if name in self.waiting:
                optimizer.load_state_dict(self.waiting.pop(name))

    def states(self, method: nn.Module, main: Optimizer) -> dict[str, Any]:
        """The state of every optimiser but `main`, by name."""
        self._forget_dropped()
        named = self._named(method, self._in_attributes(method))
        if len(dict(named)) < len(named):
            raise UserError(
                f"{type(method).__name__} has optimisers that cannot be told apart when the run "
                "resumes. Keep them in attributes, or in a list in one."
            )
        return self.waiting | {k: v.state_dict() for k, v in named if v is not main}

    def load(self, method: nn.Module, states: Mapping[str, Any], remade: Iterable[str]) -> None:
        self.waiting, self.remade = dict(states), set(remade)
        self.refresh(method)
        # An optimiser that `update` makes anew each time must start without a state.
        self.waiting = {k: v for k, v in self.waiting.items() if k not in self.remade}

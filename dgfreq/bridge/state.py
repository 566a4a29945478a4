"""Saving and restoring the state of DomainBed's algorithms, which keep it in plain attributes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_STATE_DICT, _ATTRIBUTES, _KEEP = "dgfreq.state_dict", "dgfreq.attributes", "dgfreq.keep"
_OF_EVERY_MODULE = {*vars(nn.Module()), "hparams"}
# Fish rebuilds these at the start of each step.
_SCRATCH = ("network_inner", "optimizer_inner")


def _attributes(value: Any) -> dict[str, Any]:
    return {k: v for k, v in vars(value).items() if k not in _OF_EVERY_MODULE and k not in _SCRATCH}


def _capture(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str | torch.Size):
        return value
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, dict):
        return {key: _capture(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_capture, value))
    if hasattr(value, "state_dict"):
        return {_STATE_DICT: value.state_dict()}
    return {_KEEP: None} if callable(value) else {_ATTRIBUTES: _capture(_attributes(value))}


def _restore(current: Any, saved: Any) -> Any:
    if isinstance(saved, list | tuple) and not isinstance(saved, torch.Size):
        items = (
            current if current is not None and len(current) == len(saved) else [None] * len(saved)
        )
        return type(saved)(map(_restore, items, saved))
    if not isinstance(saved, dict):
        return saved
    if current is None and saved.keys() & {_STATE_DICT, _ATTRIBUTES}:
        return None  # A fresh algorithm lacks this object, so each step builds its own (EQRM).
    if _STATE_DICT in saved:
        current.load_state_dict(saved[_STATE_DICT])
    elif _ATTRIBUTES in saved:
        for name, value in saved[_ATTRIBUTES].items():
            setattr(current, name, _restore(getattr(current, name, None), value))
    elif _KEEP not in saved:
        return {key: _restore((current or {}).get(key), item) for key, item in saved.items()}
    return current


def capture(algorithm: nn.Module) -> dict[str, Any]:
    """Weights, optimisers, counters, and the gradients that some methods carry between steps."""
    return {
        "weights": algorithm.state_dict(),
        "attributes": {_ATTRIBUTES: _capture(_attributes(algorithm))},
        "gradients": {name: p.grad for name, p in algorithm.named_parameters()},
    }


def restore(algorithm: nn.Module, state: Mapping[str, Any]) -> None:
    load_weights(algorithm, state["weights"])
    _restore(algorithm, state["attributes"])
    for name, parameter in algorithm.named_parameters():
        parameter.grad = state["gradients"][name]


def load_weights(algorithm: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """A strict load, but for Fish's scratch network and buffers that start empty (GroupDRO)."""
    for name, buffer in algorithm.named_buffers():
        if not buffer.numel() and name in weights:
            buffer.resize_(weights[name].shape)
    algorithm.load_state_dict({k: v for k, v in weights.items() if not k.startswith(_SCRATCH)})

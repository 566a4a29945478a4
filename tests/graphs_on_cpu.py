"""CUDA graphs as far as a CPU can show them: operations are recorded, and repeated without Python.

As on a GPU, recording changes nothing, reading a value while recording fails, numbers from Python
stay as they were, and a replay reads and writes the very tensors that the recording did.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dgfreq.training import acceleration, experiment
from dgfreq.training.resident import ResidentImages


def tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


class Graph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.operations, self.before, self.generators = [], {}, []

    def register_generator_state(self, generator):
        """Generators are found as they are used."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        for storage in (tensor.untyped_storage() for tensor in tensors(args, kwargs)):
            if storage.data_ptr() not in self.before:
                self.before[storage.data_ptr()] = storage, storage.clone()
        generator = (kwargs or {}).get("generator") or torch.default_generator
        self.generators.append((generator, generator.get_state()))
        result = function(*args, **kwargs or {})
        if tensors(args, kwargs, result) and not function.is_view:
            self.operations.append((function, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for function, args, kwargs, recorded in self.operations:
            for old, new in zip(tensors(recorded), tensors(function(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextlib.contextmanager
def recording(graph, stream):
    with graph:
        yield
    for storage, before in graph.before.values():
        storage.copy_(before)
    for generator, state in reversed(graph.generators):
        generator.set_state(state)


def install(monkeypatch):
    """Make runs on the CPU keep their pixels "on the device", and record graphs."""

    stand_ins = {
        "CUDAGraph": Graph,
        "graph": recording,
        "stream": lambda stream: contextlib.nullcontext(),
        "mem_get_info": lambda: (1, 1),
        "memory_reserved": lambda: 0,
    }
    stand_ins |= dict.fromkeys(("Stream", "synchronize"), lambda: None)
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(acceleration, "_is_gpu", lambda device: True)
    monkeypatch.setattr(experiment, "nearest_store", ResidentImages)
    monkeypatch.setattr(Graph, "replays", 0)

"""Takes each algorithm's steps on the meta device, where reading a value fails."""

import torch
from graphs_on_cpu import tensors
from torch.utils._python_dispatch import TorchDispatchMode

from dgfreq.algorithms import Algorithm
from dgfreq.networks import Featurizer
from dgfreq.registry import ALGORITHMS

META = torch.device("meta")
COPIES = torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default


class OneDevice(TorchDispatchMode):
    """The meta device lets host tensors mix with its own, where a GPU would not."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        inputs = tensors(args, kwargs)
        assert len({tensor.device for tensor in inputs if tensor.ndim}) <= 1, function
        # Steps after the first may be recorded, which refuses a copy of even one host number.
        if function in COPIES and name in REPLAYED and step:
            assert all(tensor.device == META for tensor in inputs), name
        return function(*args, **kwargs or {})


class MetaGenerator(torch.Generator):
    device = META


hparams = {"backbone": "convnet", "pretrained": False, "cdes_fit_steps": 1, "apr_variant": "sp"}
classes = {name: ALGORITHMS.get(name) for name in ALGORITHMS.names()}
REPLAYED = [name for name, cls in classes.items() if vars(cls).get("REPLAYABLE")]
built = {name: cls((3, 32, 32), 10, 2, hparams) for name, cls in classes.items() if cls.TRAINS}
Featurizer.autocast = lambda *_: torch.autocast("cpu", enabled=False)
Algorithm.rng = MetaGenerator()
batch = torch.empty(4, 3, 32, 32, device=META), torch.empty(4, dtype=torch.long, device=META)
for name, algorithm in built.items():
    algorithm.to(META).synchronise = False
    algorithm.optimizer = torch.optim.SGD(algorithm.parameters(), 0.1)  # Ours is fused.
    with OneDevice():
        for step in range(3):
            algorithm.reseed(step)
            algorithm.update([batch, batch])
    assert algorithm.steps == 3
    print(name)

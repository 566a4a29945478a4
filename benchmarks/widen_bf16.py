"""A plugin that lets a CPU without bfloat16 units run `--precision bf16` at float32's pace.

Convolutions and matrix products take their bfloat16 inputs, sum in float32 and round the result,
as bfloat16 hardware does. Every other operation is PyTorch's own. It is for comparing accuracy.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_NAMES = ("convolution", "convolution_backward", "mm", "addmm", "bmm")
_PRODUCTS = {getattr(torch.ops.aten, name).default for name in _NAMES}


class Widen(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _PRODUCTS or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs or {})
        result = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs or {})
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, result)


Widen().__enter__()

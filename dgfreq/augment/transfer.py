"""Moving host arrays to the training device."""

import numpy as np
import torch
from torch import Tensor


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """`array` on `device`, without making the host wait for the work queued there."""
    if isinstance(array, Tensor):
        return array.to(device)
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)

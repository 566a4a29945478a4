"""Keeping a dataset's pixels on the GPU, which spares the host copying every batch."""

import numpy as np
import torch
from torch import Tensor

from dgfreq.augment.transfer import to_device
from dgfreq.datasets.stores import ArrayImages, Batch, ImageStore, RaggedImages, batch_of

# The pixels may take a fifth of the free memory beyond what DomainBed's ResNet-50 needs.
_SHARE, _FOR_THE_MODEL = 0.2, 11 * 2**30
_UPLOAD_BYTES = 2**26


class ResidentImages:
    """A store's images on a device, one after another."""

    def __init__(self, source: ArrayImages | RaggedImages, device: torch.device) -> None:
        self.checksums, self.shapes = source.checksums, source.shapes
        lengths = self.shapes.prod(1)
        starts = lengths.cumsum() - lengths
        self.layout = to_device(np.column_stack([starts, self.shapes[:, :2]]), device)
        # The last image's slot reaches beyond it.
        length, longest_line = len(source.flat), int(self.shapes[:, 1:].prod(1).max())
        self.flat = torch.zeros(length + longest_line, dtype=torch.uint8, device=device)
        for start in range(0, length, _UPLOAD_BYTES):
            part = torch.tensor(source.flat[start : start + _UPLOAD_BYTES])
            self.flat[start : start + len(part)] = part

    def fetch(self, rows: np.ndarray) -> Batch:
        return batch_of(lambda chosen: self._slots(rows[chosen]), self.shapes[rows, :2])

    def _slots(self, rows: np.ndarray) -> Tensor:
        """What a slot holds beside its image is arbitrary."""
        height, width, channels = self.shapes[rows].max(0).tolist()
        starts, heights, widths = self.layout[to_device(rows, self.flat.device), :, None].unbind(1)
        lines = torch.minimum(torch.arange(height, device=self.flat.device), heights - 1)
        pixels = self.flat.unfold(0, width * channels, 1)[starts + lines * widths * channels]
        return pixels.unflatten(2, (width, channels))


def nearest_store(store: ImageStore, device: torch.device) -> ImageStore:
    """The same images on `device`, if that is a GPU with room to spare."""
    if device.type != "cuda" or not isinstance(store, ArrayImages | RaggedImages):
        return store
    room = _SHARE * (torch.cuda.mem_get_info(device)[0] - _FOR_THE_MODEL)
    return ResidentImages(store, device) if store.flat.nbytes <= room else store

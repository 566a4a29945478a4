"""A frozen backbone's features of a whole dataset, which all runs share through the cache."""

import hashlib
import math
from typing import Any, BinaryIO

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import Tensor

from dgfreq.datasets.cache import cache_entry
from dgfreq.datasets.progress import progress
from dgfreq.networks.backbone import outputs_of
from dgfreq.training.evaluation import batches
from dgfreq.training.isolation import isolated

# Runs that start together share the work by parts, and a stopped run loses at most one.
_PART_SIZE, _MOST_PARTS = 256, 64


@torch.no_grad()
def cached_features(experiment: Any, stop: Any) -> Tensor:
    """(N, D), on the CPU: what the network's head gets for each image, without augmentation."""
    network, data, settings = experiment.algorithm.network, experiment.data, experiment.settings
    featurizer, body = network.featurizer, network.featurizer.backbone.body
    # CLIP's are kept from before their projection, so that ZeroShot and a probe share them.
    projects = featurizer.unit_length and isinstance(body, timm.models.VisionTransformer)
    last = body.head_drop if projects else featurizer

    contents = hashlib.sha256(data.images.checksums.tobytes())
    for name, tensor in (*featurizer.named_parameters(), *featurizer.named_buffers()):
        if not (projects and name.startswith("backbone.body.head.")):
            contents.update(tensor.detach().cpu().contiguous().numpy())
    backbone = settings.architecture.weights or settings.hparams["backbone"]
    code = timm.__version__, [piece.version for piece in settings.user_code.values()]
    how = network.input_shape, experiment.precision, featurizer.unit_length and not projects
    key = backbone, code, how, data.content, contents.hexdigest()

    def part(rows: np.ndarray) -> np.ndarray:
        def write(file: BinaryIO) -> dict[str, Any]:
            with isolated(network), outputs_of([last]) as outputs:
                for _, images in batches(network, data, rows, stop):
                    featurizer(images)
                    file.write(outputs[0].float().cpu().contiguous().numpy().data)
            return {}

        title = f"{settings.dataset.title} (features of {backbone})"
        _, flat = cache_entry(title, (*key, int(rows[0]), len(rows)), write)
        return flat.view(np.float32).reshape(len(rows), -1)

    count = min(_MOST_PARTS, math.ceil(len(data.labels) / _PART_SIZE))
    rows = np.array_split(np.arange(len(data.labels)), count)
    parts = {}
    with progress("Computing features", len(data.labels), "images") as report:
        for number in np.random.default_rng().permutation(count):
            parts[number] = part(rows[number])
            report(sum(map(len, parts.values())))
    features = torch.from_numpy(np.concatenate([parts[number] for number in sorted(parts)]))
    if projects:
        features = F.normalize(body.head(features.to(experiment.device)), dim=1).cpu()
    return features

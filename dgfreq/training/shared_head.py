"""The probed head from which all draws of a search start, as in DiWA (Rame et al., 2022)."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dgfreq.errors import UserError
from dgfreq.training.evaluation import batches
from dgfreq.training.experiment import Experiment
from dgfreq.training.isolation import isolated

# Their features are held at once: 256 MB with ResNet-50.
_MOST_IMAGES = 2**15


def _head_and_inputs(
    experiment: Experiment, rows: np.ndarray, stop: Any
) -> tuple[nn.Linear, Tensor, Tensor]:
    """The last linear layer in `predict` with an output per class, its inputs, and their labels."""
    model, features, labels = experiment.algorithm, [], []
    seen: dict[str, Any] = {}

    def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        if type(layer) is nn.Linear and output.shape[1:] == (model.num_classes,):
            seen.update(head=layer, inputs=inputs[0])

    with isolated(model), torch.no_grad(), nn.modules.module.register_module_forward_hook(note):
        for index, images in batches(model, experiment.data, rows, stop):
            model.predict(images)
            if len(seen.get("inputs", ())) != len(images):
                raise UserError(
                    f"The logits of {experiment.spec.algorithm} come from no linear layer, "
                    'so shared_start has no head to probe. Set "probe_start": false.'
                )
            features.append(seen["inputs"].float())
            labels.append(torch.as_tensor(experiment.data.labels[rows[index]]))
    return seen["head"], torch.cat(features), torch.cat(labels).to(experiment.device)


def probe_head(experiment: Experiment, stop: Any) -> None:
    """Fit the head to the plain training images, by logistic regression with the penalty |W|²/2.

    DiWA trains it for a whole run and stores it. This fit depends on no drawn value, so each run
    can make it for itself.
    """
    if experiment.hparams["head_init"] != "random":
        return
    rows = np.concatenate(experiment.splits.training)
    rows = np.sort(np.random.default_rng(experiment.start_seed).permutation(rows)[:_MOST_IMAGES])
    head, features, labels = _head_and_inputs(experiment, rows, stop)
    fitted = {k: torch.zeros_like(v, requires_grad=True) for k, v in head.named_parameters()}
    optimizer = torch.optim.LBFGS(fitted.values(), max_iter=200, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(F.linear(features, **fitted), labels)
        loss = loss + fitted["weight"].square().sum() / (2 * len(labels))
        loss.backward()
        return loss

    optimizer.step(objective)
    # A teacher began as a copy of the network, and must still be one.
    layers = [layer for layer in experiment.algorithm.modules() if isinstance(layer, nn.Linear)]
    for layer in [layer for layer in layers if torch.equal(layer.weight, head.weight)]:
        layer.load_state_dict(fitted)
    experiment.note_start()

"""Grad-CAM: the regions of an image that support its predicted class."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from matplotlib import colormaps
from torch import Tensor, nn

from dgfreq.analysis import panels
from dgfreq.analysis.base import Colours, Diagnostic
from dgfreq.analysis.bench import Bench, Sample
from dgfreq.analysis.passes import (
    Images,
    as_labels,
    batches,
    clean_predictions,
)
from dgfreq.networks import Backbone
from dgfreq.registry import DIAGNOSTICS
from dgfreq.reporting.sheet import Sheet
from dgfreq.training.probe import differentiating

_SHOWN = 6
# A map with fewer positions on a side is too coarse to point at anything.
_LEAST_SIDE = 7
# A layer's raw output, and how to read that as (B, C, H, W).
_Layer = tuple[Tensor, Callable[[Tensor], Tensor]]


def _logits_and_layers(
    model: nn.Module, images: Tensor, layer: str | None
) -> tuple[Tensor, list[_Layer]]:
    """The named layer, or else the stages or all feature maps, in the order in which they run."""
    found: list[_Layer] = []
    backbones = [m for m in model.modules() if isinstance(m, Backbone) and m.stage_names]
    watched: dict[nn.Module, Any] = {m: b.as_map for b in backbones for m in b.stage_modules()}
    if layer:
        watched = {(named := model.get_submodule(layer)): watched.get(named)}
    watched = watched or dict.fromkeys(model.modules())

    def keep(module: nn.Module, inputs: Any, output: Any) -> None:
        if watched[module] and not isinstance(output, Tensor):
            output = output[0]
        is_map = isinstance(output, Tensor) and output.ndim == 4
        if watched[module] or (is_map and (layer or output.shape[2:].numel() > 1)):
            found.append((output, watched[module] or (lambda maps: maps)))

    with contextlib.ExitStack() as hooks:
        for module in watched:
            hooks.enter_context(module.register_forward_hook(keep))
        logits = model(images)
    if not found:
        raise ValueError("The model has no feature map for Grad-CAM. Name one with `layer`.")
    return logits, found


def _coarse_maps(score: Tensor, layers: list[_Layer]) -> Tensor:
    """Grad-CAM at the last layer that has enough positions and that affects the score."""
    sides = [as_map(raw).shape[-1] for raw, as_map in layers]
    for (raw, as_map), side in zip(layers[::-1], sides[::-1], strict=True):
        if side >= min(_LEAST_SIDE, max(sides)):
            gradient = as_map(torch.autograd.grad(score, raw, retain_graph=True)[0])
            weights, maps = gradient.mean((2, 3), keepdim=True), as_map(raw.detach())
            # After a transformer's last block, only the class token may count.
            if gradient.any():
                break
    return (weights * maps).sum(1, keepdim=True).relu()


def grad_cam(
    model: nn.Module,
    images: Images,
    classes: Any = None,
    layer: str | None = None,
    batch_size: int | None = None,
) -> Tensor:
    """(N, H, W) maps in [0, 1] (Selvaraju et al., 2017), for `classes` or the predicted ones.

    `layer` names a module. The default is the last stage or feature map of 7 x 7 or more.
    """
    maps = torch.empty(len(images), *images.shape[2:])
    with differentiating(model):
        for index, batch in batches(images, model, batch_size, backward=True):
            logits, layers = _logits_and_layers(model, batch.detach().requires_grad_(), layer)
            chosen = logits.argmax(1) if classes is None else as_labels(classes, images)[index]
            score = logits.gather(1, chosen.to(logits.device)[:, None]).sum()
            fine = F.interpolate(_coarse_maps(score, layers), batch.shape[2:], mode="bilinear")
            maps[index] = fine[:, 0].to(maps)
    return maps / maps.amax((1, 2), keepdim=True).clamp_min(1e-30)


def _overlaid(image: Tensor, heat: Tensor) -> str:
    coloured = torch.from_numpy(colormaps["viridis"](heat.numpy())[..., :3]).permute(2, 0, 1)
    return panels.picture_text(0.45 * image.cpu().mean(0) + 0.55 * coloured)


@DIAGNOSTICS.register
class GradCam(Diagnostic):
    NAME, TITLE, ONE_SEED = "gradcam", "Grad-CAM", True

    def measure(self, bench: Bench) -> pd.DataFrame | None:
        def of(sample: Sample) -> pd.DataFrame:
            images = sample[shown := panels.spread_over(len(sample), _SHOWN)]
            predicted = clean_predictions(bench.model, sample)[shown]
            maps = grad_cam(bench.model, images, predicted)
            return pd.DataFrame({"image": shown, "label": sample.classes[shown]}).assign(
                predicted=bench.class_names(predicted),
                mean_activation=maps.mean((1, 2)).numpy(),
                images=len(shown),
                _picture=list(map(_overlaid, images, maps)),
            )

        return bench.each(bench.targets(), of)

    def figure(self, table: pd.DataFrame, colours: Colours) -> Sheet | str:
        if "_picture" not in table:
            return panels.NO_PICTURES
        sheet = Sheet(table["algorithm"].nunique(), panels.picture_height(2, lines=2))
        for title, rows in panels.by_model(table):
            blank = rows["mean_activation"] == 0
            texts = rows["label"] + "\n→ " + rows["predicted"] + np.where(blank, " *", "")
            pictures = list(zip(map(panels.picture_of, rows["_picture"]), texts, strict=True))
            panels.picture_panel(sheet, title, pictures, lines=2)
            if blank.any():
                sheet.note("A star marks an image in which no region adds to that class's score.")
        return sheet

    def caption(self, table: pd.DataFrame) -> str:
        return (
            "Where in an image does a model look? Yellow regions support the class that an "
            "algorithm's first seed predicts. Below each image is its true class, and after the "
            "arrow the predicted one."
        )

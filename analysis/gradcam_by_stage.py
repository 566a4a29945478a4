"""Look inside a network: Grad-CAM of one image at each stage of the backbone.

Usage: python analysis/gradcam_by_stage.py SWEEP OUT
"""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from dgfreq import analysis

sweep, output = map(Path, sys.argv[1:])
output.mkdir(parents=True, exist_ok=True)
bench = next(analysis.benches(sweep))
image, stages = bench.targets()[0][:1], bench.model.featurizer.backbone.stage_names

figure = Figure(figsize=(2 * len(stages), 2.4), layout="constrained")
for panel, stage in zip(figure.subplots(1, len(stages)), stages, strict=True):
    (heat,) = analysis.grad_cam(bench.model, image, layer=f"featurizer.backbone.body.{stage}")
    panel.imshow(image[0].mean(0).cpu(), cmap="grey")
    panel.imshow(heat, alpha=0.5)
    panel.set(title=stage, xticks=[], yticks=[])
figure.savefig(output / "gradcam_by_stage.pdf")

"""Use the Fourier functions directly: one image's phase with another's amplitude, and its class.

Usage: python analysis/amplitude_swap.py SWEEP OUT
"""

import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure

from dgfreq import analysis, fourier

sweep, output = map(Path, sys.argv[1:])
output.mkdir(parents=True, exist_ok=True)
bench = next(analysis.benches(sweep))
phase, amplitude = bench.targets()[0][:1], bench.sources()[-1:]
images = torch.cat([phase, amplitude, fourier.mix_amplitude(phase, amplitude, 1.0).clamp(0, 1)])
with torch.no_grad():
    predicted = bench.class_names(bench.model(images).argmax(1).cpu())

figure, titles = Figure(figsize=(6, 2.4), layout="constrained"), ("Phase", "Amplitude", "Both")
for panel, image, title, name in zip(figure.subplots(1, 3), images, titles, predicted, strict=True):
    panel.imshow(image.permute(1, 2, 0).cpu())
    panel.set(title=f"{title}: {name}", xticks=[], yticks=[])
figure.savefig(output / "amplitude_swap.pdf")

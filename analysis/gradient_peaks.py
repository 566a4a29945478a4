"""Take a table from `analyze`, and draw a plot of your own: the gradient's peak over training.

The runs need --gradient_probe or --save_model_every_checkpoint.

Usage: python analysis/gradient_peaks.py SWEEP OUT
"""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from dgfreq import analysis

sweep, output = map(Path, sys.argv[1:])
spectra = analysis.analyze(["gradients"], [sweep], output).tables["gradients"]
peaks = spectra.query("role == 'target'").pivot_table("peak", "step", "algorithm")
figure = Figure(figsize=(4, 3), layout="constrained")
peaks.plot(ax=figure.subplots(), marker="o", ylabel="Peak (cycles per image)")
figure.savefig(output / "gradient_peaks.pdf")

"""Hu et al.: t-SNE of the held-out domain's features, and Grad-CAM.

The sweep is sweeps/phama_pacs_resnet18.toml.

Usage: python analysis/phama_features.py SWEEP OUT
"""

import sys

from dgfreq.analysis import analyze
from dgfreq.analysis.catalogue import Options

sweep, output = sys.argv[1:]
findings = analyze(["tsne", "gradcam"], [sweep], output, Options(max_images=0))
sys.exit("\n".join(findings.problems) or None)

"""Hu et al.: amplitude statistics and spectra by domain, and amplitude- and phase-only images.

The sweep is sweeps/phama_pacs_resnet18.toml, for which they sample 1,500 images per domain.

Usage: python analysis/phama_amplitude.py SWEEP OUT
"""

import sys

from dgfreq.analysis import analyze
from dgfreq.analysis.catalogue import Options

sweep, output = sys.argv[1:]
findings = analyze(
    ["amplitude", "spectra_tsne", "parts"], [sweep], output, Options(max_images=1500)
)
sys.exit("\n".join(findings.problems) or None)

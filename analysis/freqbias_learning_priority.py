"""Lin et al.: gradient spectra over training, beside the data's own spectrum.

The sweep is sweeps/freqbias_cifar_bands.toml, or freqbias_hars.toml for training on HARS.

Usage: python analysis/freqbias_learning_priority.py SWEEP OUT
"""

import sys

from dgfreq.analysis import analyze
from dgfreq.analysis.catalogue import Options

sweep, output = sys.argv[1:]
findings = analyze(["gradients", "density"], [sweep], output, Options(max_images=10000))
sys.exit("\n".join(findings.problems) or None)

"""Lin et al.: class densities and inter-class variance by band, of the network and of HOG.

The sweep is sweeps/freqbias_cifar_bands.toml.

Usage: python analysis/freqbias_features.py SWEEP OUT
"""

import sys

from dgfreq.analysis import analyze
from dgfreq.analysis.catalogue import Options

sweep, output = sys.argv[1:]
findings = analyze(["curves", "variance", "hog"], [sweep], output, Options(max_images=10000))
sys.exit("\n".join(findings.problems) or None)

"""Lin et al.: the spectra of the CDES datasets, and band accuracy after training on them.

The sweep is sweeps/freqbias_cdes.toml.

Usage: python analysis/freqbias_cdes.py SWEEP OUT
"""

import sys

from dgfreq.analysis import analyze
from dgfreq.analysis.catalogue import Options

sweep, output = sys.argv[1:]
findings = analyze(["density", "bands"], [sweep], output, Options(max_images=10000))
sys.exit("\n".join(findings.problems) or None)

"""Lin et al.: how Mixup and CutMix change the gradient spectra.

The sweep is sweeps/freqbias_msda.toml.

Usage: python analysis/freqbias_change_rate.py SWEEP OUT
"""

import sys

from dgfreq.analysis import analyze
from dgfreq.analysis.catalogue import Options

sweep, output = sys.argv[1:]
findings = analyze(["change_rate"], [sweep], output, Options(max_images=10000))
sys.exit("\n".join(findings.problems) or None)

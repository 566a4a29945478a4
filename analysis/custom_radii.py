"""Call a diagnostic's function with settings of your own, and draw it with its usual figure.

Usage: python analysis/custom_radii.py SWEEP OUT
"""

import sys
from pathlib import Path

import pandas as pd

from dgfreq import analysis

sweep, output = map(Path, sys.argv[1:])
output.mkdir(parents=True, exist_ok=True)
tables = []
for bench in analysis.benches(sweep):
    (images,) = bench.targets()
    table = analysis.band_accuracy(bench.model, images, images.labels, radii=range(1, 9))
    tables.append(table.assign(**bench.subject.columns))
analysis.figure("bands", pd.concat(tables)).savefig(output / "custom_radii.pdf")

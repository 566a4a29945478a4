"""Compare domains instead of models: one model's critical band on each, its sources included.

Usage: python analysis/band_by_domain.py SWEEP OUT
"""

import sys
from pathlib import Path

import pandas as pd

from dgfreq import analysis

sweep, output = map(Path, sys.argv[1:])
output.mkdir(parents=True, exist_ok=True)
bench = next(analysis.benches(sweep, max_images=128))
# A figure draws a line for each "algorithm", which may stand for anything.
table = pd.concat(
    analysis.critical_band(bench.model, images, images.labels).assign(algorithm=images.name)
    for images in bench.domains()
)
table.to_csv(output / "band_by_domain.csv", index=False)
if isinstance(figure := analysis.figure("critical_band", table), str):
    print(figure)
else:
    figure.savefig(output / "band_by_domain.pdf")

"""docs/results.md: python sweeps/pacs_probes_reliance.py SWEEP DATA/PACS

For each probe that the table of pacs_probes.toml reports, the share of a sample of its target's
images that keep their class when given the amplitude of an image of another class.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

import dgfreq
from dgfreq.analysis import phase_reliance
from dgfreq.networks.modes import set_precision
from dgfreq.reporting.grouping import group_runs
from dgfreq.reporting.selected import reported_picks
from dgfreq.runs.collect import collect

IMAGES = 64
sweep, data = map(Path, sys.argv[1:])
rows = []
for entry, pick in reported_picks(group_runs(collect([sweep]).runs)[0][0]):
    seed, model = pick.run.spec.trial_seed, dgfreq.load(pick.run.path)
    set_precision(model, pick.run.record.precision)
    tested = dgfreq.predictions(pick.run.path).query("split == 'test'")
    sample = tested.sample(IMAGES, random_state=seed)
    files = [Image.open(data / name).convert("RGB") for name in sample["image"]]
    pixels = np.stack([file.resize((224, 224), Image.Resampling.BILINEAR) for file in files])
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    labels = [model.classes.index(label) for label in sample["label"]]
    shares = phase_reliance(model, images, labels, weights=[1], seed=seed).iloc[0].to_dict()
    rows.append({"row": entry.label, "target": sample["domain"].iloc[0], "seed": seed} | shares)
print(pd.DataFrame(rows).to_csv(index=False), end="")

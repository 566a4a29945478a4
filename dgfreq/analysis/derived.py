"""Tables that are computed from other diagnostics' tables."""

import pandas as pd

from dgfreq.analysis.gradients import change_rate

_MIXING = r"(?:DomainBed\.)?(?:InputMixup|Mixup|CutMix)(?: \(|$)"
_PLACE = ["dataset", "target", "trial", "domain", "role", "step", "ring"]


def with_peaks(spectra: pd.DataFrame) -> pd.DataFrame:
    """Gradient spectra, with each row's peak ring."""
    rows = spectra.groupby(["dataset", "run", "domain", "step"], sort=False)["mean"]
    return spectra.assign(peak=spectra["ring"].to_numpy()[rows.transform("idxmax")])


def change_rates(spectra: pd.DataFrame) -> pd.DataFrame:
    """Each Mixup or CutMix run against the ERM run with its recipe, target and seed."""
    mixed = spectra[spectra["algorithm"].str.match(_MIXING)]
    plain = spectra.groupby([*_PLACE, "algorithm"], as_index=False)["mean"].mean()
    plain = plain.rename(columns={"algorithm": "_baseline", "mean": "erm_mean"})
    paired = mixed.merge(plain, on=[*_PLACE, "_baseline"]).drop(columns=["std", "flat", "peak"])
    parts = []
    for _, own in paired.groupby(["dataset", "run", "domain"], sort=False):
        # Up to H/2 - 1. The rings beyond, about three in ten, lie only in the spectrum's corners.
        own = own[own["ring"] < round((own["ring"].max() + 2) / 2**0.5)]
        pair = own["mean"], own["erm_mean"]
        parts.append(own.assign(rate=change_rate(*pair, False), scaled_rate=change_rate(*pair)))
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()

"""Each diagnostic's table for one subject. The functions are named as in the catalogue."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from dgfreq import analysis
from dgfreq.analysis.bands import band_features
from dgfreq.analysis.bench import Bench
from dgfreq.analysis.inputs import Rows, inferring, predict, take
from dgfreq.analysis.reliance import parts_of
from dgfreq.files import read_json

SHOWN = 6
_THUMBNAIL = 96


def _per_domain(
    bench: Bench, measure: Callable[[Rows], pd.DataFrame], **sampling: Any
) -> pd.DataFrame:
    return pd.concat(
        measure(rows).assign(domain=name, role=role, images=len(rows))
        for name, role, rows in bench.domains(**sampling)
    )


def _keep_pictures(bench: Bench, images: Tensor) -> None:
    size = min(_THUMBNAIL, images.shape[-1])
    small = F.interpolate(images.cpu(), size, mode="bilinear", antialias=True)
    bench.pictures = small.mul(255).round().clamp(0, 255).byte().permute(0, 2, 3, 1).numpy()


def _shown(rows: Rows) -> np.ndarray:
    return np.linspace(0, len(rows) - 1, min(SHOWN, len(rows))).round().astype(int)


def bands(bench: Bench) -> pd.DataFrame:
    mode = bench.options.range_mode
    table = _per_domain(
        bench, lambda x: analysis.band_accuracy(bench.model, x, x.labels, bench.radii, mode)
    )
    return table.assign(range_mode=mode)


def variance(bench: Bench) -> pd.DataFrame:
    model, mode = bench.model if bench.subject.run else None, bench.options.range_mode
    table = _per_domain(
        bench, lambda x: analysis.band_variance(model, x, x.labels, bench.radii, mode), pairs=True
    )
    return table.assign(range_mode=mode)


hog = variance


def curves(bench: Bench) -> pd.DataFrame:
    radius = bench.radii[:2][-1]

    def measure(rows: Rows) -> pd.DataFrame:
        features = band_features(bench.model, rows, radius, bench.options.range_mode)
        table = pd.concat(
            analysis.kde_curves(own, rows.labels).assign(band=band, radius=radius)
            for band, own in zip(("low", "high"), features, strict=True)
        )
        return table.assign(label=bench.class_names(table["label"]))

    return _per_domain(bench, measure, role="target", pairs=True)


def gradients(bench: Bench) -> pd.DataFrame:
    subject = bench.subject
    if subject.probe:
        table = pd.concat(map(pd.DataFrame, read_json(Path(subject.probe)))).drop(columns="epoch")
        targets = subject.columns["target"].split("+") + [subject.columns["target"]]
        return table.assign(role=np.where(table["domain"].isin(targets), "target", "source"))
    parts = []
    for step, file in subject.history or [(subject.columns["step"], subject.checkpoint)]:
        model = bench.load(file)
        for name, role, rows in bench.domains():
            spectrum = analysis.gradient_spectra(model, rows, rows.labels)
            parts.append(spectrum.assign(step=step, domain=name, role=role))
    return pd.concat(parts)


def density(bench: Bench) -> pd.DataFrame:
    def measure(rows: Rows) -> pd.DataFrame:
        by_class = analysis.dataset_density(rows, bench.class_names(rows.labels))
        whole = analysis.dataset_density(rows)
        counts = pd.Series(bench.class_names(rows.labels)).value_counts()
        parts = (
            whole.assign(by="domain", count=len(rows)),
            by_class.assign(by="class", count=by_class["group"].map(counts)),
        )
        return pd.concat(parts)

    return _per_domain(bench, measure)


def amplitude(bench: Bench) -> pd.DataFrame:
    def measure(rows: Rows) -> pd.DataFrame:
        percents = (5, 25, 50, 75, 95)
        return pd.concat(
            analysis.amplitude_statistics(rows, mode)
            .quantile([percent / 100 for percent in percents])
            .T.set_axis([f"p{percent}" for percent in percents], axis=1)
            .reset_index(names="statistic")
            .assign(mode=mode)
            for mode in ("amplitude", "radial")
        )

    return _per_domain(bench, measure)


def spectra_tsne(bench: Bench) -> pd.DataFrame:
    domains = list(bench.domains())
    x, y = analysis.tsne(
        torch.cat([analysis.low_frequency_features(rows) for *_, rows in domains])
    ).T
    about = [(name, len(rows)) for name, _, rows in domains for _ in range(len(rows))]
    return pd.DataFrame(about, columns=["domain", "images"]).assign(x=x, y=y)


def tsne(bench: Bench) -> pd.DataFrame:
    def measure(rows: Rows) -> pd.DataFrame:
        x, y = analysis.tsne(analysis.penultimate_features(bench.model, rows)).T
        return pd.DataFrame({"label": bench.class_names(rows.labels), "x": x, "y": y})

    return _per_domain(bench, measure, role="target")


def parts(bench: Bench) -> pd.DataFrame:
    name, _, rows = next(bench.domains(role="target"))
    table, shown = analysis.part_predictions(bench.model, rows), _shown(rows)
    _keep_pictures(bench, torch.stack(parts_of(rows[shown]), dim=1).flatten(0, 1))
    return table.assign(
        label=bench.class_names(rows.labels.repeat_interleave(3)),
        predicted=bench.class_names(table["predicted"]),
        shown=table["image"].isin(shown),
        domain=name,
        images=len(rows),
    )


def gradcam(bench: Bench) -> pd.DataFrame:
    name, _, rows = next(bench.domains(role="target"))
    images = take(rows, shown := _shown(rows), bench.model)
    with inferring(bench.model):
        predicted = predict(bench.model, images)
    maps = analysis.grad_cam(bench.model, images, predicted)
    _keep_pictures(bench, torch.cat([images.cpu(), maps[:, None]], dim=1))
    table = {"image": shown, "label": bench.class_names(rows.labels[shown])}
    table |= {
        "predicted": bench.class_names(predicted),
        "mean_activation": maps.mean((1, 2)).numpy(),
    }
    return pd.DataFrame(table).assign(domain=name, images=len(shown))


def corruption(bench: Bench) -> pd.DataFrame:
    sets = {
        key: bench.sample(data, data.domains[0]) for key, data in bench.data.corruptions.items()
    }
    table = analysis.corruption_error(bench.model, {key: (x, x.labels) for key, x in sets.items()})
    return table.assign(images=[len(rows) for rows in sets.values()])


def heatmap(bench: Bench) -> pd.DataFrame:
    # Beyond 32 px every frequency would take days on a CPU, so a 16 x 16 lattice stands for them.
    stride = 1 if bench.shape[1] <= 32 else math.ceil(bench.shape[1] / 16)
    return _per_domain(
        bench,
        lambda x: analysis.fourier_heatmap(bench.model, x, x.labels, stride=stride),
        share=0.25,
    )


def reliance(bench: Bench) -> pd.DataFrame:
    return _per_domain(bench, lambda x: analysis.phase_reliance(bench.model, x, x.labels))


def indicators(bench: Bench) -> pd.DataFrame:
    splits = bench.splits
    sources = np.concatenate([splits.held_out(env) for env in splits.sources])
    rows = bench.sample(bench.data, sources if len(sources) else splits.inside[0])
    return pd.DataFrame([analysis.indicators(bench.model, rows, rows.labels)]).assign(
        images=len(rows)
    )

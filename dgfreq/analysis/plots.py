"""The diagnostics' line, box and scatter plots. The functions are named as in the catalogue."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from dgfreq.analysis.correlation import rank_correlation
from dgfreq.analysis.panels import (
    FREQUENCY,
    RADIUS,
    Colours,
    by_model,
    categories,
    grid,
    legend,
    marker,
    seed_lines,
)
from dgfreq.reporting.diagnostics import INDICATORS

_ROLES = {"target": "-", "source": ":"}


def _by_target(
    table: pd.DataFrame,
    colours: Colours,
    rows: dict[str, pd.DataFrame],
    x: str,
    label: str,
    scale: float,
) -> Figure:
    """A column per target, and a row for each of `rows`, whose "value" is drawn."""
    targets = table["target"].unique()
    figure, axes = grid(len(rows), len(targets), sharex=True, sharey=True)
    for line, (name, part) in zip(axes, rows.items(), strict=True):
        line[0].set_ylabel(name)
        for panel, target in zip(line, targets, strict=True):
            for role, dash in _ROLES.items():
                own = part[(part["target"] == target) & (part["role"] == role)]
                seed_lines(panel, own, x, "value", colours, scale, dash)
    for top, bottom, target in zip(axes[0], axes[-1], targets, strict=True):
        top.set_title(f"target {target}")
        bottom.set_xlabel(label)
    dashes = (
        {"target domain": "-", "source validation": ":"} if "source" in set(table["role"]) else {}
    )
    legend(figure, table["algorithm"], colours, dashes)
    return figure


def _bands(table: pd.DataFrame, column: str, label: str) -> dict[str, pd.DataFrame]:
    table = table.assign(value=table[column])
    return {f"{b.title()}-pass {label}": table[table["band"] == b] for b in ("low", "high")}


def bands(table: pd.DataFrame, colours: Colours) -> Figure:
    return _by_target(
        table, colours, _bands(table, "accuracy", "accuracy (%)"), "radius", RADIUS, 100
    )


def variance(table: pd.DataFrame, colours: Colours) -> Figure:
    # Validation splits are smaller, which alone would lift their lines above the target's.
    table = table[table["role"] == "target"]
    return _by_target(table, colours, _bands(table, "variance", "variance"), "radius", RADIUS, 1)


def reliance(table: pd.DataFrame, colours: Colours) -> Figure:
    rows = {
        f"Follow the {part} (%)": table.assign(value=table[part]) for part in ("phase", "amplitude")
    }
    return _by_target(table, colours, rows, "weight", "Partner's share of amplitude", 100)


def hog(table: pd.DataFrame, colours: Colours) -> Figure:
    fixed = table["role"] == ""
    table = table.assign(
        **{
            key: table.get(key, pd.Series(index=table.index)).where(~fixed, "HOG")
            for key in ("algorithm", "run")
        }
    )
    table = table.assign(target=table["domain"], role="target")
    figure = variance(table, {**colours, "HOG": "#999933"})
    for panel, domain in zip(figure.axes, table["domain"].unique(), strict=False):
        panel.set_title(domain)
    return figure


def curves(table: pd.DataFrame, colours: Colours) -> Figure:
    classes = categories(sorted(table["label"].unique()))
    bands = table["band"] + " " + table["radius"].map("{:g}".format)
    figure, panels = by_model(table.assign(target=table["target"] + ", " + bands))
    for panel, own in panels:
        for label, curve in own.groupby("label"):
            panel.plot(curve["value"], curve["density"], color=classes[label], lw=0.8)
        top = own["density"].max()
        panel.set(xlabel="Feature value", ylabel="Density", yscale="log", ylim=(top / 1e4, top * 2))
        panel.yaxis.set_major_formatter("{x:g}")
    legend(figure, list(classes), classes)
    return figure


def density(table: pd.DataFrame, colours: Colours) -> Figure:
    figure, ((by_domain, by_class),) = grid(1, 2, (3.6, 3.2), sharey=True)
    domains, classes = categories(table["domain"]), table[table["by"] == "class"]
    for domain, own in table[table["by"] == "domain"].groupby("domain", sort=False):
        by_domain.plot(own["ring"], own["mean"], color=domains[domain], label=f" {domain}")
        spread = own["mean"] - own["std"], own["mean"] + own["std"]
        by_domain.fill_between(own["ring"], *spread, color=domains[domain], alpha=0.15, lw=0)
    names = categories(sorted(classes["group"].unique()))
    for name, own in classes.groupby("group"):
        mean = (own["mean"] * own["count"]).groupby(own["ring"]).sum() / own.groupby("ring")[
            "count"
        ].sum()
        by_class.plot(mean.index, mean, color=names[name], lw=0.9, label=f" {name}")
    by_domain.set(title="By domain", xlabel=FREQUENCY, ylabel="Scaled log amplitude")
    by_class.set(title="By class", xlabel=FREQUENCY)
    by_domain.legend()
    if len(set(names.values())) == len(names):
        by_class.legend(ncols=2)
    return figure


def amplitude(table: pd.DataFrame, colours: Colours) -> Figure:
    figure, axes = grid(2, 2, (0.6 * table["domain"].nunique() + 1.2, 2.0))
    units = {"amplitude": "amplitude", "radial": "cycles per image"}
    keys = {
        "p5": "whislo",
        "p25": "q1",
        "p50": "med",
        "p75": "q3",
        "p95": "whishi",
        "domain": "label",
    }
    for panel, ((mode, statistic), own) in zip(
        axes.flat, table.groupby(["mode", "statistic"]), strict=True
    ):
        panel.bxp(
            own.rename(columns=keys).to_dict("records"),
            showfliers=False,
            medianprops={"color": "#D55E00"},
        )
        panel.set_ylabel(f"{statistic.title()} ({units[mode]})")
    return figure


def _scatter(panel: Any, table: pd.DataFrame, by: str, colours: Colours) -> None:
    for name, own in table.groupby(by, sort=False):
        panel.scatter(own["x"], own["y"], 6, colours[name], marker=marker(name, colours), lw=0)
    panel.set(xticks=[], yticks=[], xlabel="t-SNE 1 (no unit)", ylabel="t-SNE 2 (no unit)")


def spectra_tsne(table: pd.DataFrame, colours: Colours) -> Figure:
    figure, ((panel,),) = grid(1, 1, (4.4, 3.6))
    _scatter(panel, table, "domain", domains := categories(table["domain"]))
    legend(figure, list(domains), domains)
    return figure


def tsne(table: pd.DataFrame, colours: Colours) -> Figure:
    (figure, panels), classes = by_model(table), categories(sorted(table["label"].unique()))
    for panel, own in panels:
        _scatter(panel, own, "label", classes)
    legend(figure, list(classes), classes)
    return figure


def corruption(table: pd.DataFrame, colours: Colours) -> Figure:
    figure, ((panel,),) = grid(1, 1, (7, 3.2))
    names = list(table["corruption"].unique())
    for label, own in table.groupby("algorithm", sort=False):
        errors = 100 * own.groupby("corruption")["error"].mean().reindex(names)
        panel.plot([*errors, errors.mean()], marker(label, colours), color=colours[label], ms=4)
    panel.set_xticks(range(len(names) + 1), [*names, "mean"], rotation=45, ha="right")
    panel.set_ylabel("Error (%)")
    legend(figure, table["algorithm"], colours)
    return figure


def indicators(table: pd.DataFrame, colours: Colours) -> Figure:
    targets = table.groupby("target", sort=False)
    figure, axes = grid(len(targets), len(INDICATORS), sharey="row")
    for line, (target, own) in zip(axes, targets, strict=True):
        line[0].set_ylabel(f"Accuracy on {target} (%)")
        for panel, (key, name) in zip(line, INDICATORS.items(), strict=True):
            for label, models in own.groupby("algorithm", sort=False):
                accuracy = 100 * models["target_accuracy"]
                panel.scatter(
                    models[key], accuracy, 16, colours[label], marker=marker(label, colours)
                )
            rho, low, high = rank_correlation(own[key], own["target_accuracy"])
            known = f"ρ = {rho:.2f} [{low:.2f}, {high:.2f}]"
            panel.set_title(f"too few models ({len(own)})" if np.isnan(low) else known)
            unit = "cycles per pixel" if "centroid" in key else "share of clean accuracy"
            panel.set_xlabel(f"{name}\n({unit})")
            panel.locator_params(axis="x", nbins=4)
    legend(figure, table["algorithm"], colours)
    return figure

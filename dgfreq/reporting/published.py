"""The papers' figures, as rows marked as quoted."""

import csv
from pathlib import Path

from dgfreq.reporting.grouping import BenchmarkRuns
from dgfreq.reporting.tables import Cell, Row, Table

# On these datasets the papers start from ImageNet weights, and elsewhere from none.
_PRETRAINED = ("PACS", "VLCS", "OfficeHome", "TerraIncognita", "DomainNet")


def add_published(table: Table, group: BenchmarkRuns) -> None:
    """Add the rows for the table's protocol, dataset and backbones."""
    if table.metric not in ("", "accuracy") or table.select_by != "accuracy":
        return
    if table.selection != ("last" if group.example.record.single_source else "training_domain"):
        return
    backbones = {
        str(settings.get("weights") or settings.get("backbone")).removesuffix(".tv_in1k")
        for settings in (entry.settings for entry in group.entries if entry.runs)
        if bool(settings.get("weights")) == (table.dataset in _PRETRAINED)
    }
    probed = any(entry.settings.get("probe_start") for entry in group.entries)
    holds = {
        "": True,
        "probed head": probed,
        "random head": not probed,
        "frozen batch norm": any(entry.settings.get("freeze_bn") for entry in group.entries),
    }
    ablated = sum(e.algorithm == "PhaMa" and not e.superseded for e in group.entries) > 1
    lines = Path(__file__).with_name("published.csv").read_text("utf-8").splitlines()
    before = len(table.rows)
    for line in csv.DictReader(lines):
        about = line["protocol"], line["dataset"], line["table"]
        matches = about == (table.protocol, table.dataset, table.kind) and holds[line["needs"]]
        if matches and line["backbone"] in backbones and (ablated or "," not in line["row"]):
            figures = zip(line["columns"].split(";"), line["figures"].split(), strict=True)
            cells = {column: Cell(float(figure)) for column, figure in figures}
            label = f"{line['row']} [quoted: {line['paper']}, {line['backbone']}]"
            if cells.keys() & set(table.columns):
                if table.kind == "accuracy" and len(cells) > 1:
                    # Also the domains that this sweep leaves out.
                    table.columns = list(dict.fromkeys([*cells, *table.columns]))
                algorithm = line["row"].split(",")[0]
                table.rows.append(Row(label, algorithm, cells, quoted=True, contest=None))
    if len(table.rows) > before:
        table.notes.append("Quoted rows are the papers' own, from full recipes and whole datasets.")

import html
import json
import re
import shutil
import subprocess
import sys
import warnings

import pandas as pd
import pytest
import timm
import torch
from helpers import ROOT, cli, lacking, open_in_browser, records, run_folders
from matplotlib.text import Text
from PIL import Image
from samples import ARCHIVES

from dgfreq import analysis
from dgfreq.analysis.catalogue import BUILT_IN
from dgfreq.reporting import dataframe, style
from dgfreq.reporting.sheet import plate_of

pytestmark = pytest.mark.slow
CONTRAST = "--plugin", ROOT / "analysis" / "my_diagnostic.py"
FLAGS = "--precision", "fp32", *CONTRAST


@pytest.fixture(scope="module")
def sweep(unpack, tmp_path_factory):
    """Three seeds on real digits. HARS, which learns from high frequencies, differs from ERM."""
    root = tmp_path_factory.mktemp("report")
    for folder in unpack("digits").glob("digits/*/[013]"):
        domain = "a $x^$ <b>" if folder.parent.name == "usps" else folder.parent.name
        (copy := root / "data" / domain / {"0": "Zero 零"}.get(folder.name, folder.name)).mkdir(
            parents=True
        )
        for path in sorted(folder.iterdir())[:50]:
            (copy / path.name).symlink_to(path)
    (root / "sweep.toml").write_text(
        """
        datasets = ["Folder"]
        algorithms = ["ERM", "CutMix", "HARS"]
        test_envs = [0]
        single_test_envs = true
        n_hparams = 1
        steps = 61
        checkpoint_freq = 30
        gradient_probe = 8
        precision = "fp32"
        hparams = { image_size = 16, backbone = "convnet32", batch_size = 8, lr = 0.0031234567890 }
        """
    )
    flags = "--data_dir", root / "data", "--output_dir", root / "sweep"
    cli("sweep", "launch", root / "sweep.toml", *flags)
    return root / "sweep"


@pytest.fixture(scope="module")
def report(sweep):
    names = [name for name in BUILT_IN if name != "corruption"]  # It has a test of its own.
    cli("analyze", "report", *names, "--input_dir", sweep, *FLAGS)
    return sweep / "analysis"


def test_every_diagnostic_gives_a_table_and_figures(report):
    for name in {*BUILT_IN, "contrast"} - {"corruption", "sensitivity", "shape_bias"}:
        assert len(pd.read_csv(report / f"{name}.csv"))
        if name != "shortcuts":
            assert (report / f"{name}.png").read_bytes().startswith(b"\x89PNG")
            assert (report / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    assert set(pd.read_csv(report / "gradients.csv")["step"]) == {0, 30, 60}
    assert set(pd.read_csv(report / "change_rate.csv")["ring"]) == set(range(1, 8))
    assert set(pd.read_csv(report / "hog.csv")["algorithm"]) == {"HOG", "ERM", "CutMix", "HARS"}
    assert "Zero 零" in set(pd.read_csv(report / "confusion.csv")["label"])


def test_the_report_opens_with_the_difference_that_is_there(report):
    if not (ARCHIVES / "digits.tar.gz").exists():
        pytest.skip("the stand-in digits are enlarged from 8 px, and so lack high frequencies")
    page = (report / "index.html").read_text()
    best, *others = re.findall(
        "<li>(.*)</li>", page.partition('id="findings"')[2].split("</ul>")[0]
    )
    cells = dataframe(report.parent, rules=["usual"]).dropna(subset="mean")
    winner = cells.loc[cells["mean"].idxmax()]
    assert f"{winner['row']} scores best: {winner['mean']:.1f}%" in best
    assert any("HARS" in line and "is clear" in line for line in others)


def test_each_number_of_a_finding_is_in_the_panel_that_it_leads_to(sweep, report):
    page = (report / "index.html").read_text()
    compared = pd.read_csv(report / "comparisons.csv")
    measures = list(compared["measure"].unique())
    links = re.findall(r'<li>(.*?)\. .*?(\d+\.\d+).* href="#comparisons-1-(\d+)"', page)
    assert len(links) >= len(measures) == 10
    for name, number, panel in links:
        assert f'id="comparisons-1-{panel}" alt="{name}"' in page
        values = compared.loc[compared["measure"] == name, "value"]
        assert number in {f"{value:.{len(number.split('.')[1])}f}" for value in values}
    # One quantity for each name.
    columns = dataframe(sweep, rules=["usual"], diagnostics=True).set_index(["column", "row"])
    for row in compared.query("measure == 'Phase reliance'").itertuples():
        assert row.value == pytest.approx(100 * columns["mean"][row.measure, row.algorithm])
    assert all(f"<dt>{term}" in page for term in ("Octave", "Critical band", "Frequency, cycles"))


def test_a_report_has_few_diagnostics_unless_all_are_asked_for(sweep, call, tmp_path):
    pytest.importorskip("imagecorruptions")
    flags = "--input_dir", run_folders(sweep)[0], "--output_dir", tmp_path, "--max_images", 20
    call("analyze", "report", *flags, *CONTRAST)
    few = {path.stem for path in tmp_path.glob("*.csv")} - {"comparisons", "correlations"}
    assert few == {"bands", "reliance", "indicators", "contrast"}
    call("analyze", "report", "--all", *flags[:-1], 3)
    assert (tmp_path / "gradcam.pdf").exists()
    errors = pd.read_csv(tmp_path / "corruption.csv")
    assert len(errors.drop_duplicates(["corruption", "severity"])) == len(errors) == 75
    assert "ImageNet-C" not in (tmp_path / "index.html").read_text()


def test_shared_passes_give_what_each_function_gives_alone(sweep, report):
    bench = next(analysis.benches(sweep))
    calls = []
    bench.model.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0])))
    for images in bench.domains():
        calls.clear()
        bands = analysis.band_accuracy(bench.model, images, images.labels)
        variance = analysis.band_variance(bench.model, images, images.labels)
        assert sum(calls) == 8 * len(images)
        plain = bench.model, images[:], images.labels
        pd.testing.assert_frame_equal(bands, analysis.band_accuracy(*plain))
        pd.testing.assert_frame_equal(variance, analysis.band_variance(*plain), atol=1e-4)


def test_it_uses_each_runs_own_held_out_images_and_selected_checkpoint(report, sweep):
    clean = pd.read_csv(report / "reliance.csv").query("weight == 0")
    for folder in run_folders(sweep):
        rows = clean[clean["run"] == folder.name]
        best = max(records(folder), key=lambda record: record["val_acc"])
        expected = [best["env0_in_acc"], *(best[f"env{i}_out_acc"] for i in (1, 2))]
        assert rows["phase"].tolist() == pytest.approx(expected)
    assert "Phase reliance" in cli("leaderboard", "--input_dir", sweep, "--diagnostics").stdout


# Shows the page in frames of two widths, and writes what it finds there into the outer one.
INSPECT = """<head></head><body><pre></pre><script>
const found = {};
for (const width of [390, 1280]) {
  const frame = Object.assign(document.createElement("iframe"), {width, srcdoc: PAGE});
  frame.onload = () => {
    const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
    all("details").forEach(folded => folded.open = true);
    const scrolled = all("section .scroll").filter(view => view.scrollWidth > view.clientWidth);
    scrolled.forEach(view => view.scrollLeft = 1000);
    found[width] = {
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      scrolled: scrolled.length,
      names: all(".results tbody th").every(name => name.getBoundingClientRect().left >= 0),
      height: page.documentElement.scrollHeight,
      narrowest: Math.min(...all(".panels img").map(image => image.naturalWidth && image.width)),
      dead: all("a[href^='#']").map(link => link.getAttribute("href").slice(1))
        .filter(name => !page.getElementById(decodeURIComponent(name))),
      files: all("figure").map(figure => [figure.querySelectorAll("img").length,
        [...figure.querySelectorAll("a[download]")].map(link => link.getAttribute("href"))]),
    };
    document.querySelector("pre").textContent = JSON.stringify(found);
  };
  document.body.append(frame);
}
</script></body>"""


@pytest.mark.parametrize("kind", ["report", "leaderboard"])
def test_links_downloads_and_overflow_in_a_browser(report, tmp_path, kind):
    page = (report / "index.html").read_text()
    if kind == "leaderboard":
        page = cli("leaderboard", "--input_dir", report.parent, "--format", "html").stdout
    assert "a $x^$ &lt;b&gt;" in page
    outer = INSPECT.replace("PAGE", json.dumps(page).replace("<", "\\u003c"))
    (tmp_path / "outer.html").write_text(outer)
    text = re.search("<pre>(.*?)</pre>", open_in_browser(tmp_path / "outer.html"))[1]
    found = json.loads(html.unescape(text))
    for view in (found["390"], found["1280"]):
        assert (view["overflow"], view["dead"], view["names"]) == (0, [], True)
        assert view["narrowest"] >= 270  # Its text then has 11 px.
    assert found["390"]["scrolled"] and not found["1280"]["scrolled"]
    assert found["390"]["height"] < 22000
    for images, links in found["1280"]["files"]:
        assert any("csv" in link[:20] + link[-4:] for link in links)
        assert bool(images) == any("pdf" in link[:20] + link[-4:] for link in links)
        assert all(link.startswith("data:") or (report / link).is_file() for link in links)


def test_a_cell_leads_to_its_runs_with_all_their_settings(report):
    page = (report / "index.html").read_text()
    name = re.search(r'HARS</th><td[^>]*><a href="#(runs[^"]+)"', page)[1]
    card = page.partition(f'id="{name}"')[2].partition("</aside>")[0]
    folders = [
        f.name for f in run_folders(report.parent) if records(f)[0]["args"]["algorithm"] == "HARS"
    ]
    assert len(folders) == 3 and all(folder in card for folder in folders)
    assert "hars_cutoff = " in card and "lr = 0.00312<" in card


def test_every_cell_leads_to_the_number_that_was_clicked(report):
    flags = "--input_dir", report.parent, "--format", "html", "--diagnostics"
    page = cli("leaderboard", *flags).stdout
    links = re.findall(r'<a href="#(runs-\d+)">([\d.]+)', page)
    assert sum(float(number) < 2 for _, number in links) >= 12  # The indicators.
    for name, number in links:
        card = page.partition(f'id="{name}"')[2].partition("</aside>")[0]
        seeds = [float(value) for value in re.findall(r"([\d.]+) \(seed", card)]
        assert sum(seeds) / 3 == pytest.approx(float(number), abs=10 ** -len(number.split(".")[1]))


def drawn_texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def test_figures_say_what_they_draw(report):
    bands = pd.read_csv(report / "bands.csv")
    sheet = analysis.figure("bands", bands)
    levels = [line.get_ydata()[0] for line in sheet.axes[0].lines if line.get_linestyle() != "-"]
    target = bands.query("role == 'target'")
    expected = [*target.groupby("algorithm")["clean_accuracy"].mean(), target["chance"].mean()]
    assert sorted(levels) == pytest.approx(sorted(100 * level for level in expected))
    assert any("Shading" in note for note in sheet.notes)
    assert not any(
        "Shading" in note for note in analysis.figure("bands", bands.query("trial == 0")).notes
    )

    heat = pd.read_csv(report / "heatmap.csv")
    rise = 100 * heat.groupby(["algorithm", "u", "v"])["rise"].mean().abs().max()
    assert analysis.figure("heatmap", heat).axes[0].collections[0].get_clim() == pytest.approx(
        (-rise, rise)
    )
    assert "L2 norm of 2.46 at 16 px" in (report / "index.html").read_text()
    assert "needs 5 models" in analysis.figure(
        "indicators", pd.read_csv(report / "indicators.csv")[:2]
    )


def test_class_names_are_drawn_as_they_were_written(report):
    sheet = analysis.figure("confusion", pd.read_csv(report / "confusion.csv"))
    assert "Zero 零" in drawn_texts(sheet)
    if style.give_fonts(sheet):
        assert "No installed font has the letters 零" in plate_of(sheet).notes[-1]
        lacking("fonts", "needs a font with Chinese letters")
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # matplotlib warns of each box that it draws.
        sheet.savefig(report / "names.png")


def test_ten_algorithms_have_ten_colours_and_markers(report):
    one = pd.read_csv(report / "reliance.csv").query("algorithm == 'ERM'")
    sheet = analysis.figure("reliance", pd.concat(one.assign(algorithm=f"M{n}") for n in range(10)))
    assert len({key.colour for key in sheet.keys}) == len({key.marker for key in sheet.keys}) == 10
    assert not sheet.axes[0].collections


def test_any_model_on_any_folder(sweep, report, tmp_path):
    run, data = run_folders(sweep)[0], sweep.parent / "data"
    flags = "reliance", "confusion", "--precision", "fp32", "--data_dir", data, "--max_images", 0
    cli("analyze", *flags, "--model", run, "--output_dir", tmp_path / "own")
    clean = pd.read_csv(tmp_path / "own" / "reliance.csv").query("weight == 0").set_index("domain")
    scores = cli("evaluate", run, "--data_dir", data, "--format", "json", "--precision", "fp32")
    domains = json.loads(scores.stdout)["domains"]
    assert clean["phase"].to_dict() == pytest.approx({k: v["accuracy"] for k, v in domains.items()})

    # A transformer that knows other classes.
    other = timm.create_model("test_vit", img_size=32, num_classes=5)
    torch.nn.init.normal_(other.head.weight)
    arguments = {"model_args": {"img_size": 32}, "safe_serialization": True}
    timm.models._hub.save_for_hf(other, tmp_path / "vit", **arguments)
    flags = (
        "bands",
        "suppression",
        "gradcam",
        "confusion",
        "--data_dir",
        data / "mnist",
        "--model",
        run,
        tmp_path / "vit",
    )
    done = cli("analyze", *flags, "--output_dir", tmp_path / "both", status=1)
    assert "confusion: it needs" in done.stderr and "its own clean predictions" in done.stdout
    bands = pd.read_csv(tmp_path / "both" / "bands.csv")
    assert set(bands["algorithm"]) == {run.name, "vit"} and set(bands["clean_accuracy"]) == {1}
    assert set(bands["labels"]) == {"own predictions"} and bands["radius"].nunique() == 6


def test_shape_bias_decides_by_the_mean_probability_of_each_category(
    photos, call, tmp_path, monkeypatch
):
    """The model gives every image the same logits: most to one cat, and most in all to dogs."""
    model = timm.create_model("test_resnet", num_classes=1000)
    with torch.no_grad():
        model.fc.weight.zero_(), model.fc.bias.zero_()
        model.fc.bias[281], model.fc.bias[152:269], model.fc.bias[385:387] = 5, 3, 4
    timm.models._hub.save_for_hf(model, tmp_path / "model", safe_serialization=True)
    names = "elephant1-cat1 elephant2-dog1 elephant3-elephant1 cat1-elephant2 dog1-cat3".split()
    for name, photo in zip(names, photos, strict=False):
        (folder := tmp_path / "stimuli" / name.split("-")[0][:-1]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(photo).save(folder / f"{name}.png")
    monkeypatch.chdir(tmp_path)
    flags = "shape_bias", "--model", "model", "--data_dir", "stimuli"
    assert "names the shape on 66.7%" in call("analyze", *flags)
    columns = ["shape_hits", "texture_hits", "images"]
    table = tmp_path / "analysis_output" / "shape_bias.csv"
    assert pd.read_csv(table)[columns].values.tolist() == [[2, 1, 4]]
    (tmp_path / "map.toml").write_text('cat = "tabby"\ndog = [152]\nelephant = [385, 386]')
    call("analyze", *flags, "--class_map", "map.toml")
    assert pd.read_csv(table)[columns].values.tolist() == [[1, 2, 4]]


def test_a_plugins_fault_costs_only_its_own_diagnostic(sweep, tmp_path):
    (plugin := tmp_path / "broken.py").write_text(
        "from dgfreq.analysis import Diagnostic\n"
        "from dgfreq.registry import DIAGNOSTICS\n"
        "@DIAGNOSTICS.register\n"
        "class Broken(Diagnostic):\n"
        "    NAME = 'broken'\n"
        "    def measure(self, bench):\n"
        "        return {}['planted']\n"
    )
    flags = "--input_dir", run_folders(sweep)[0], "--plugin", plugin, "--output_dir", tmp_path
    assert "KeyError('planted')" in cli("analyze", "broken", "bands", *flags, status=1).stderr
    assert (tmp_path / "bands.pdf").exists()


def test_results_are_cached_by_settings(report, sweep, call):
    flags = ("analyze", "bands", "--input_dir", sweep, "--precision", "fp32")
    assert "0 results to compute" in call(*flags)
    assert "9 results to compute" in call(*flags, "--radii", 3)


def test_what_is_missing_is_named_and_the_rest_is_written(sweep, call, tmp_path, unpack):
    copy = shutil.copytree(sweep, tmp_path / "copy", ignore=shutil.ignore_patterns("analysis"))
    first, second, *others = run_folders(copy)
    for folder in others:
        shutil.rmtree(folder)
    (first / "selected.pt").unlink()
    (second / "selected.pt").write_bytes(b"junk")
    cli("analyze", "report", "gradients", "--input_dir", copy, "--max_images", 20, status=1)
    page = (copy / "analysis" / "index.html").read_text()
    # The runs have stored their predictions, so this needs neither checkpoint nor data.
    call("analyze", "confusion", "--input_dir", copy, "--data_dir", tmp_path / "gone")
    counts = pd.read_csv(copy / "analysis" / "confusion.csv").query("run == @first.name")
    right = counts.query("label == predicted")["count"].sum() / counts["count"].sum()
    assert right == pytest.approx(max(records(first), key=lambda r: r["val_acc"])["env0_in_acc"])
    assert all(
        words in page
        for words in (
            f"no checkpoint {first}",
            f"{second}/selected.pt is damaged",
            "Gradient spectra",
        )
    )
    for data_dir, message in (
        (tmp_path / "gone", "is not a folder"),
        (unpack("digits") / "digits", "other Folder images"),
    ):
        assert (
            message
            in cli(
                "analyze", "report", "--input_dir", copy, "--data_dir", data_dir, status=1
            ).stderr
        )
        assert "training-domain validation" in (copy / "analysis" / "index.html").read_text()


def test_dataset_diagnostics_need_no_checkpoint(tmp_path):
    cli(
        *"analyze density hog --dataset MiniDigits --max_images 40 --output_dir".split(),
        tmp_path,
    )
    assert pd.read_csv(tmp_path / "density.csv").query("by == 'domain'").shape[0] == 4 * 20
    assert (
        "needs checkpoints"
        in cli(
            "analyze", "bands", "--dataset", "MiniDigits", "--output_dir", tmp_path, status=1
        ).stderr
    )


SCRIPTS = sorted(set((ROOT / "analysis").glob("*.py")) - {CONTRAST[1]})


def test_the_example_scripts(sweep, tmp_path):
    # In one process, which spares four imports of torch. The script that forks comes first.
    scripts = sorted(SCRIPTS, key=lambda script: "analyze(" not in script.read_text())
    code = f"import runpy\nfor script in {list(map(str, scripts))}: runpy.run_path(script)"
    subprocess.run([sys.executable, "-c", code, sweep, tmp_path], check=True)
    assert {script.stem for script in scripts} <= {path.stem for path in tmp_path.glob("*.pdf")}

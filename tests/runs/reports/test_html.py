import base64
import html
import json
import re

import pytest

from mpt.runs import events
from mpt.runs.reports.write import write_reports
from tests.support.chromium import CHROMIUM, DARK, open_page
from tests.support.scripted_run import SCALER, ScriptedRun, falling

HOSTILE = "</script><script>document.title='run'</script><!--"
PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)

# Runs inside the report: narrows it to a phone, drags across the first plot, and says what it saw.
PROBE = """<script>
addEventListener("load", () => setTimeout(() => {
  const chart = charts[0], box = chart.over.getBoundingClientRect();
  const mouse = (type, x) => chart.over.dispatchEvent(new MouseEvent(type, {
    bubbles: true, clientX: box.left + x * box.width, clientY: box.top + 20, movementX: 1}));
  mouse("mousemove", 0.25); mouse("mousedown", 0.25); mouse("mousemove", 0.5); mouse("mouseup", 0.5);
  const painted = ({ctx}) => ctx.getImageData(0, 0, ctx.canvas.width, ctx.canvas.height).data.some(Boolean);
  const ruler = Object.assign(document.createElement("canvas").getContext("2d"), {font: "11px sans-serif"});
  const clipped = charts.flatMap(({axes: [, y]}) =>
    y._values.filter((label) => ruler.measureText(label).width + y.gap > y._size));
  setTimeout(() => document.body.dataset.seen = JSON.stringify({
    title: document.title, heading: document.querySelector("h1").firstChild.textContent.trim(), errors,
    plots: [...document.querySelectorAll("h3")].map((h) => h.textContent), painted: charts.every(painted),
    zoom: [chart.scales.x.min, chart.scales.x.max], clipped,
    background: getComputedStyle(document.body).backgroundColor,
    width: document.body.scrollWidth, image: document.querySelector("img").naturalWidth,
  }), 100);
}, 100));
</script>"""
PHONE = """<head><script>const errors = []; addEventListener("error", (e) => errors.push(e.message))</script>
<style>html { width: 360px }</style>"""


def plotted(page):
    plots = json.loads(re.search(r'id="plots">(.*?)</script>', page, re.DOTALL)[1])
    return {plot["title"]: plot["curves"] for group in plots.values() for plot in group}


def preview(scripted, files):
    folder = scripted.folder.previews(scripted.step)
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    names = [str((folder / name).relative_to(scripted.folder.path)) for name in files]
    scripted.emit(events.Previewed(step=scripted.step, files=names))


def page_of(scripted):
    write_reports(scripted.folder)
    return scripted.folder.report_html.read_text()


def test_a_long_run_is_thinned_and_keeps_every_spike(tmp_path):
    spikes = set(range(777, 50_000, 1013))
    scripted = ScriptedRun(tmp_path).start(50_000)
    page = page_of(
        scripted.train(50_000, lambda step: 50.0 if step in spikes else falling(step), flush=500).end()
    )
    raw = plotted(page)["Loss by step"][0]
    assert len(raw["x"]) < 5000
    assert {x for x, y in zip(raw["x"], raw["y"], strict=True) if y == 50} == spikes


def test_the_page_needs_no_network_and_carries_the_plot_librarys_licence(scripted):
    page = page_of(scripted.start().train(100).end())
    assert not re.search(r"""\b(src|href)=["']|url\(|@import""", page)
    assert "The MIT License" in page and "Leon Sorokin" in page


def test_previews_go_inside_the_page_while_they_fit(scripted, tmp_path):
    (tmp_path / "outside.txt").write_text("not of this run")
    scripted.start().train(50)
    preview(scripted, {"huge.png": bytes(3_000_000)})
    scripted.train(100)
    preview(scripted, {"sample.txt": b"to be <b>or not", "dot.png": PIXEL})
    page = page_of(scripted.emit(events.Previewed(step=100, files=["../outside.txt", "deleted.png"])).end())
    assert "to be &lt;b&gt;or not" in page and base64.b64encode(PIXEL).decode() in page
    assert "huge.png (in the run folder)" in page and len(page) < 2_000_000
    assert "not of this run" not in page


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
@pytest.mark.parametrize(("flags", "dark"), [([], False), ([DARK], True)], ids=["light", "dark"])
def test_in_chromium_the_plots_draw_zoom_and_fit_a_phone(tmp_path, flags, dark):
    scripted = ScriptedRun(tmp_path / "run", name=HOSTILE).start(1000)
    scripted.train(1000, scale=lambda step: 32.0 ** (step // 200), skipped={400}, scaler=SCALER, anchor=3)
    scripted.emit(
        events.Steps(step=[1001], seconds=[101], loss=[1], lr=[0], grad_norm=[0], scalars={HOSTILE: [1]})
    )
    module = events.ModuleRange(module=HOSTILE, activation_max=3e4, gradient_max=0.0, flushed=0.2)
    scripted.validate(1.0).emit(events.RangeSampled(step=1, rank=0, scale=1, modules=[module]))
    preview(scripted, {"dot.png": PIXEL, "words.txt": HOSTILE.encode()})
    page = page_of(scripted.end("failed", 1, message=HOSTILE, traceback=HOSTILE))
    probed = tmp_path / "probed.html"
    probed.write_text(page.replace("<head>", PHONE, 1).replace("</body>", PROBE + "</body>"))

    seen = json.loads(
        html.unescape(re.search('data-seen="(.*?)"', open_page(probed, "--dump-dom", *flags))[1])
    )
    assert (seen["title"], seen["heading"], seen["errors"]) == (f"{HOSTILE} · mpt", HOSTILE, [])
    wanted = {
        "Loss by step",
        "Loss by training time",
        "Learning rate",
        "Gradient norm",
        "Loss scale",
        "Anchor",
    }
    assert set(seen["plots"]) >= wanted | {HOSTILE, "Rank 1: cpu, fp32", "Share of the samples"}
    assert seen["painted"] and seen["image"] == 1 and seen["width"] == 360
    assert seen["clipped"] == []
    assert seen["zoom"] == pytest.approx([250, 500], abs=15)
    assert (int(re.search(r"\d+", seen["background"])[0]) < 128) == dark

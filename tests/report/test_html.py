"""`index.html`, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from neuri.formats.dot import draw
from neuri.report.known_bugs import KnownBug
from tests.helpers import case_of, findings, plant

FUZZ = ("fuzz", "mgen.include=[Neg,Tanh,Sin]", "mgen.dtype_choices=[f32]", "fuzz.seed=0")
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
# It uses the page as a reader would, and leaves what it saw in the page.
READER = """<script>
(async () => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const shown = () => all(".finding").filter((f) => f.checkVisibility())
    .map((f) => f.dataset.symptom);
  const choose = (id, value) => {
    const control = document.getElementById(id);
    control.value = value;
    control.dispatchEvent(new Event("input", { bubbles: true }));
    return shown();
  };
  const seen = { order: shown(), copied: [] };
  seen.crashes = choose("symptom", "crash");
  choose("symptom", "");
  seen.searched = choose("words", "OWNED tanh");
  choose("words", "");
  navigator.clipboard.writeText = async (text) => seen.copied.push(text);
  all("#known button").forEach((button) => button.click());
  seen.boxes = all("#new .finding:first-child .node")
    .map((box) => [box.textContent, box.getBBox().width]);
  seen.lines = all(".chart polyline").map((line) => line.getBBox().width);
  seen.message = document.querySelector("#known .message").textContent;
  seen.coverage = document.querySelector("#coverage").textContent;
  seen.loaded = performance.getEntriesByType("resource").map((entry) => entry.name);
  seen.title = document.title;
  document.body.textContent = JSON.stringify(seen);
})();
</script>"""


def in_browser(page):
    Path("read.html").write_text(Path(page).read_text().replace("</body>", READER + "</body>"))
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += [
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    flags += [f"--user-data-dir={Path('profile').absolute()}"] + ["--no-sandbox"] * (
        not os.geteuid()
    )
    command = [BROWSER, *flags, "--dump-dom", Path("read.html").absolute().as_uri()]
    output = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", output, re.S)[1]))


@pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
def test_page_ranks_filters_copies_and_keeps_text_as_text(cli, monkeypatch):
    for fault in ("hostile", "exception", "abort", "wrong"):
        plant(monkeypatch, fault)
        # In one folder, the four symptoms of the same nodes would be one finding.
        cli(*FUZZ, "fuzz.max_tests=20", f"fuzz.root={fault}")
        shutil.copytree(fault, "fuzz_report", dirs_exist_ok=True)
    (hostile,) = [finding for finding in findings() if "owned" in finding["summary"]]
    KnownBug("onnxruntime", hostile["signature"]).save(Path("patches/hostile.yaml"))
    Path("fuzz_report/index.html").unlink()
    assert cli("report").code == 0

    seen, folder = in_browser("fuzz_report/index.html"), Path("fuzz_report/findings", hostile["id"])
    assert seen["order"] == ["mismatch", "crash", "error", "error"]
    assert (seen["crashes"], seen["searched"]) == (["crash"], ["error"])
    assert seen["copied"] == [(folder / name).read_text() for name in ("issue.md", "repro.py")]
    assert [(text[:3], width > 20) for text, width in seen["boxes"]] == [
        ("Tan", True),
        ("Neg", True),
    ]
    assert len(seen["lines"]) == 2 and min(seen["lines"]) > 300
    assert (seen["message"], seen["loaded"]) == (hostile["summary"], [])
    assert "3 of 3" in seen["coverage"] and "3 bugs" in seen["title"]


def test_text_stays_text_in_the_markdown_and_the_script(cli, monkeypatch):
    from markdown_it import MarkdownIt

    plant(monkeypatch, "hostile")
    cli(*FUZZ, "fuzz.max_tests=20")
    (finding,) = findings()
    text = Path("fuzz_report/findings", finding["id"], "issue.md").read_text()
    rendered = MarkdownIt().render(text)
    outside_code = re.sub(r"<code.*?</code>", "", rendered, flags=re.S)
    assert not re.search("owned|@all|second line", outside_code)
    assert (rendered.count("<h1>"), rendered.count("<h2>")) == (1, 3)
    assert finding["script"] == "reproduces"


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_text_stays_text_in_the_drawn_graph():
    name = '<b>&amp; \\N "'
    graph = case_of("(float[2] x) => (float[2] y) { y = Neg(x) }", x=[1, 2]).graph
    types = {name: graph.types["x"], "y": graph.types["y"]}
    graph = type(graph)((name,), {}, (graph.nodes[0]._replace(inputs=(name,)),), ("y",), types)
    texts = re.findall(r"<text[^>]*>(.*?)</text>", draw(graph, "svg")[1].decode())
    assert f"{name}: f32[2]" in map(html.unescape, texts)

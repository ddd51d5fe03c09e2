"""How long `report` takes on thousands of findings, and how its page then does in Chromium.

    python benchmarks/large_report.py REPORT

The report's own findings are copied under new names until there are enough.
"""

import argparse
import re
import shutil
import subprocess
import tempfile
import time
from itertools import cycle
from pathlib import Path

from benchmarks._running import command
from neuri.report.atomic_dir import finding_folders
from neuri.report.summary import SUMMARY

_READER = """<script>
const timed = (act) => {
  const began = performance.now();
  act();
  document.body.offsetHeight;
  return Math.round(performance.now() - began);
};
const search = (text) => timed(() => {
  words.value = text;
  words.dispatchEvent(new Event("input", { bubbles: true }));
});
const ready = Math.round(performance.now()) + timed(() => {});
const times = [search("matmul"), search(""), timed(() => findings.at(-1).open = true)];
document.body.textContent =
  `MS ready ${ready}, search ${times[0]}, clear ${times[1]}, unfold ${times[2]}`;
</script>"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--findings", type=int, default=2000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root, originals = Path(scratch, "report"), cycle(finding_folders(arguments.report))
        for number, folder in zip(range(arguments.findings), originals, strict=False):
            copy = root / "findings" / f"{folder.name}-{number}"
            shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("examples"))
        shutil.copy(arguments.report / SUMMARY, root)
        began = time.monotonic()
        subprocess.run(command("report", f"fuzz.root={root}"), check=True, capture_output=True)
        page = root / "index.html"
        seconds, size = time.monotonic() - began, page.stat().st_size / 1e6
        print(f"report: {seconds:.1f} s; the page has {size:.0f} MB")
        page.write_text(page.read_text().replace("</body>", f"{_READER}</body>"))
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={scratch}/profile"]
        shown = subprocess.run(
            ["chromium", *flags, "--dump-dom", page.as_uri()], capture_output=True
        )
        print("Chromium, in ms:", *re.findall(r"MS (ready [^<]*)", shown.stdout.decode()))


if __name__ == "__main__":
    main()

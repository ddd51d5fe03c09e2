"""Filling the page's templates. They escape all text, since models and compilers supply it."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from neuri.abstract.graph import InvalidGraph
from neuri.errors import UsageError
from neuri.formats.storage.case_dir import GRAPH
from neuri.formats.storage.graph_json import load_graph
from neuri.oracles.verdict import Verdict
from neuri.report.finding import ISSUE, SCRIPT, Finding, ranked
from neuri.report.html import charts
from neuri.report.html.graph_layout import lay_out
from neuri.report.overview import overview
from neuri.report.recheck import stored_statuses
from neuri.report.summary import Summary, clock
from neuri.triage.grade import HEADINGS, Grade
from neuri.util.atomic_write import write_atomic
from neuri.util.safe_read import safe_join

INDEX = "index.html"
# A longer text is linked to and not shown.
_LONGEST_TEXT = 100_000
# So many findings start unfolded.
_UNFOLDED = 3
# With more findings than this in a section, each back end's list starts folded.
_MOST_IN_VIEW = 30


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("neuri.report.html", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": "{:,.0f}".format, "clock": clock}
    environment.tests["web_link"] = lambda text: bool(re.fullmatch(r"https?://\S+", text))
    return environment


def _text(path: Path) -> str | None:
    """Read a text to show, unless it is long or a link, which could lead out of the folder."""
    if path.is_symlink() or not path.is_file() or path.stat().st_size > _LONGEST_TEXT:
        return None
    return path.read_text("utf-8", "replace")


class Page:
    """Writes `index.html`. It keeps each finding's picture and texts from one write to the next."""

    def __init__(self, root: Path) -> None:
        self.path = root / INDEX
        self._root = root
        self._fixed_parts: dict[tuple[str, bool, bool], Markup] = {}

    def _fixed_part(self, name: str, finding: Finding) -> Markup:
        key = name, finding.finished, bool(finding.regression)
        folder = self._root / "findings" / name
        if key not in self._fixed_parts:
            try:
                picture = lay_out(load_graph(safe_join(folder, GRAPH)))
            except (UsageError, InvalidGraph):
                picture = None
            texts = {"script": _text(folder / SCRIPT), "issue": _text(folder / ISSUE)}
            files = [file for file in (SCRIPT, ISSUE, GRAPH) if (folder / file).exists()]
            template = _templates().get_template("evidence.html")
            html = template.render(name=name, picture=picture, files=files, **texts)
            self._fixed_parts[key] = Markup(html)
        return self._fixed_parts[key]

    def write(self, summary: Summary, findings: Mapping[str, Finding]) -> None:
        statuses = stored_statuses(self._root)
        builds = {(finding.backend, finding.version) for finding in findings.values()}
        build_counts = Counter(backend for backend, _ in builds)
        rows: list[dict[str, Any]] = [
            {
                **finding.to_json(),
                "name": name,
                "regression": finding.regression and finding.baseline,
                "has_several_builds": build_counts[finding.backend] > 1,
                "symptoms": finding.symptoms,
                "grade": finding.graded,
                "operators": sorted({op for each in finding.causes or () for op in each.operators}),
                "status": statuses.get(name),
                "evidence": self._fixed_part(name, finding),
            }
            for name, finding in ranked(findings)
        ]
        bugs = [row for row in rows if row["grade"] is Grade.BUG]
        html = (
            _templates()
            .get_template("page.html")
            .render(
                title=self._root.resolve().name,
                builds=sorted(map(" ".join, builds)),
                summary=summary,
                verdicts=[(verdict, summary.verdicts[verdict]) for verdict in Verdict],
                rows=rows,
                new=[row for row in bugs if not row["known"]],
                known=[row for row in bugs if row["known"]],
                headings=HEADINGS,
                unfolded=_UNFOLDED,
                most_in_view=_MOST_IN_VIEW,
                backends=overview(summary, findings.values()),
                charts=charts.over_time(summary, findings),
                unseen=sorted(summary.offered - summary.ops.keys()),
            )
        )
        write_atomic(self.path, html.encode(errors="replace"))

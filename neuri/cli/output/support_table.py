"""What `dtype_test` prints."""

from collections import Counter, defaultdict

from rich import box
from rich.table import Table
from rich.text import Text

from neuri.abstract.dtypes import DType
from neuri.cli.output.console import console, plural, say, shorten
from neuri.fuzzer.dtype_survey import Survey
from neuri.support.cache import RowStatus

_CELLS = {
    RowStatus.SUPPORTED: Text("ok", "green"),
    RowStatus.PARTIAL: Text("part", "yellow"),
    RowStatus.UNSUPPORTED: Text("no", "dim"),
    RowStatus.BUG: Text("BUG", "bold red"),
    RowStatus.UNTESTED: Text("?"),
}


def print_survey(survey: Survey) -> None:
    by_op: dict[str, dict[str, RowStatus]] = defaultdict(dict)
    for row in survey.rows:
        by_op[row.op][row.dtype] = row.status
    dtypes = [dtype for dtype in DType if any(dtype in row for row in by_op.values())]
    table = Table("operator", *[dtype.short for dtype in dtypes], box=box.SIMPLE_HEAD, padding=0)
    for op, statuses in by_op.items():
        table.add_row(f"{op} ", *[_CELLS[statuses[d]] if d in statuses else "" for d in dtypes])
    for column in table.columns[1:]:
        column.min_width = 4
    console().print(table)
    say("ok: supported; part: at some ranks; no: unsupported; BUG: a finding; blank: not valid\n")

    reasons: dict[tuple[str, str], list[str]] = defaultdict(list)
    for gap in survey.gaps:
        reasons[gap.op, gap.reason].append(gap.usage.describe())
    for row in survey.rows:
        usages = [gap.usage for gap in survey.gaps if gap.op == row.op]
        if not any(usage.dtype in (None, row.dtype) for usage in usages):
            for reason in row.reasons[:1]:
                reasons[row.op, reason].append(row.dtype.short)
    say("Gaps:" if reasons else "No gaps.")
    for (op, reason), uses in sorted(reasons.items()):
        say(f"  {op} ({'; '.join(sorted(uses))}): {shorten(reason, 170)}")

    if folders := sorted({folder for row in survey.rows for folder in row.findings}):
        say(f"\n{plural(len(folders), 'finding')}, which model_exec replays:")
        for folder in folders:
            say(f"  {folder}")
    counts = Counter(row.status for row in survey.rows)
    say(
        f"\n{len(survey.rows)} pairs: "
        + ", ".join(f"{counts[name]} {name}" for name in _CELLS if counts[name])
    )
    source = "Read from" if survey.from_cache else "Cached in"
    say(f"{source} {survey.cache_path}; delete it to probe again.")

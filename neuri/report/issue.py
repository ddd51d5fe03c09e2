"""`issue.md`: a finding as a report to paste into a compiler's tracker."""

import re
from collections.abc import Mapping
from typing import Any

# Trackers cut a report off at about 65,000 characters.
_LONGEST_SCRIPT, _LONGEST_OUTPUT = 45_000, 6_000


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _printable(text: str) -> str:
    return re.sub(r"\x1b\[[\d;]*\w|[\x00-\x08\x0b-\x1f\x7f]", "", text)


def _block(text: str, language: str = "text") -> str:
    fence = "`" * max(3, _longest_ticks(text) + 1)
    return f"{fence}{language}\n{_printable(text).rstrip()}\n{fence}"


def _code(text: object) -> str:
    line = " ".join(_printable(str(text)).split())
    ticks = "`" * (_longest_ticks(line) + 1)
    return f"{ticks} {line} {ticks}" if "`" in line else f"`{line}`"


def _plain(text: str) -> str:
    """So that it is not taken for markup, a mention or a link."""
    line = " ".join(_printable(text).split())
    return line if re.fullmatch(r"[A-Za-z\d ,+:-]*", line) else _code(line)


def _abridged(text: str) -> str:
    half = _LONGEST_OUTPUT // 2
    return text if len(text) <= _LONGEST_OUTPUT else f"{text[:half]}\n...\n{text[-half:]}"


def _cause(finding: Mapping[str, Any]) -> list[str]:
    culprit, levels, lines = finding["culprit"], finding["levels"], []
    if finding["passes"]:
        lines.append(f"- Culprit: {_code(culprit)}. With that switched off, the result is right.")
    elif culprit.startswith("no optimisation"):
        stage = culprit.partition(": ")[2]
        where = f", in the {stage}" * bool(stage)
        lines.append(f"- Culprit: the fault is there with no optimisation at all{where}.")
    elif culprit:
        lines.append(f"- Culprit: {_plain(culprit)}.")
    for heading, passing in (("pass", True), ("fail", False)):
        names = [_code(name) for name, verdict in levels.items() if (verdict == "pass") is passing]
        if levels:
            lines.append(
                f"- Levels that {heading}: {', '.join(names)}." if names else "- No level passes."
            )
    config = finding["backend_config"]
    if config["format"] != "onnx" and not finding["backend"].endswith("_eager"):
        lines.append("- With no compiler, in eager mode, the result is right.")
    failures, runs = finding["reproduced"]["failures"], finding["reproduced"]["runs"]
    if runs:
        flaky = " It is flaky." * finding["flaky"]
        lines.append(f"- It failed in {failures} of {runs} fresh processes.{flaky}")
    if runs and not (failures or culprit) and finding["seed"] is not None:
        lines.append("- Its process had run other models, and one of those may be the cause.")
    if not finding["finished"]:
        lines.append("- The run ended before this was fully examined.")
    return lines


def issue_text(finding: Mapping[str, Any], script: str, output: str) -> str:
    """`output` is what the script printed."""
    if finding["script"] == "reproduces":
        results = ["The script prints:", _block(_abridged(output))]
    else:
        state = "was not run" if finding["script"] == "not run" else "did not fail when it was run"
        results = [f"The script {state}. The failure was:", _block(finding["message"])]
    is_short = len(script) <= _LONGEST_SCRIPT
    versions = [f"- {_plain(name)} {_code(number)}" for name, number in finding["versions"].items()]
    target = finding["backend_config"]["target"]
    sections = [
        f"# {_plain(finding['title'])}",
        _block(finding["summary"]),
        "\n".join(_cause(finding)),
        "## To reproduce",
        _block(script, "python") if is_short else "Run the attached `repro.py`.",
        "## Expected and actual results",
        *results,
        "## Versions and platform",
        "\n".join([*versions, f"- {_code(finding['platform'])}, on the {_plain(target.upper())}"]),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"

"""Results as JUnit XML, which CI systems show as tests."""

import re
from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from neuri.report.recheck import Rechecked, Status
from neuri.util.atomic_write import write_atomic

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Tag(StrEnum):
    FAILURE = "failure"
    ERROR = "error"
    SKIPPED = "skipped"


class TestCase(NamedTuple):
    backend: str
    name: str
    # None if it has passed.
    tag: Tag | None = None
    message: str = ""


def of_a_recheck(result: Rechecked) -> TestCase:
    """Make the test of a replayed finding. A bug that lives has failed, unless it is known."""
    tags = {Status.FIXED: None, Status.NOT_YET: None, Status.UNCHECKED: Tag.ERROR}
    tag = Tag.FAILURE if result.fails_a_job else tags.get(result.status, Tag.SKIPPED)
    words = filter(None, ["known" if result.known else result.grade, result.status])
    return TestCase(
        result.backend, result.id, tag, f"{', '.join(map(str, words))}: {result.detail}"
    )


def write_junit(path: Path, suite_name: str, cases: Sequence[TestCase]) -> None:
    tags = Counter(case.tag for case in cases)
    counts = {
        "failures": tags[Tag.FAILURE],
        "errors": tags[Tag.ERROR],
        "skipped": tags[Tag.SKIPPED],
    }
    totals = {name: str(count) for name, count in (counts | {"tests": len(cases)}).items()}
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, name=suite_name)
    for case in cases:
        name, backend = (_NOT_XML.sub("", text) for text in (case.name, case.backend))
        element = ElementTree.SubElement(suite, "testcase", classname=backend, name=name)
        if case.tag:
            ElementTree.SubElement(element, case.tag.value, message=_NOT_XML.sub("", case.message))
    ElementTree.indent(root)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(path, ElementTree.tostring(root, "utf-8", xml_declaration=True) + b"\n")

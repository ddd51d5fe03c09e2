"""A recheck as JUnit XML: a bug that lives is a failed test, unless it is known."""

import re
from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from neuri.report.recheck import Rechecked, Status

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _tag(result: Rechecked) -> str | None:
    if result.fails_a_job:
        return "failure"
    return {Status.FIXED: None, Status.UNCHECKED: "error"}.get(result.status, "skipped")


def to_junit(results: Sequence[Rechecked]) -> bytes:
    tags = Counter(map(_tag, results))
    counts = {"failures": tags["failure"], "errors": tags["error"], "skipped": tags["skipped"]}
    totals = {name: str(count) for name, count in (counts | {"tests": len(results)}).items()}
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, name="neuri recheck")
    for result in results:
        name, backend = (_NOT_XML.sub("", text) for text in (result.id, result.backend))
        case = ElementTree.SubElement(suite, "testcase", classname=backend, name=name)
        if tag := _tag(result):
            words = filter(None, ["known" if result.known else result.grade, result.status])
            message = f"{', '.join(map(str, words))}: {result.detail}"
            ElementTree.SubElement(case, tag, message=_NOT_XML.sub("", message))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"

"""One finding's folder: `finding.json`, the model, the reproducer and the text to file."""

import contextlib
import dataclasses
import platform
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from neuri import __version__
from neuri.abstract.graph import Case
from neuri.backends.base import BackendSpec
from neuri.backends.registry import storable
from neuri.errors import UsageError
from neuri.execution.job import Job
from neuri.formats.storage import case_dir as files
from neuri.formats.storage.graph_json import load_graph
from neuri.formats.storage.oracle_file import load_oracle
from neuri.ops import kinds
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Outcome, Verdict
from neuri.report.issue import issue_text
from neuri.triage.diagnosis import NONFINITE, Diagnosis
from neuri.triage.failure import Failure
from neuri.triage.pattern import Pattern
from neuri.triage.signature import message_signature, summary_of, symptom_words
from neuri.util.atomic_write import json_bytes
from neuri.util.safe_read import read_json, safe_join

FORMAT = 1
FINDING, SCRIPT, ISSUE = "finding.json", "repro.py", "issue.md"
Finding = dict[str, Any]

_GRAVITY = {Verdict.MISMATCH.value: 0, Verdict.CRASH.value: 1, Verdict.TIMEOUT.value: 2}
_REQUIRED = {"id": str, "backend": str, "symptom": str, "summary": str, "hits": int}
# What a reader can do without.
_OPTIONAL: dict[str, Any] = {
    "title": "",
    "stage": "",
    "signature": "",
    "message": "",
    "culprit": "",
    "passes": [],
    "levels": {},
    "ops": [],
    "versions": {},
    "conditions": [],
    "dtypes": [],
    "shapes": [],
    "variants": [],
    "reproduced": {},
    "flaky": False,
    "script": "",
    "finished": True,
    "known": False,
    "link": "",
}


def read_finding(path: Path) -> Finding:
    finding = read_json(safe_join(path.parent, path.name), FORMAT)
    for key, default in _OPTIONAL.items():
        if finding.get(key) is None:
            finding[key] = type(default)(default)
    for key, kind in (_REQUIRED | {key: type(value) for key, value in _OPTIONAL.items()}).items():
        if not isinstance(finding.get(key), kind):
            raise UsageError(f"{path} is damaged: it has no valid {key}")
    try:
        Verdict(finding["symptom"])
        for variant in finding["variants"]:
            Pattern.from_json(variant["pattern"]), ", ".join(variant["dtypes"])
        for key in ("passes", "ops", "conditions", "dtypes"):
            ", ".join(finding[key])
        if not 0 <= finding["hits"] < sys.maxsize:
            raise ValueError("its hits are out of range")
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged: {error!r}") from error
    return finding


def ranked(findings: Mapping[str, Finding]) -> list[tuple[str, Finding]]:
    """Silent wrong results and crashes first, and of those the ones that an optimisation causes.

    What needs infinities or NaN comes last.
    """

    def place(item: tuple[str, Finding]) -> tuple[Any, ...]:
        name, finding = item
        is_doubtful = finding["flaky"] or not finding["finished"]
        gravity = _GRAVITY.get(finding["symptom"], len(_GRAVITY))
        is_minor = NONFINITE in finding["conditions"]
        return (
            finding["known"],
            is_minor,
            gravity,
            is_doubtful,
            not finding["passes"],
            -finding["hits"],
            name,
        )

    return sorted(findings.items(), key=place)


def stored_backend(folder: Path) -> BackendSpec | None:
    """The back end on which the finding in this folder was seen, if there is one."""
    path = folder / FINDING
    if not path.is_file():
        return None
    config: Any = read_finding(path).get("backend_config")
    with contextlib.suppress(TypeError):
        spec = BackendSpec(**config)
        words = (spec.type, spec.target, spec.format, spec.python or "")
        if isinstance(spec.options, dict) and all(isinstance(word, str) for word in words):
            return spec
    raise UsageError(f"{path} is damaged: it has no valid backend_config")


def stored_case(folder: Path) -> Case:
    graph, oracle = load_graph(safe_join(folder, files.GRAPH)), safe_join(folder, files.ORACLE)
    inputs = load_oracle(oracle).input
    for name in graph.inputs:
        dtype, shape = graph.types[name]
        if name not in inputs or (inputs[name].dtype, inputs[name].shape) != (dtype.numpy, shape):
            raise UsageError(f"{oracle} has no {graph.types[name]} for the input {name}")
    return Case(graph, {name: inputs[name] for name in graph.inputs})


def stored_failure(folder: Path) -> Failure:
    finding, spec = read_finding(folder / FINDING), stored_backend(folder)
    assert spec is not None
    outcome = Outcome(Verdict(finding["symptom"]), finding["stage"], finding["message"])
    seed = finding.get("seed")
    evaluate(case := stored_case(folder))
    return Failure(seed if isinstance(seed, int) else 0, spec, case, outcome, is_stored=True)


def _script_state(diagnosis: Diagnosis) -> str:
    if diagnosis.script_run is None:
        return "not run" if diagnosis.script else ""
    return "reproduces" if diagnosis.script_fails else "does not reproduce"


def describe(diagnosis: Diagnosis, version: str, seed: int | None) -> Finding:
    backend, outcome, blame = diagnosis.backend, diagnosis.outcome, diagnosis.blame
    dtypes = sorted({dtype for dtype, _ in diagnosis.failing_types})
    pattern, shapes = diagnosis.pattern, [shape for _, shape in diagnosis.failing_types]
    return {
        "format": FORMAT,
        "id": diagnosis.id,
        "title": diagnosis.title,
        "backend": backend.name,
        "backend_config": dataclasses.asdict(storable(diagnosis.spec)),
        "symptom": outcome.verdict.value,
        "stage": outcome.stage,
        "signature": diagnosis.signature,
        "known_by": "message" if message_signature(backend, outcome) else symptom_words(outcome),
        "message": outcome.message,
        "summary": summary_of(backend, outcome),
        "culprit": blame.culprit if blame else "",
        "passes": list(blame.passes) if blame else [],
        "levels": blame.levels if blame else {},
        "hits": 1,
        "seed": seed,
        "versions": {
            backend.name: version,
            "neuri": __version__,
            "onnx": onnx.__version__,
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
        "platform": platform.platform(),
        "ops": list(kinds(diagnosis.case)),
        "nodes_before": diagnosis.nodes_before,
        "conditions": list(diagnosis.conditions),
        "dtypes": dtypes,
        "shapes": [shape for at, shape in enumerate(shapes) if shape not in shapes[:at]],
        "variants": [{"pattern": pattern.to_json(), "dtypes": dtypes}] if pattern else [],
        "reproduced": {"failures": diagnosis.failures, "runs": diagnosis.runs},
        "flaky": diagnosis.failures < diagnosis.runs,
        "script": _script_state(diagnosis),
        "finished": diagnosis.finished,
        "known": False,
        "link": "",
    }


def write_finding(
    folder: Path, diagnosis: Diagnosis, finding: Finding, picture: str | None = None
) -> list[str]:
    """It replaces an earlier finding here, and nothing else. Return the files' names."""
    case, more = diagnosis.case, {FINDING: json_bytes(finding)}
    if diagnosis.script:
        output = diagnosis.script_run.output if diagnosis.script_run else ""
        more[SCRIPT] = diagnosis.script.encode()
        more[ISSUE] = issue_text(finding, diagnosis.script, output).encode(errors="replace")
    written = files.Written(diagnosis.spec.format, Job.of(case, diagnosis.backend).model, more)
    return files.save_test(folder, case, evaluate(case), picture, written)

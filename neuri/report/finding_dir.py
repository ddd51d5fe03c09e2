"""One finding's folder: `finding.json`, the model, the reproducer and the text to file."""

from collections.abc import Iterator
from pathlib import Path

from neuri.abstract.graph import Case
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.tensor import Arrays
from neuri.backends.base import BackendSpec
from neuri.errors import UsageError
from neuri.execution.job import Job
from neuri.formats.storage.case_dir import (
    EARLIER,
    GRAPH,
    LATER,
    ORACLE,
    PASSING,
    Written,
    files_of_test,
    save_test,
)
from neuri.formats.storage.graph_json import load_graph
from neuri.formats.storage.oracle_file import load_oracle
from neuri.oracles.verdict import Outcome
from neuri.report.finding import FINDING, ISSUE, SCRIPT, Finding, read_finding
from neuri.report.issue import issue_text
from neuri.report.migration import migrated
from neuri.triage.diagnosis import Diagnosis
from neuri.triage.failure import Failure
from neuri.util.atomic_write import json_bytes
from neuri.util.safe_read import safe_join


def _backend(finding: Finding, folder: Path) -> BackendSpec:
    if not isinstance(finding.backend_config, BackendSpec):
        raise UsageError(f"{folder / FINDING} is damaged: it has no valid backend_config")
    return finding.backend_config


def stored_backend(folder: Path) -> BackendSpec | None:
    """Return the back end on which the folder's finding was seen, if the folder has one."""
    path = folder / FINDING
    return _backend(read_finding(path), folder) if path.is_file() else None


def _case_and_outputs(folder: Path) -> tuple[Case, Arrays]:
    graph, path = load_graph(safe_join(folder, GRAPH)), safe_join(folder, ORACLE)
    inputs, outputs, _ = load_oracle(path)
    for name in graph.inputs:
        dtype, shape = graph.types[name]
        if name not in inputs or (inputs[name].dtype, inputs[name].shape) != (dtype.numpy, shape):
            raise UsageError(f"{path} has no {graph.types[name]} for the input {name}")
    return migrated(Case(graph, {name: inputs[name] for name in graph.inputs})), outputs or {}


def stored_case(folder: Path) -> Case:
    return _case_and_outputs(folder)[0]


def stored_failure(folder: Path) -> Failure:
    finding, (case, outputs) = read_finding(folder / FINDING), _case_and_outputs(folder)
    expected = {
        name: BoundedValue.given(case.graph.types[name].dtype, outputs[name])
        for name in case.graph.outputs
        if name in outputs
    }
    outcome = Outcome(finding.symptom, finding.stage, finding.message)
    spec = _backend(finding, folder)
    return Failure(finding.seed or 0, spec, case, outcome, expected, is_stored=True)


def stored_sequence(folder: Path) -> list[Case]:
    """Return the models that one process must run for the folder's finding, its own among them."""
    finding = read_finding(folder / FINDING)
    earlier = [f"{EARLIER}/{number}" for number in range(1, (finding.earlier_models or 0) + 1)]
    later = [safe_join(folder, LATER)] if finding.later_model else []
    return [*map(stored_case, [*[safe_join(folder, name) for name in earlier], folder, *later])]


def needs_other_models(folder: Path) -> bool:
    """Whether the folder is a finding whose model does not fail alone."""
    finding = read_finding(folder / FINDING) if (folder / FINDING).is_file() else None
    return bool(finding and (finding.earlier_models or finding.later_model))


def _other_models(diagnosis: Diagnosis) -> Iterator[tuple[str, bytes]]:
    examples = {f"{EARLIER}/{n}": example for n, example in enumerate(diagnosis.earlier, 1)}
    for name, example in {**examples, LATER: diagnosis.later, PASSING: diagnosis.passing}.items():
        if example:
            written = Written(diagnosis.spec.format, Job.of(example.case, diagnosis.backend).model)
            document, files = files_of_test(*example, None, written)
            for file, content in (files | {GRAPH: json_bytes(document)}).items():
                yield f"{name}/{file}", content


def write_finding(
    folder: Path, diagnosis: Diagnosis, finding: Finding, picture: str | None = None
) -> list[str]:
    """Write the files, replacing an earlier finding's and no others. Return their names."""
    case, more = diagnosis.case, {FINDING: json_bytes(finding.to_json())}
    if diagnosis.script:
        more[SCRIPT] = diagnosis.script.encode()
        more[ISSUE] = issue_text(finding, diagnosis).encode(errors="replace")
        more.update(_other_models(diagnosis))
    written = Written(diagnosis.spec.format, Job.of(case, diagnosis.backend).model, more)
    return save_test(folder, case, diagnosis.expected, picture, written)

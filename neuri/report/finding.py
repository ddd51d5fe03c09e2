"""`finding.json`: what is recorded about a finding."""

import platform
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx
from msgspec import UNSET, Struct, UnsetType

from neuri import __version__
from neuri.abstract.tensor import TensorType
from neuri.backends.base import BackendSpec
from neuri.backends.specs import storable
from neuri.ops import op_types
from neuri.oracles.verdict import Verdict
from neuri.triage.cause import Cause
from neuri.triage.diagnosis import Condition, Diagnosis
from neuri.triage.grade import Grade
from neuri.triage.pattern import Pattern, PatternNode
from neuri.triage.signature import KnownBy, headline
from neuri.triage.title import title
from neuri.util.local_paths import without_local_paths
from neuri.util.safe_read import Count, read_json, safe_join, typed

FORMAT = 1
FINDING, SCRIPT, ISSUE = "finding.json", "repro.py", "issue.md"
MOST_SHAPES = 12
_SEVERITY = (Verdict.MISMATCH, Verdict.CRASH, Verdict.TIMEOUT, Verdict.ERROR)


class ScriptState(StrEnum):
    NONE = ""
    NOT_RUN = "not run"
    REPRODUCES = "reproduces"
    DOES_NOT_REPRODUCE = "does not reproduce"


class Variant(Struct):
    """A pattern by which duplicates are recognised, and the dtypes in which it has failed."""

    nodes: tuple[PatternNode, ...] = msgspec.field(name="pattern")
    dtypes: list[str] = []
    # Its place among the finding's causes.
    cause: Count | UnsetType = UNSET

    def __post_init__(self) -> None:
        # This raises for nodes that make no pattern.
        Pattern(self.nodes)


class Reproduced(Struct):
    failures: Count = 0
    runs: Count = 0


class Finding(Struct, kw_only=True):
    """The report folder's README describes each field."""

    format: int = FORMAT
    id: str
    title: str = ""
    grade: Grade | UnsetType = UNSET
    backend: str
    backend_config: BackendSpec | UnsetType = UNSET
    symptom: Verdict
    stage: str = ""
    signature: str = ""
    former_signature: str | UnsetType = UNSET
    former_signatures: list[str] | UnsetType = UNSET
    causes: list[Cause] | UnsetType = UNSET
    known_by: KnownBy | UnsetType = UNSET
    message: str = ""
    summary: str
    culprit: str = ""
    passes: list[str] = []
    levels: dict[str, Verdict] = {}
    hits: Count
    seed: int | None = None
    versions: dict[str, str] = {}
    platform: str = ""
    ops: list[str] = []
    nodes_before: int = 0
    conditions: list[Condition] = []
    dtypes: list[str] = []
    shapes: list[list[int]] = []
    variants: list[Variant] = []
    earlier_models: Count | UnsetType = UNSET
    later_model: bool | UnsetType = UNSET
    reproduced: Reproduced = msgspec.field(default_factory=Reproduced)
    flaky: bool = False
    script: ScriptState = ScriptState.NONE
    finished: bool = True
    # After a campaign with a baseline: that build's version, and whether it passes there alone.
    baseline: str | UnsetType = UNSET
    regression: bool | UnsetType = UNSET
    known: bool = False
    link: str = ""
    # The grade that triage gave it, while a file in `patches/` gives it another.
    own_grade: Grade | UnsetType = UNSET
    found_after: float | UnsetType = UNSET
    # Keys that a user or a later release has added. They are written back as they were.
    other_keys: dict[str, Any] = {}

    @property
    def version(self) -> str:
        return self.versions.get(self.backend, "")

    @property
    def graded(self) -> Grade:
        """The grade, also of a finding from before there were any."""
        if self.grade is not UNSET:
            return self.grade
        is_gone = self.reproduced.runs and not self.reproduced.failures
        return Grade.UNCONFIRMED if is_gone else Grade.BUG

    @property
    def is_new_bug(self) -> bool:
        return self.graded is Grade.BUG and not self.known

    @property
    def symptoms(self) -> list[Verdict]:
        """Those of all its forms, the saved model's first."""
        return list(dict.fromkeys([self.symptom, *[each.verdict for each in self.causes or ()]]))

    @property
    def signatures(self) -> list[str]:
        """Its signature, and those that earlier releases gave any of its forms."""
        return [self.signature, self.former_signature or "", *(self.former_signatures or ())]

    @property
    def patterns(self) -> tuple[Pattern, ...]:
        return tuple(Pattern(variant.nodes) for variant in self.variants)

    def note_type(self, tensor: TensorType, variant: int | None = None) -> None:
        """Record a dtype and shape that it fails on, also for one of its variants."""
        self.dtypes = sorted({*self.dtypes, tensor.dtype.value})
        if variant is not None:
            listed = self.variants[variant]
            listed.dtypes = sorted({*listed.dtypes, tensor.dtype.value})
        if list(tensor.shape) not in self.shapes and len(self.shapes) < MOST_SHAPES:
            self.shapes.append(list(tensor.shape))

    def to_json(self) -> dict[str, Any]:
        document: dict[str, Any] = msgspec.to_builtins(self)
        others = document.pop("other_keys")
        return document | others


def read_finding(path: Path) -> Finding:
    document = read_json(safe_join(path.parent, path.name), FORMAT)
    # A null stands for the default.
    given = {key: value for key, value in document.items() if value is not None}
    others = {key: value for key, value in document.items() if key not in Finding.__struct_fields__}
    return typed(given | {"other_keys": others}, Finding, path)


def ranked(findings: Mapping[str, Finding]) -> list[tuple[str, Finding]]:
    """Sort findings by grade: regressions first, then wrong results and crashes, a pass's first.

    What needs infinities, NaN or an empty tensor comes last.
    """

    def place(item: tuple[str, Finding]) -> tuple[Any, ...]:
        name, finding = item
        return (
            list(Grade).index(finding.graded),
            finding.known,
            not finding.regression,
            not {Condition.NONFINITE, Condition.EMPTY}.isdisjoint(finding.conditions),
            min(map((*_SEVERITY, finding.symptom).index, finding.symptoms)),
            finding.flaky or not finding.finished,
            not finding.passes,
            -finding.hits,
            name,
        )

    return sorted(findings.items(), key=place)


def _script_state(diagnosis: Diagnosis) -> ScriptState:
    if diagnosis.script_run is None:
        return ScriptState.NOT_RUN if diagnosis.script else ScriptState.NONE
    return ScriptState.REPRODUCES if diagnosis.script_fails else ScriptState.DOES_NOT_REPRODUCE


def describe(diagnosis: Diagnosis, version: str, seed: int | None) -> Finding:
    """Make the finding of a diagnosis, with one hit."""
    backend, outcome, culprit = diagnosis.backend, diagnosis.outcome, diagnosis.culprit
    pattern = diagnosis.pattern
    finding = Finding(
        id=diagnosis.id,
        title=title(diagnosis),
        grade=diagnosis.grade,
        backend=backend.name,
        backend_config=storable(diagnosis.spec),
        symptom=outcome.verdict,
        stage=str(outcome.stage),
        signature=diagnosis.identity.signature,
        former_signatures=sorted(diagnosis.former_signatures - {diagnosis.identity.signature}),
        causes=list(diagnosis.causes),
        known_by=diagnosis.known_by,
        message=without_local_paths(outcome.message),
        summary=without_local_paths(headline(backend, outcome)),
        culprit=str(culprit) if culprit else "",
        passes=list(diagnosis.passes),
        levels=dict(culprit.levels) if culprit else {},
        hits=1,
        seed=seed,
        versions={
            backend.name: str(version),
            "neuri": __version__,
            "onnx": onnx.__version__,
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
        platform=platform.platform(),
        ops=list(op_types(diagnosis.case)),
        nodes_before=diagnosis.nodes_before,
        conditions=list(diagnosis.conditions),
        variants=[Variant(pattern.nodes, cause=0)] if pattern and diagnosis.causes else [],
        reproduced=Reproduced(diagnosis.failures, diagnosis.runs),
        flaky=diagnosis.is_flaky,
        script=_script_state(diagnosis),
        finished=diagnosis.finished,
    )
    if diagnosis.earlier or diagnosis.later:
        finding.earlier_models, finding.later_model = len(diagnosis.earlier), bool(diagnosis.later)
    for tensor in diagnosis.failing_types:
        finding.note_type(tensor, 0 if finding.variants else None)
    return finding

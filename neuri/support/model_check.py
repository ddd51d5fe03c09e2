"""Which of a model's nodes a back end takes. It is asked about each kind of use, alone."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from neuri.abstract.dtypes import F32, DType
from neuri.abstract.usage import Usage
from neuri.backends.base import Backend, BackendSpec
from neuri.backends.registry import create
from neuri.execution.health import ask, check_health
from neuri.execution.job import Job
from neuri.execution.runner import Runner
from neuri.execution.sandbox.client import Sandbox
from neuri.execution.sandbox.shared_state import SharedState
from neuri.formats.inventory import MODEL_TYPES
from neuri.formats.inventory.entries import Entry, Inventory
from neuri.formats.inventory.operator_names import onnx_type
from neuri.generators.single_op import probes
from neuri.ops import CATALOGUE
from neuri.oracles.verdict import Outcome, Verdict
from neuri.support.cache import SupportCache

SUPPORTED, UNSUPPORTED, FAILS, UNKNOWN = "supported", "unsupported", "fails", "unknown"
# A catalogue's operator counts as supported if one of so many uses is.
_PROBES = 3


class Support(NamedTuple):
    # One of the four above, or the role of a node that computes nothing.
    status: str
    reason: str = ""


def _compile(state: SharedState, argument: tuple[BackendSpec, Job]) -> None:
    state.emit(Runner(create(argument[0]), state).compile(argument[1]))


class _Inquiry:
    def __init__(self, sandbox: Sandbox, backend: Backend, file_format: str) -> None:
        self._sandbox, self._backend, self._format = sandbox, backend, file_format
        self._is_native = MODEL_TYPES[file_format] == backend.spec.format

    def _compiled(self, job: Job) -> Support:
        events, death, _ = self._sandbox.run(_compile, (self._backend.spec, job))
        outcome: Outcome = death.outcome if death else events[0]
        if outcome.verdict is Verdict.PASS:
            return Support(SUPPORTED)
        check_health(self._sandbox, self._backend.spec)
        has_message = outcome.verdict is Verdict.UNSUPPORTED
        return Support(UNSUPPORTED if has_message else FAILS, self._backend.gist(outcome.message))

    def _like(self, entry: Entry) -> Support | None:
        """By the catalogue's operator that does the same, at this dtype."""
        port, kind, model_type = entry.subject, onnx_type(entry.operator), self._backend.spec.format
        dtype = DType(port.dtype) if port.dtype in list(DType) else None if port.dtype else F32
        rank = 4 if port.shape is None else len(port.shape)
        ops = [op for op in CATALOGUE.values() if kind and op.onnx == kind]
        ops = [op for op in ops if dtype in op.dtypes_in([model_type])]
        found = None
        for op in sorted(ops, key=lambda op: rank not in op.ranks)[:1]:
            usage = Usage(op.name, dtype, min(op.ranks, key=lambda other: abs(other - rank)))
            for test in islice(probes(usage, format_name=model_type), _PROBES):
                if (found := self._compiled(Job.of(test.case, self._backend))).status == SUPPORTED:
                    break
        return found

    def key(self, entry: Entry) -> str:
        _, dtype, shape, _ = entry.subject
        return f"{self._format} {entry.operator} {entry.usage or (dtype, shape and len(shape))}"

    def answer(self, entry: Entry) -> Support:
        spec, name = self._backend.spec, self._backend.name
        if self._format == "ONNX" and self._is_native:
            if not entry.model:
                return Support(UNKNOWN, "the types of its operands cannot be inferred")
            return self._compiled(Job(entry.model().SerializeToString(), {}, ()))
        has = None
        if self._is_native:
            failing = f"{name} cannot list its operators: "
            has = ask(self._sandbox, spec, failing, "has_operator", self._format, entry.operator)
        if has is False:
            return Support(UNSUPPORTED, f"{name} has no kernel or converter of that name")
        # TFLite's operators are not what TensorFlow source is converted to.
        if self._format != "TFLite" and (found := self._like(entry)):
            return found
        return Support(SUPPORTED) if has else Support(UNKNOWN, "there is no model to try it by")


def check_support(inventory: Inventory, sandbox: Sandbox, backend: Backend) -> list[Support]:
    """For each entry."""
    cache = SupportCache(backend, sandbox.version(backend.spec))
    inquiry, found = _Inquiry(sandbox, backend, inventory.file_format), []
    try:
        for entry in inventory.entries:
            if not entry.role and (key := inquiry.key(entry)) not in cache.uses:
                cache.uses[key] = list(inquiry.answer(entry))
            found.append(Support(entry.role) if entry.role else Support(*cache.uses[key]))
    finally:
        cache.save()
    return found


def partitions(entries: Sequence[Entry], support: Sequence[Support]) -> list[list[Entry]]:
    """Connected groups of supported nodes, the largest first.

    No path leaves one and comes back, so each could run as one unit.
    """
    makers: dict[str, int] = {}
    # The most unsupported nodes on any way to each node, and a node of the same group.
    depths, parents = [0] * len(entries), list(range(len(entries)))
    is_fit = [s.status == SUPPORTED or bool(e.role) for e, s in zip(entries, support, strict=True)]

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for index, entry in enumerate(entries):
        sources = [makers[port.name] for port in entry.inputs if port.name in makers]
        depths[index] = max([depths[at] + (not is_fit[at]) for at in sources], default=0)
        for at in sources:
            if is_fit[index] and is_fit[at] and depths[at] == depths[index]:
                parents[root(at)] = root(index)
        # A constant joins nothing: each group can have its own.
        if not entry.is_inner and (sources or not entry.role):
            makers.update({port.name: index for port in entry.outputs})
    groups: dict[int, list[Entry]] = {}
    for index, entry in enumerate(entries):
        if support[index].status == SUPPORTED and not entry.is_inner:
            groups.setdefault(root(index), []).append(entry)
    return sorted(groups.values(), key=len, reverse=True)

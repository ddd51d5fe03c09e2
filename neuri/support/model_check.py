"""Which of a model's nodes a back end takes. It is asked about each kind of use, alone."""

from collections.abc import Sequence
from itertools import islice

from neuri.abstract.dtypes import F32, DType
from neuri.abstract.usage import Usage
from neuri.backends.base import Backend
from neuri.execution.executor import Executor
from neuri.execution.job import Job
from neuri.execution.smoke_test import smoke_test
from neuri.formats.inventory import MODEL_TYPES
from neuri.formats.inventory.entries import Entry, Inventory
from neuri.formats.inventory.operator_names import onnx_type
from neuri.formats.registry import dtypes_in
from neuri.generators.single_op import probes
from neuri.ops import CATALOGUE
from neuri.oracles.verdict import Verdict
from neuri.support.cache import Support, SupportCache

SUPPORTED, UNSUPPORTED, FAILS, UNKNOWN = "supported", "unsupported", "fails", "unknown"
# A catalogue's operator counts as supported if one of so many uses is.
_PROBES = 3


class _Checker:
    def __init__(self, executor: Executor, backend: Backend, file_format: str) -> None:
        self._executor, self._backend, self._format = executor, backend, file_format
        self._is_native = MODEL_TYPES[file_format] == backend.spec.format

    def _compiled(self, job: Job) -> Support:
        outcome = self._executor.compile(self._backend.spec, job)
        if outcome.verdict is Verdict.PASS:
            return Support(SUPPORTED)
        smoke_test(self._executor, self._backend.spec)
        is_stated = outcome.verdict is Verdict.UNSUPPORTED
        return Support(UNSUPPORTED if is_stated else FAILS, self._backend.gist(outcome.message))

    def _by_equivalent(self, entry: Entry) -> Support | None:
        """Try the catalogue's operator that does the same, at this dtype."""
        port, kind, model_type = entry.subject, onnx_type(entry.operator), self._backend.spec.format
        dtype = DType(port.dtype) if port.dtype in list(DType) else None if port.dtype else F32
        rank = 4 if port.shape is None else len(port.shape)
        ops = [op for op in CATALOGUE.values() if kind and op.onnx == kind]
        ops = [op for op in ops if dtype in dtypes_in(op, [model_type])]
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
            has = self._executor.has_operator(spec, self._format, entry.operator)
        if has is False:
            return Support(UNSUPPORTED, f"{name} has no kernel or converter of that name")
        # TFLite's operators are not what TensorFlow source is converted to.
        if self._format != "TFLite" and (found := self._by_equivalent(entry)):
            return found
        return Support(SUPPORTED) if has else Support(UNKNOWN, "there is no model to try it by")


def check_support(inventory: Inventory, executor: Executor, backend: Backend) -> list[Support]:
    """Return the support of each entry."""
    cache = SupportCache(backend, executor.version(backend.spec))
    checker, found = _Checker(executor, backend, inventory.file_format), []
    try:
        for entry in inventory.entries:
            if not entry.role and (key := checker.key(entry)) not in cache.uses:
                cache.uses[key] = checker.answer(entry)
            found.append(Support(entry.role) if entry.role else cache.uses[key])
    finally:
        cache.save()
    return found


def partitions(entries: Sequence[Entry], support: Sequence[Support]) -> list[list[Entry]]:
    """Return the connected groups of supported nodes, the largest first.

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

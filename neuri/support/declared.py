"""The gaps that a back end declares beforehand, in the terms of the catalogue."""

from neuri.abstract.dtypes import DType
from neuri.abstract.usage import Usage
from neuri.backends.base import Backend, BackendSpec
from neuri.backends.registry import create
from neuri.errors import UsageError
from neuri.execution.executor import Executor
from neuri.ops import CATALOGUE
from neuri.support.cache import UnsupportedUsage


def declared_gaps(executor: Executor, spec: BackendSpec) -> list[UnsupportedUsage]:
    backend, found = create(spec), []
    if type(backend).declared_gaps is Backend.declared_gaps:
        return []
    operators = sorted({op.onnx for op in CATALOGUE.values() if op.onnx})
    for operator, dtype, rank, traits in executor.declared_gaps(spec, operators):
        if dtype is not None and dtype not in list(DType):
            raise UsageError(f"{backend.name} declares a gap for the unknown dtype {dtype!r}")
        for op in (op for op in CATALOGUE.values() if op.onnx == operator):
            usage = Usage(op.name, None if dtype is None else DType(dtype), rank, frozenset(traits))
            found.append(UnsupportedUsage.of(usage, f"{backend.name} declares that it lacks this"))
    return found

"""How a node uses its operator. What a compiler does not support is stated in these terms."""

from collections.abc import Iterable
from typing import NamedTuple

from neuri.abstract.dtypes import DType
from neuri.abstract.op import PARAM_DTYPE, Call

RUN_TIME, EMPTY = "run-time ", "empty"


class Usage(NamedTuple):
    """One kind of use of an operator. As a pattern, None and absent traits match anything."""

    op: str
    dtype: DType | None = None
    rank: int | None = None
    traits: frozenset[str] = frozenset()
    # The opset in which the operator last changed.
    version: int | None = None

    @classmethod
    def of(cls, call: Call, run_time: Iterable[str]) -> "Usage":
        """`run_time` names the static or usually constant operands that are not constants."""
        op = call.op
        traits = [f"{name}={call[name]}" for name, usual in op.attrs.items() if type(usual) is str]
        traits += op.traits(call)
        traits += [RUN_TIME + name for name in run_time]
        if PARAM_DTYPE in call.attrs and not op.is_source:
            traits.append(f"{call.attrs[PARAM_DTYPE]} indices")
        if op.empty and any(0 in t.shape for t in filter(None, (*call.inputs, *call.outputs))):
            traits.append(EMPTY)
        found = op.schema(call.opset)
        return cls(op.name, call.x.dtype, call.x.rank, frozenset(traits), found and found.version)

    def covers(self, other: "Usage") -> bool:
        return (
            self.op == other.op
            and self.dtype in (None, other.dtype)
            and self.rank in (None, other.rank)
            and self.traits <= other.traits
            and self.version in (None, other.version)
        )

    def describe(self) -> str:
        parts = [self.dtype.short] if self.dtype else []
        parts += [] if self.rank is None else [f"rank {self.rank}"]
        parts += [] if self.version is None else [f"version {self.version}"]
        return ", ".join([*parts, *sorted(self.traits)]) or "every use"

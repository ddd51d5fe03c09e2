"""Kinds of use of an operator: the terms in which a compiler's gaps are stated."""

from collections.abc import Iterable
from typing import NamedTuple

from neuri.abstract.dtypes import DType
from neuri.abstract.op import Call

RUN_TIME = "run-time "


class Usage(NamedTuple):
    """How a node uses its operator. As a pattern, None and absent traits match anything."""

    op: str
    dtype: DType | None = None
    rank: int | None = None
    traits: frozenset[str] = frozenset()

    @classmethod
    def of(cls, call: Call, run_time: Iterable[str]) -> "Usage":
        """`run_time` names the Params and usually constant operands that are not constants."""
        op = call.op
        traits = [f"{name}={call[name]}" for name in op.attrs if isinstance(call[name], str)]
        traits += op.traits(call)
        traits += [RUN_TIME + name for name in run_time]
        return cls(op.name, call.x.dtype, call.x.rank, frozenset(traits))

    def covers(self, other: "Usage") -> bool:
        return (
            self.op == other.op
            and self.dtype in (None, other.dtype)
            and self.rank in (None, other.rank)
            and self.traits <= other.traits
        )

    def describe(self) -> str:
        parts = [self.dtype.short] if self.dtype else []
        parts += [] if self.rank is None else [f"rank {self.rank}"]
        return ", ".join([*parts, *sorted(self.traits)]) or "every use"

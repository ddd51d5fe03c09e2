"""Growing a concrete graph node by node: draw, check, and let z3 repair."""

from neuri.abstract.dtypes import DType
from neuri.abstract.op import Call, Op
from neuri.generators.builder import Builder, Generated
from neuri.generators.search import Search

_TRIES_PER_NODE = 120
# After so many failures a dull result is better than no node.
_PICKY_TRIES = 90
_SHARED_SHARE = 0.45
# Looking further back would make a node's cost grow with the graph.
_RECENT = 12


class _Growth:
    def __init__(self, search: Search) -> None:
        self.search = search
        self.builder: Builder = search.new_builder()
        # A patched operator that the tensors at hand could not satisfy.
        self.stranded: Op | None = None
        self._tensors: list[str] = []
        self._by_dtype: dict[DType, list[str]] = {}

    def start(self, first: Op | None) -> bool:
        search = self.search
        for attempt in range(_TRIES_PER_NODE):
            op = first if first and attempt < 10 else search.space.menu.pick(search.draw)
            if proposal := search.propose_first(op):
                call, positions = proposal
                if self._place(call, [None] * len(call.inputs), positions[0], attempt):
                    return True
        return False

    def extend(self) -> bool:
        search, types = self.search, self.builder.types
        for attempt in range(_TRIES_PER_NODE):
            anchor = self._anchor(attempt)
            menu = search.space.menu_for(types[anchor])
            if not menu.ops:
                continue
            op = menu.pick(search.draw)
            if proposal := search.propose(op, types[anchor]):
                call, operands = self._wire(*proposal, anchor)
                if self._place(call, operands, None, attempt):
                    return True
            elif op.name in search.space.patches:
                self.stranded = op
        return False

    def _anchor(self, attempt: int) -> str:
        """Mostly a result that nothing uses yet, since optimisers work on chains."""
        draw, builder = self.search.draw, self.builder
        if draw.chance(0.8 if attempt < 8 else 0.3):
            return builder.loose[-1] if draw.chance(0.7) else draw.pick(builder.loose)
        name = draw.pick(self._tensors)
        # A few nodes on constants alone exercise constant folding.
        return draw.pick(self._tensors) if name in builder.constants else name

    def _wire(self, call: Call, positions: list[int], anchor: str) -> tuple[Call, list[str | None]]:
        """Connect the anchor, and some of the other operands to tensors that exist."""
        draw, types, op = self.search.draw, self.builder.types, call.op
        operands: list[str | None] = []
        for index, tensor in enumerate(call.inputs):
            name = anchor if index in positions else None
            if name is None and tensor is not None and tensor.dtype in self._by_dtype:
                operand = op.operand(index)
                if draw.chance(
                    _SHARED_SHARE / (4 if operand.usually_constant or operand.traps else 1)
                ):
                    recent = self._by_dtype[tensor.dtype][-_RECENT:]
                    for other in [draw.pick(recent) for _ in range(3)]:
                        if other == anchor and draw.chance(0.85):
                            continue
                        if fitted := self._with_operand(call, index, types[other]):
                            call, name = fitted, other
                            break
            operands.append(name)
        return call, operands

    def _with_operand(self, call: Call, index: int, tensor: object) -> Call | None:
        if tensor == call.inputs[index]:
            return call
        if not call.op.any_shapes:
            return None
        inputs = [*call.inputs[:index], tensor, *call.inputs[index + 1 :]]
        changed = Call(call.op, call.attrs, inputs, call.opset)
        return None if self.search.space.objection(changed) else changed

    def _place(
        self, call: Call, operands: list[str | None], as_input: int | None, attempt: int
    ) -> bool:
        builder = self.builder
        if refusal := builder.place(call, operands, as_input, picky=attempt < _PICKY_TRIES):
            self.search.refusals[refusal] += 1
            return False
        node = builder.nodes[-1]
        for name in (*node.inputs, *node.outputs):
            if name and name not in operands and name in builder.values:
                self._tensors.append(name)
                self._by_dtype.setdefault(builder.types[name].dtype, []).append(name)
        return True


def grow(search: Search, first: Op | None = None) -> Generated | None:
    growth = _Growth(search)
    if not growth.start(first):
        return None
    while len(growth.builder.nodes) < search.space.settings.max_nodes:
        if not growth.extend():
            return None
    stranded = growth.stranded
    if (
        stranded
        and first is None
        and all(node.op != stranded.name for node in growth.builder.nodes)
    ):
        # As the first node it can have its input's shape chosen to suit the patch.
        return grow(search, stranded)
    return growth.builder.finish()

"""What the writers of Python source share."""

import keyword
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from neuri.abstract.binding import bind
from neuri.abstract.body import Body
from neuri.abstract.graph import Case, Graph, InvalidGraph, Node
from neuri.abstract.op import Call, Lowering
from neuri.abstract.tensor import Arrays
from neuri.ops import get_op

# The names that the source itself uses.
_TAKEN = {
    "self",
    "torch",
    "tf",
    "np",
    "fn",
    "F",
    "inputs",
    "device",
    "weights",
    "forward",
    "training",
    "i",
    "go",
    "tape",
    "leaves",
    "gradients",
}
# A word, or an equation of Einsum.
_WORDS = re.compile(r"\w+|([A-Za-z, ]|\.\.\.|->)*")

MAIN_GUARD = '\n\nif __name__ == "__main__":'
MAIN = f"""{MAIN_GUARD}
    import pickle
    from pathlib import Path

    import numpy as np

    here = Path(__file__).parent
    inputs = pickle.loads((here / "oracle.pkl").read_bytes())["input"]
    print(Model(np.load(here / "weights.npz"))(*arguments(inputs)))
"""


class Step(NamedTuple):
    node: Node
    call: Call
    # The data operands.
    operands: list[str | None]
    lowering: Lowering


def _is_variable(name: str) -> bool:
    is_word = name.isidentifier() and name.isascii() and name[0] != "_"
    return is_word and not keyword.iskeyword(name) and name not in _TAKEN


def as_variables(case: Case) -> tuple[Case, dict[str, str]]:
    """Return the case with names that suit Python, and what each changed one was before."""
    graph, names = case.graph, dict[str, str]()
    # A module has attributes of its own, such as `half` and `name`.
    unfit = [
        n for n in graph.types if not _is_variable(n) or (n.isalpha() and n in graph.constants)
    ]
    for name in unfit:
        word = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
        word = word if _is_variable(word) and word != name else f"t_{word}"
        while word in graph.types or word in names:
            word += "_"
        names[word] = name
    if not names:
        return case, names
    new = {old: word for word, old in names.items()}
    inputs = {new.get(name, name): data for name, data in case.inputs.items()}
    return Case(graph.renamed(new), inputs), names


def check_names(graph: Graph) -> None:
    """Refuse names that are unsafe as code, since a graph may be anyone's."""
    for name in graph.types:
        if not _is_variable(name):
            raise InvalidGraph(f"the tensor name {name!r} cannot be a Python variable")


def _check_attribute(op: str, value: Any) -> None:
    if isinstance(value, Body):
        value = tuple(item for statement in value.statements for item in statement.attrs.values())
    if isinstance(value, tuple):
        for item in value:
            _check_attribute(op, item)
    elif not (
        isinstance(value, int | float) or (isinstance(value, str) and _WORDS.fullmatch(value))
    ):
        raise InvalidGraph(f"{op} has the attribute value {value!r}")


def steps(graph: Graph, framework: str) -> list[Step]:
    """Bind each node to its lowering. Raises InvalidGraph if the framework cannot express one."""
    check_names(graph)
    found, known = [], graph.constants | graph.pinned
    for node in graph.nodes:
        if get_op(node.op).is_recorded:
            raise InvalidGraph(f"{framework} cannot express {node.op}")
        _check_attribute(node.op, tuple(node.attrs.values()))
        call, operands = bind(get_op(node.op), node, graph, known)
        if not all(call.lowerable(framework)):
            raise InvalidGraph(
                f"{framework} cannot express {node.op} on {call.x} with {call.attrs}"
            )
        found.append(Step(node, call, operands, call.op.lowerings[framework]))
    return found


def weights_of(graph: Graph, plan: list[Step]) -> Arrays:
    """Return the constants that are data. Those that decide shapes are written as numbers."""
    used = {name for step in plan for name in step.operands}
    return {name: data for name, data in graph.constants.items() if name in used}


def tuple_of(items: list[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def assignment(graph: Graph, step: Step, texts: Mapping[str, str]) -> str:
    """Write a node's line. `texts` has the expression of each operand that is not its name."""
    outputs = list(step.node.outputs)
    operands = [name and texts.get(name, name) for name in step.operands]
    is_list = isinstance(step.call.op.infer(step.call), list)
    target = tuple_of(outputs) if is_list else outputs[0]
    types = ", ".join(str(graph.types[name]) for name in outputs)
    return f"{target} = {step.call.emit(step.lowering.text, operands)}  # {types}"


def block(lines: list[str], depth: int) -> str:
    return "".join(f"{'    ' * depth}{line}\n" for line in lines)

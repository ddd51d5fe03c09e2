import numpy as np
import pytest

from neuri.ops import get_op
from neuri.oracles.reference import evaluate
from neuri.reduction import passes
from neuri.reduction.editable_graph import EditableGraph
from neuri.reduction.rank_passes import lower_ranks
from tests.helpers import case_of


def editable(nodes):
    text = f"(float[1,2,3,4] x) => (y) <int64[8] p = {{0,0,1,2,0,0,0,1}}> {{ {nodes} }}"
    case = case_of(text, x=np.ones((1, 2, 3, 4)))
    return EditableGraph.of(case), evaluate(case)


@pytest.mark.parametrize(
    ("node", "pads"),
    [("Pad(x, p)", (0, 1, 2, 0, 0, 1)), ("MaxPool<kernel_shape=[2,3], pads=[1,2,0,1]>(x)", (1, 0))],
)
def test_pads_lose_an_axis_as_the_record_counts_them(node, pads):
    graph, _ = editable(f"y = {node}")
    assert pads in [smaller.steps[0].attrs["pads"] for smaller in lower_ranks(graph)]


@pytest.mark.parametrize("name", ["core.Flatten", "opaque.Flatten"])
def test_reshape_is_tried_for_what_is_like_one(name):
    graph, values = editable("a = Exp(x) y = Abs(a)")
    proposals = passes.replacements(graph.with_step(1, op=get_op(name)), 1, values)
    assert [proposal.steps[1].op.kind for proposal in proposals] == ["Neg", "Reshape"]

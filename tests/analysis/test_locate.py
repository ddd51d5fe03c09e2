import pytest

from neuri.analysis.locate import locate
from neuri.oracles.compare import judge
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Outcome, Verdict
from tests.helpers import case_of

CASE = case_of(
    "(float[2] x) => (float[2] y, float[2] z) "
    "{ z = Abs(x) a = Neg(x) b = Tanh(a) c = Add(b, x) d = Exp(c) y = Sin(d) }",
    x=[1, 2],
)


def located(wrong, raises=""):
    """On a compiler that gets some values wrong, and fails in models that compute `raises`."""
    values = evaluate(CASE)

    def examine(case):
        if case.graph.producer(raises):
            return Outcome(Verdict.ERROR, "run", "shapes do not match")
        outputs = {name: values[name].stored() + (name in wrong) for name in case.graph.outputs}
        return judge(outputs, case.graph, values)

    case, outcome = locate(CASE, examine(CASE), examine)
    return "".join(node.outputs[0] for node in case.graph.nodes), outcome.verdict


@pytest.mark.parametrize(
    ("wrong", "raises", "nodes", "verdict"),
    [
        ("bcdy", "", "ab", Verdict.MISMATCH),
        ("by", "", "ab", Verdict.MISMATCH),
        ("", "c", "abc", Verdict.ERROR),
        ("b", "y", "ab", Verdict.MISMATCH),
    ],
    ids=["spreads", "hidden for a while", "error", "error is an echo"],
)
def test_failure_is_traced_to_the_first_node_that_goes_wrong(wrong, raises, nodes, verdict):
    assert located(wrong, raises) == (nodes, verdict)

"""Screening: choosing a slow compiler's next test by what its quick stage does with several.

TVM imports a graph in a hundredth of the time that it takes to compile it, and most of its faults
are in the importer. A suspect is only a choice of test: the whole run decides whether it fails.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from neuri.abstract.graph import Case
from neuri.abstract.tensor import Shape
from neuri.backends.base import Backend
from neuri.execution.external.client import resolve
from neuri.execution.job import Job
from neuri.generators.builder import Generated
from neuri.generators.features import features, novelty
from neuri.ops import get_op
from neuri.oracles.verdict import Outcome, Verdict
from neuri.triage.signature import message_signature

# So many graphs are screened for each test.
CANDIDATES = 12
# So many tests are spent on one sign of a fault, which may have several causes.
_TESTS_FOR_A_SIGN = 2


def _may_be(sizes: list[int | None], shape: Shape) -> bool:
    pairs = zip(sizes, shape, strict=False)
    return len(sizes) == len(shape) and all(size in (None, right) for size, right in pairs)


class Screen:
    def __init__(
        self,
        backend: Backend,
        seen: Mapping[str, int],
        attempt: Callable[[Generated], Outcome | None],
    ) -> None:
        """`attempt` runs the quick stage. `seen` counts the features and signs that were tested."""
        self._backend, self._seen, self._attempt = backend, Counter(seen), attempt

    def _wrongly_typed(self, test: Generated) -> tuple[Generated, str] | None:
        """Return the test up to the first result whose type the compiler infers wrongly."""
        graph, inputs = test.case
        results = tuple(name for node in graph.nodes for name in node.outputs)
        exposed = Case(replace(graph, outputs=results), inputs)
        try:
            inferred = resolve(self._backend).inferred_types(Job.of(exposed, self._backend).model)
        except Exception:
            return None
        for name, (dtype, sizes) in zip(results, inferred, strict=False):
            wanted, node = graph.types[name], graph.producer(name)
            assert node
            is_other_shape = sizes is not None and not _may_be(sizes, wanted.shape)
            if is_other_shape or dtype not in (None, wanted.dtype.numpy.name):
                aspect = "shape" if is_other_shape else "dtype"
                sign = f"wrong {aspect} of {get_op(node.op).kind} with {sorted(node.attrs)}"
                return Generated(exposed.computing([name]), test.values), sign
        return None

    def choose(self, candidates: Iterable[Generated]) -> tuple[Generated, tuple[str, ...]]:
        """Return the first test with a new sign of a fault, or else the most novel with no sign.

        With it comes its sign, if it has one.
        """
        clean = []
        for test in candidates:
            outcome = self._attempt(test)
            if outcome and outcome.verdict is not Verdict.ERROR:
                continue
            if outcome:
                # One message may come from the converters of several operators.
                kinds = {get_op(node.op).kind for node in test.case.graph.nodes}
                named = sorted(kind for kind in kinds if any(kind in at for at in outcome.stack))
                suspect = test, f"{message_signature(self._backend, outcome)} {named}"
            elif found := self._wrongly_typed(test):
                suspect = found
            else:
                clean.append(test)
                continue
            if self._seen[sign := suspect[1]] < _TESTS_FOR_A_SIGN:
                self._seen[sign] += 1
                return suspect[0], (sign,)
        return max(clean or [test], key=lambda each: novelty(features(each), self._seen)), ()

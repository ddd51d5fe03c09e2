"""`repro.py`: a script that needs only the compiler, and fails for as long as the bug lives."""

import dataclasses
from functools import cache
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from neuri.abstract.graph import Case
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.outputs import OutputKind
from neuri.backends.base import Backend, Script
from neuri.backends.specs import eager_of
from neuri.execution.job import Job
from neuri.formats.base import ModelScript
from neuri.formats.python.literals import UNPACK, assigned, literal, quoted
from neuri.formats.registry import get_format
from neuri.ops import op_types
from neuri.oracles.base import Values
from neuri.oracles.compare import allowed
from neuri.oracles.registry import oracle_of
from neuri.oracles.verdict import Aspect, Outcome, Verdict
from neuri.triage.eager_reproducer import against_eager

# The script prints this, and nothing else does, when it sees a bug.
MARKER = "BUG:"


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("neuri.triage"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    # A comment is one line of ASCII, so that a name from a model cannot become code.
    environment.filters |= {"quoted": quoted, "comment": lambda text: ascii(text)[1:-1]}
    environment.globals["marker"] = MARKER
    return environment


def _through_neuri(backend: Backend, model: ModelScript) -> Script:
    """Make the Script of a plug-in, which calls its `compile`."""
    fields = {k: v for k, v in dataclasses.asdict(backend.spec).items() if k != "python"}
    lines = [
        f"backend = create(BackendSpec(**{fields!a}))",
        "backend.load()",
        f"results = backend.compile({model.argument}, backend.level, lambda stage: None)(inputs)",
        "return [plain(np.asarray(result)) for result in results]",
    ]
    imports = [
        "# This back end is a plug-in with no script of its own, so neuri is needed to run it.",
        model.argument_imports,
        "from neuri.backends.base import BackendSpec",
        "from neuri.backends.registry import create",
        "from neuri.oracles.compare import plain",
    ]
    return Script("\n".join(filter(None, imports)), "\n".join(lines))


def _tolerance(value: BoundedValue, is_wrong_by: float) -> str:
    """Write a tolerance: one number where that still shows the bug, else one for each element."""
    stored = value.stored().astype(np.float64)
    with np.errstate(all="ignore"):
        lo, hi = allowed(value)
        reach = np.maximum(stored - lo, hi - stored)
        reach = np.where(np.isfinite(reach) & value.determined(), reach, np.inf)
        reach = reach if value.special is None else np.where(value.special, 0.0, reach)
    if reach.max() * 1.2 < is_wrong_by:
        return str(float(f"{reach.max() * 1.1:.1e}"))
    # Rounded up.
    return literal(np.asarray(reach * 1.000001, np.float32))


def _labels(job: Job) -> dict[tuple[OutputKind, str], str]:
    """Name each array that a run returns. An output may have the name of a gradient."""
    labels: dict[tuple[OutputKind, str], str] = {}
    for kind, tensor in job.returned():
        label = kind.label(tensor)
        while kind is not OutputKind.RESULT and label in job.outputs:
            label += "_"
        labels[kind, tensor] = label
    return labels


def _checks(job: Job, outcome: Outcome, outputs: Values) -> dict[str, Any]:
    """Return the template's variables for what the script compares."""
    labels, expected = _labels(job), dict(outputs)
    wrong = labels.get((outcome.output_kind, outcome.output))
    if wrong and wrong not in expected and outcome.expected is not None:
        expected = {wrong: outcome.expected} | expected
    return {
        "names": [labels[array] for array in job.returned()],
        "expected": assigned("expected", {n: value.stored() for n, value in expected.items()}),
        "tolerances": {
            name: _tolerance(value, outcome.distance if name == wrong else np.inf)
            for name, value in expected.items()
            if not value.exact and (value.lo != value.hi).any()
        },
        "has_nonfinite": any(value.special is not None for value in expected.values()),
    }


def reproducers(
    backend: Backend, case: Case, outcome: Outcome, expected: Values, title: str, timeout: float
) -> list[str]:
    """Write the scripts to try, the best first.

    A plug-in also gets one that runs through neuri, since it may have no script, or have inherited
    one that does not do what it does.
    """
    job, graph = Job.of(case, backend), case.graph
    limits = {Verdict.TIMEOUT: timeout, Verdict.CRASH: max(10 * timeout, 60)}
    child_seconds = f"{limits[outcome.verdict]:g}" if outcome.verdict in limits else ""
    scripts = []
    is_plain_compile = backend.takes_programs and eager_of(backend) is not backend
    if graph.is_program or (is_plain_compile and not (job.gradients or backend.spec.other_example)):
        variables = {"title": title, "child_seconds": child_seconds}
        scripts = against_eager(_templates(), backend, case, outcome, **variables)
    if graph.is_program and scripts:
        return scripts
    model = get_format(backend.spec.format).script(job.model, graph)
    checks = _checks(job, outcome, expected)

    def render(script: Script, setup: str = "") -> str:
        statements = model.statements + setup
        statements += assigned("inputs", {name: case.inputs[name] for name in graph.inputs})
        if model.example is not None and "example" in script.run:
            other = assigned("example", dict(model.example))
            statements += other if backend.spec.other_example else "example = inputs\n"
        to_array = model.to_array if backend.writes_inputs and "neuri" not in script.imports else ""
        dtype_check = None
        if to_array and outcome.aspect is Aspect.DTYPE and outcome.wrong_result:
            # NumPy cannot tell bfloat16 from float32.
            dtype = model.dtype.format(graph.types[outcome.output].dtype)
            dtype_check = {"name": outcome.output, "dtype": dtype}
        data = [statements, checks["expected"], *checks["tolerances"].values()]
        is_packed = any("unpack(" in text for text in data)
        modules = {
            "base64": is_packed,
            "multiprocessing": child_seconds,
            "os": "os." in script.imports + script.run,
            "sys": True,
            "traceback": True,
            "zlib": is_packed,
        }
        return (
            _templates()
            .get_template("repro.py.jinja")
            .render(
                checks,
                title=title,
                modules=[name for name, is_needed in modules.items() if is_needed],
                script=script,
                model=model,
                unpack=UNPACK if is_packed else "",
                statements=statements,
                provenance=oracle_of(graph).provenance(graph),
                to_array=to_array,
                dtype_check=dtype_check,
                child_seconds=child_seconds,
            )
        )

    own = backend.script(set(op_types(case)))
    scripts += [render(own)] if own else []
    if not type(backend).__module__.startswith("neuri."):
        scripts.append(render(_through_neuri(backend, model), model.argument_setup))
    return scripts

"""`repro.py`: a script that needs only the compiler, and fails for as long as the bug lives."""

import dataclasses
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np

from neuri.abstract.graph import Case
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.source import Source
from neuri.backends.base import Backend, Script
from neuri.execution.job import Job
from neuri.formats.onnx import to_python
from neuri.formats.python.literals import UNPACK, assigned, literal, quoted
from neuri.ops.opaque import opaque_types
from neuri.oracles.compare import allowed
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Outcome, Verdict

# The script prints this, and nothing else does, when it sees a bug.
MARKER = "BUG:"

_CHECK = """\
def main():
    np.set_printoptions(threshold=60, edgeitems=2, linewidth=100)
    for name, want in expected.items():
        print(f"expected {name}: {want.dtype} {list(want.shape)}\\n{want}", flush=True)
    try:
        results = dict(zip(NAMES, run()))
    except Exception:
        traceback.print_exc(file=sys.stdout)
        sys.exit("BUG: a valid model raised an exception")
    for name, want in expected.items():
        got = AS_ARRAY
        print(f"actual {name}: {got.dtype} {list(got.shape)}\\n{got}", flush=True)
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            sys.exit(f"BUG: {name} has the wrong dtype or shape")
        wrong = got != want
        if name in tolerance:
            error = np.abs(got.astype(np.float64) - want)
            wrong = ~(error <= tolerance[name]) & np.isfinite(tolerance[name])NONFINITE
        if wrong.any():
            sys.exit(f"BUG: {wrong.sum()} of the {wrong.size} elements of {name} are wrong")
    print("The results are right.")
"""
_NONFINITE = """
            wrong &= (got != want) & ~(np.isnan(got) & np.isnan(want))"""
_IN_THIS_PROCESS = """\
if __name__ == "__main__":
    main()
"""
_IN_A_CHILD = """\
if __name__ == "__main__":
    # In a child process, so that this one can say how it ended.
    child = multiprocessing.Process(target=main)
    child.start()
    child.join({limit})
    if child.exitcode is None:
        child.kill()
        sys.exit("BUG: no result within {limit} s")
    if child.exitcode not in (0, 1):
        sys.exit(f"BUG: the process died with exit code {{child.exitcode}}")
    sys.exit(child.exitcode)
"""
_TORCH_ARRAY = """results[name].detach().cpu()
        got = (got.float() if got.dtype == torch.bfloat16 else got).numpy()"""


def through_neuri(backend: Backend) -> Script:
    """For a plug-in that brings no script of its own."""
    fields = {k: v for k, v in dataclasses.asdict(backend.spec).items() if k != "python"}
    is_onnx = backend.spec.format == "onnx"
    model = "model.SerializeToString()" if is_onnx else "Source(TEXT, weights, example)"
    lines = [
        f"backend = create(BackendSpec(**{fields!a}))",
        "backend.load()",
        f"results = backend.compile({model}, backend.level, lambda stage: None)(inputs)",
        "return [plain(np.asarray(result)) for result in results]",
    ]
    imports = [
        "# This back end is a plug-in with no script of its own, so neuri is needed to run it.",
        *["from neuri.abstract.source import Source"] * (not is_onnx),
        "from neuri.backends.base import BackendSpec",
        "from neuri.backends.registry import create",
        "from neuri.oracles.compare import plain",
    ]
    return Script("\n".join(imports), "\n".join(lines))


def _comment(text: str) -> str:
    """One line of ASCII, so that a name from a model cannot become code."""
    return f"# {ascii(text)[1:-1]}\n"


def _tolerance(value: BoundedValue, is_wrong_by: float) -> Any:
    """One number where that still shows the bug, or else one for each element."""
    stored = value.stored().astype(np.float64)
    with np.errstate(all="ignore"):
        lo, hi = allowed(value)
        reach = np.maximum(stored - lo, hi - stored)
        reach = np.where(np.isfinite(reach) & value.determined(), reach, np.inf)
        reach = reach if value.special is None else np.where(value.special, 0.0, reach)
    if reach.max() * 1.2 < is_wrong_by:
        return np.float64(f"{reach.max() * 1.1:.1e}")
    # Rounded up.
    return np.asarray(reach * 1.000001, np.float32)


def _expectations(expected: Mapping[str, BoundedValue], outcome: Outcome, opaque: list[str]) -> str:
    tolerances = {
        name: _tolerance(value, outcome.distance if name == outcome.output else np.inf)
        for name, value in expected.items()
        if not value.exact and (value.lo != value.hi).any()
    }
    entries = "".join(
        f"    {quoted(name)}: {literal(reach) if isinstance(reach, np.ndarray) else reach},\n"
        for name, reach in tolerances.items()
    )
    source = (
        f"with the results of {', '.join(opaque)} from unoptimised execution"
        if opaque
        else "without the compiler"
    )
    return (
        _comment(f"Computed in float64 and exact integers, {source}.")
        + assigned("expected", {name: value.stored() for name, value in expected.items()})
        + "# How far rounding may move each result. The others must be equal.\n"
        + (f"tolerance = {{\n{entries}}}\n" if entries else "tolerance = {}\n")
    )


def _model(job: Job, case: Case, script: Script) -> tuple[str, str]:
    """Its imports, and the statements that make it."""
    if not isinstance(job.model, Source):
        return to_python.imports(case.graph), to_python.onnx_source(case.graph)
    text = job.model.text.partition('\n\nif __name__ == "__main__":')[0]
    imports, _, body = text.partition("\n\n")
    body = f"{body.strip()}\n\n\n{assigned('weights', dict(job.model.weights))}"
    return imports, body + f"TEXT = {text!a}\n" * ("TEXT" in script.run)


def reproducer(
    backend: Backend, script: Script, case: Case, outcome: Outcome, title: str, timeout: float
) -> str:
    job, values, spec = Job.of(case, backend), evaluate(case), backend.spec
    expected = {name: values[name] for name in case.graph.outputs}
    if outcome.expected is not None and outcome.output not in expected:
        expected = {outcome.output: outcome.expected} | expected
    model_imports, model = _model(job, case, script)
    data = assigned("inputs", {name: case.inputs[name] for name in case.graph.inputs})
    if isinstance(job.model, Source) and "example" in script.run:
        other = assigned("example", dict(job.model.example))
        data += other if spec.other_example else "example = inputs\n"
    returns_tensors = backend.writes_inputs and "neuri" not in script.imports
    run = script.run
    if returns_tensors and outcome.aspect == "dtype" and outcome.output in case.graph.outputs:
        # NumPy cannot tell bfloat16 from float32.
        at, dtype = case.graph.outputs.index(outcome.output), outcome.expected.dtype
        check = f"assert outputs[{at}].dtype == torch.{dtype}, outputs[{at}].dtype"
        run = run.replace("\nreturn ", f"\n{check}\nreturn ")
    check = _CHECK.replace(
        "AS_ARRAY", _TORCH_ARRAY if returns_tensors else "results[name]"
    ).replace("NAMES", f"[{', '.join(map(quoted, job.outputs))}]")
    has_special = any(value.special is not None for value in expected.values())
    check = check.replace("])NONFINITE", "])" + _NONFINITE * has_special)
    in_child = outcome.verdict in (Verdict.CRASH, Verdict.TIMEOUT)
    hangs = outcome.verdict is Verdict.TIMEOUT
    limit = f"{timeout if hangs else max(10 * timeout, 60):g}"
    statements = model + data + _expectations(expected, outcome, opaque_types(case.graph))
    packed = "unpack(" in statements
    modules = ["base64", "zlib"] * packed + ["multiprocessing"] * in_child + ["sys", "traceback"]
    modules += ["os"] * ("os." in script.imports + script.run)
    heading = [title, "Exits with 1 while the bug lives, and with 0 once it is fixed."]
    imports = [script.imports, "import numpy as np", model_imports]
    parts = [
        "".join(map(_comment, heading))
        + "".join(f"import {name}\n" for name in sorted(modules))
        + "\n"
        + "".join(f"{lines}\n" for lines in imports if lines),
        UNPACK * packed,
        statements,
        f"def run():\n{textwrap.indent(run, '    ')}\n",
        check,
        _IN_A_CHILD.format(limit=limit) if in_child else _IN_THIS_PROCESS,
    ]
    return "\n\n".join(filter(None, parts))

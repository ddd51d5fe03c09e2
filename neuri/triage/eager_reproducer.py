"""A `repro.py` that compares compiled PyTorch with eager mode, as a person would write it."""

import ast

from jinja2 import Environment

from neuri.abstract.graph import Case, Graph
from neuri.abstract.outputs import OutputKind
from neuri.backends.base import Backend
from neuri.execution.job import Job
from neuri.formats.python.literals import UNPACK, assigned
from neuri.formats.registry import get_format
from neuri.ops import op_types
from neuri.oracles.eager import is_number
from neuri.oracles.verdict import Aspect, Outcome, Verdict
from neuri.triage.script_earlier import Earlier

# By the least precise dtype of the graph. They are within what the oracle accepts at once.
_TOLERANCES = {"bfloat16": "rtol=5e-2, atol=2e-2, ", "float16": "rtol=2e-2, atol=1e-2, "}
_USUAL_TOLERANCE = "rtol=1e-3, atol=1e-4, "


def _without_main(text: str) -> str:
    """Return a file's text without its `if __name__ == "__main__"` block."""
    lines = text.splitlines()
    for statement in reversed(ast.parse(text).body):
        if isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
            del lines[statement.lineno - 1 : statement.end_lineno]
    return "\n".join(lines).strip()


def _records(graph: Graph, outcome: Outcome) -> list[str]:
    """List what the script's `run` may collect. An empty name stands for one plain call."""
    has_gradients = any("requires_grad_" in text for g in graph.arguments for text in g.values())
    if outcome.aspect is Aspect.ALIASING:
        return ["aliases"]
    if outcome.output_kind is OutputKind.GRADIENT:
        return ["gradients"]
    if outcome.output_kind is OutputKind.INPUT_AFTER:
        return ["tensors"]
    forward = "outputs" if graph.code or len(graph.arguments) > 1 else ""
    # A compiled graph is cached only after its backward pass, which a later call may depend on.
    may_be_backward = (has_gradients or graph.code) and (
        outcome.verdict is not Verdict.MISMATCH or forward
    )
    return [forward, "gradients"] if may_be_backward else [forward]


def _is_simple(graph: Graph) -> bool:
    """Whether it is called once, on tensors alone, and returns one."""
    texts = [text for given in graph.arguments for text in given.values()]
    is_single = len(graph.arguments) <= 1 and len(graph.outputs) == 1
    return is_single and not graph.code and not any(map(is_number, texts))


def _tolerances(graph: Graph, outcome: Outcome) -> list[str]:
    """List the tolerances to try. The last is PyTorch's own, which holds integers to equality."""
    dtypes = {dtype for dtype, _ in graph.types.values()}
    if not any(dtype.is_float or dtype.is_complex for dtype in dtypes):
        return [""]
    loosest = next((text for name, text in _TOLERANCES.items() if name in dtypes), _USUAL_TOLERANCE)
    return [loosest, ""] if outcome.aspect is Aspect.VALUES and graph.is_program else [loosest]


def _model_text(backend: Backend, case: Case, job: Job) -> str:
    model = get_format(backend.spec.format).script(job.model, case.graph)
    statements = f"{model.statements}{assigned('inputs', case.inputs)}example = inputs"
    if "unpack(" in statements:
        imports = f"import base64\nimport zlib\n\nimport numpy as np\n{model.imports}"
        return f"{imports}\n\n\n{UNPACK}\n\n{statements}"
    return f"import numpy as np\n{model.imports}\n\n\n{statements}"


def against_eager(
    templates: Environment,
    backend: Backend,
    case: Case,
    outcome: Outcome,
    earlier: Earlier,
    **variables: str,
) -> list[str]:
    """Write the scripts to try, the best first, or none if the back end has no script."""
    return [
        script
        for records in _records(case.graph, outcome)
        for script in _scripts(templates, backend, case, outcome, earlier, records, variables)
    ]


def _scripts(
    templates: Environment,
    backend: Backend,
    case: Case,
    outcome: Outcome,
    earlier: Earlier,
    records: str,
    variables: dict[str, str],
) -> list[str]:
    job, graph = Job.of(case, backend), case.graph
    is_function = job.model.variant is not None
    script = backend.program_script() if is_function else backend.script(set(op_types(case)))
    if script is None:
        return []
    text = _without_main(job.model.text) if is_function else _model_text(backend, case, job)
    imports = ["import torch"] if graph.code else []
    imports += ["import os"] if "os." in script.imports + script.run else []
    if is_function and records and not _is_simple(graph):
        imports.append("from torch.utils._pytree import tree_leaves")
    if earlier.functions:
        lines = ["import contextlib", *earlier.imports]
        lines += ["import numpy as np"] if earlier.imports else []
        if earlier.imports and any("unpack(" in source for source in earlier.functions):
            lines += ["import base64", "import zlib"]
            earlier = earlier._replace(functions=[UNPACK.strip(), *earlier.functions])
        known = [*imports, *script.imports.split("\n"), *text.split("\n")]
        imports += [line for line in lines if line not in known]
    if graph.code:
        script = script._replace(imports="\n".join([*imports, script.imports]).strip())
    else:
        # With the file's own imports.
        head, _, body = text.partition("\n\n\n")
        text = "\n".join(filter(None, [head, *imports, script.imports])) + f"\n\n\n{body}"
        script = script._replace(imports="")
    template = templates.get_template("against_eager.py.jinja")
    return [
        template.render(
            variables,
            text=text,
            earlier=earlier,
            script=script,
            is_function=is_function,
            is_simple=_is_simple(graph),
            is_users=bool(graph.code),
            several_calls=len(graph.arguments) > 1,
            returns_inputs=backend.writes_inputs,
            records=records,
            tolerance=tolerance,
        )
        for tolerance in _tolerances(graph, outcome)
    ]

"""The part of a `repro.py` that runs other models first, for a failure that needs them."""

from collections.abc import Callable, Sequence
from textwrap import indent
from typing import NamedTuple

from neuri.abstract.graph import Case
from neuri.backends.base import Backend, Script
from neuri.execution.job import Job
from neuri.formats.python.codegen import MAIN_GUARD
from neuri.formats.python.literals import assigned, quoted
from neuri.formats.registry import get_format

# As in a test, the backward pass is run too, since a graph is cached only after it.
_CALL_PROGRAM = """\
calls = inputs()
for args in calls if isinstance(calls, list) else [calls]:
    args = args if isinstance(args, tuple) else (args,)
    outputs = torch.utils._pytree.tree_leaves(compiled(*args))
    if outputs := [y for y in outputs if torch.is_tensor(y) and y.requires_grad]:
        torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])"""


class Earlier(NamedTuple):
    # The source of one function for each model, and the lines that call them all.
    functions: Sequence[str] = ()
    calls: str = ""
    # The import lines that the functions rely on.
    imports: Sequence[str] = ()


def function(signature: str, body: str) -> str:
    return f"def {signature}:\n{indent(body.strip(), '    ')}"


def definitions(backend: Backend, case: Case, run: str) -> str:
    """Return the statements that define the model and the inputs, as the lines `run` need them."""
    model = get_format(backend.spec.format).script(Job.of(case, backend).model, case.graph)
    text = model.statements + (model.argument_setup if model.argument in run else "")
    text += assigned("inputs", {name: case.inputs[name] for name in case.graph.inputs})
    if model.example is not None and "example" in run:
        other = assigned("example", dict(model.example))
        text += other if backend.spec.other_example else "example = inputs\n"
    return text


def _program(case: Case, text: str, script: Script) -> str:
    if case.graph.code:
        # A user's file may hold statements that a function may not.
        lines = "".join(f"    {quoted(line)}\n" for line in text.splitlines(keepends=True))
        text = f'names = {{"__name__": "earlier"}}\nexec(\n{lines}    , names\n)\n'
        text += 'fn, inputs = names["fn"], names["inputs"]\nimport torch\n'
    else:
        text = text.partition(MAIN_GUARD)[0]
    return "\n".join(filter(None, [script.imports, text.strip() + "\n", script.run, _CALL_PROGRAM]))


def earlier_models(
    backend: Backend, cases: Sequence[Case], script_of: Callable[[Case], Script | None]
) -> Earlier:
    """Write the functions that run the cases, each with the Script that `script_of` gives it."""
    functions, imports = [], []
    for number, case in enumerate(cases, 1):
        model, program_script = Job.of(case, backend).model, backend.program_script()
        if case.graph.is_program and backend.takes_programs and program_script:
            body = _program(case, model.text, program_script)
        elif script := script_of(case):
            imports += [script.imports]
            imports += get_format(backend.spec.format).script(model, case.graph).imports.split("\n")
            body = definitions(backend, case, script.run) + script.run
        else:
            continue
        functions.append(function(f"earlier_{number}()", body.replace("\n\n\n", "\n\n")))
    if not functions:
        return Earlier()
    names = [text[len("def ") : text.index("(")] for text in functions]
    # A script that only compiles ends its run with `sys.exit`.
    ignored = "Exception" if backend.runs else "Exception, SystemExit"
    calls = (
        "# The failure needs a process that has run other models, however those ended.\n"
        f"for run_earlier in [{', '.join(names)}]:\n"
        f"    with contextlib.suppress({ignored}):\n"
        "        run_earlier()\n"
    )
    if any("set_grad_enabled" in text for text in functions):
        calls += "    torch.set_grad_enabled(True)\n"
    return Earlier(functions, calls, [line for line in dict.fromkeys(imports) if line])

"""`repro.py`: a script that needs only the compiler, and fails for as long as the bug lives."""

import ast
import dataclasses
import re
import textwrap
from collections.abc import Callable, Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from neuri.abstract.graph import Case
from neuri.backends.adapter_faults import PANIC
from neuri.backends.base import Backend, Script
from neuri.backends.specs import eager_of, storable
from neuri.execution.job import Job
from neuri.formats.base import ModelScript
from neuri.formats.python.literals import UNPACK, quoted
from neuri.formats.registry import get_format
from neuri.ops import op_types
from neuri.oracles.base import Values
from neuri.oracles.registry import oracle_of
from neuri.oracles.verdict import Aspect, Outcome, Verdict
from neuri.triage.eager_reproducer import against_eager
from neuri.triage.script_checks import checks_of, shown_name
from neuri.triage.script_earlier import definitions, earlier_models, function

# The script prints this, and nothing else does, when it sees a bug.
MARKER = "BUG:"
_WIDTH = 100
# A script imports each of these if it uses it.
_MODULES = ("base64", "contextlib", "multiprocessing", "os", "sys", "traceback", "zlib")
_FOLDERS = re.compile(r"(?<![\w:/.])(/[\w.+@-]+){2,}/")


def _comment(text: str) -> str:
    """Return one line of ASCII, so that a name from a model cannot become code."""
    return ascii(text)[1:-1]


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("neuri.triage"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"quoted": quoted, "comment": _comment}
    environment.globals["marker"] = MARKER
    return environment


def _heading(title: str) -> str:
    """Write the title as a comment, without the folders of any path in it."""
    text = _comment(_FOLDERS.sub("", title))
    # Python reads a file's encoding from a comment in its first two lines.
    text = re.sub(r"coding([:=])", r"coding \1", text)
    return textwrap.fill(text, _WIDTH, initial_indent="# ", subsequent_indent="# ")


def _is_plug_in(backend: Backend) -> bool:
    return not type(backend).__module__.startswith("neuri.")


def _through_neuri(backend: Backend, model: ModelScript) -> Script:
    """Make the Script of a plug-in, which calls its `compile`."""
    spec = storable(backend.spec)
    usual = dataclasses.asdict(type(spec)("", python=spec.python))
    fields = [f"{k}={v!a}" for k, v in dataclasses.asdict(spec).items() if v != usual[k]]
    imports = [
        "# This back end is a plug-in with no script of its own, so neuri is needed to run it.",
        *model.argument_imports.splitlines(),
        "from neuri.backends.base import BackendSpec",
        "from neuri.backends.registry import create",
        "from neuri.oracles.compare import plain",
        "",
        "spec = BackendSpec(",
        *[f"    {field}," for field in fields],
        ")",
        "backend = create(spec)",
        "backend.load()",
        "",
    ]
    lines = [
        f"compiled = backend.compile({model.argument}, backend.level, lambda stage: None)",
        *backend.first_run_lines("compiled(first)"),
        "return [plain(np.asarray(result)) for result in compiled(inputs)]",
    ]
    return Script("\n".join(imports), "\n".join(lines))


def _inlined(body: str) -> str | None:
    """Return a function's body as statements that set `results`, if it returns only at its end."""
    statements = ast.parse(body).body
    simple = [each for each in statements if not isinstance(each, ast.FunctionDef)]
    returns = [node for each in simple for node in ast.walk(each) if isinstance(node, ast.Return)]
    if returns != statements[-1:]:
        return None
    start, _, end = f"\n{body}".rpartition("\nreturn ")
    return f"{start}\nresults = {end}".strip()


def _with_head(title: str, imports: Sequence[str], body: str, always: Sequence[str]) -> str:
    """Put the title, and all imports that the body needs, before it."""
    lines = [text for text in dict.fromkeys(imports) if text]
    body = f"\n{UNPACK}\n\n{body}" if "unpack(" in body else body
    used = {*always, *re.findall(r"(?<![\w.])(\w+)\.\w", "\n".join([*lines, body]))}
    modules = "".join(f"import {name}\n" for name in _MODULES if name in used)
    head = f"{_heading(title)}\n# Exits with 1 while the bug lives, and with 0 once it is fixed.\n"
    head += f"{modules}\n" if modules else ""
    gap = "\n\n" if body.startswith(("class ", "def ")) else "\n"
    return head + "".join(f"{line}\n" for line in lines) + gap + body


def _against_expected(
    backend: Backend,
    case: Case,
    outcome: Outcome,
    expected: Values,
    earlier: Sequence[Case],
    script_of: Callable[[Sequence[Case]], Script | None],
    variables: dict[str, str],
) -> list[str]:
    """Write the script that compares with stored values, or none if there is no Script."""
    job, graph = Job.of(case, backend), case.graph
    model = get_format(backend.spec.format).script(job.model, graph)
    # A model that is one value can share its function with the earlier ones.
    shares_run = bool(earlier) and model.example is None
    if not (script := script_of([case, *earlier] if shares_run else [case])):
        return []
    call = Script("", "run(model, inputs)")
    before = earlier_models(backend, earlier, lambda c: call if shares_run else script_of([c]))

    # A plug-in's lines may rely on having a function to themselves.
    is_inlined = not (shares_run or _is_plug_in(backend) or variables["child_seconds"])
    run, functions = _inlined(script.run) if is_inlined else None, list(before.functions)
    if run is None:
        signature = call.run if shares_run else "run()"
        run, functions = f"results = {signature}", [function(signature, script.run), *functions]

    checks = checks_of(job, outcome, expected)
    to_array = model.to_array if backend.writes_inputs and "neuri" not in script.imports else ""
    dtype_check = None
    if to_array and outcome.aspect is Aspect.DTYPE and outcome.wrong_result:
        # NumPy cannot tell bfloat16 from float32.
        dtype = model.dtype.format(graph.types[outcome.output].dtype)
        dtype_check = {"position": graph.outputs.index(outcome.output), "dtype": dtype}
    results = [f"{shown_name(y, at)} as {graph.types[y]}" for at, y in enumerate(graph.outputs)]
    body = (
        _templates()
        .get_template("repro.py.jinja")
        .render(
            variables,
            statements=definitions(backend, case, script.run),
            functions=functions,
            earlier=before,
            run=run,
            catches=outcome.verdict is not Verdict.MISMATCH,
            caught="BaseException" if outcome.message.startswith(PANIC) else "Exception",
            promised=textwrap.shorten(f"expected: {', '.join(results)}", _WIDTH - 30),
            checks=checks,
            provenance=oracle_of(graph).provenance(graph),
            to_array=to_array,
            dtype_check=dtype_check,
        )
    )
    imports = [script.imports, "import numpy as np", *model.imports.split("\n"), *before.imports]
    return [_with_head(variables["title"], imports, body, ["os"] if _is_plug_in(backend) else [])]


def reproducers(
    backend: Backend,
    case: Case,
    outcome: Outcome,
    expected: Values,
    title: str,
    timeout: float,
    earlier: Sequence[Case] = (),
) -> list[str]:
    """Write the scripts to try, the best first.

    Each first runs the `earlier` models in the same process, whatever comes of them. A plug-in also
    gets one that runs through neuri, since it may have no script, or have inherited one that does
    not do what it does.
    """
    job, graph = Job.of(case, backend), case.graph
    limits = {Verdict.TIMEOUT: timeout, Verdict.CRASH: max(10 * timeout, 60)}
    # The earlier models have their own time.
    seconds = limits.get(outcome.verdict, 0) + timeout * len(earlier)
    child_seconds = f"{seconds:g}" if outcome.verdict in limits else ""

    def own(cases: Sequence[Case]) -> Script | None:
        return backend.script({kind for each in cases for kind in op_types(each)})

    def through_neuri(cases: Sequence[Case]) -> Script:
        return _through_neuri(backend, get_format(backend.spec.format).script(job.model, graph))

    scripts = []
    is_plain_compile = backend.takes_programs and eager_of(backend) is not backend
    if graph.is_program or (is_plain_compile and not (job.gradients or backend.spec.other_example)):
        before = earlier_models(backend, earlier, lambda each: own([each]))
        variables = {"heading": _heading(title), "child_seconds": child_seconds}
        scripts = against_eager(_templates(), backend, case, outcome, before, **variables)
    if graph.is_program and scripts:
        return scripts
    variables = {"title": title, "child_seconds": child_seconds}
    expected = oracle_of(graph).relaxed(case, expected, job.numerics)
    for way in (own, through_neuri) if _is_plug_in(backend) else (own,):
        scripts += _against_expected(backend, case, outcome, expected, earlier, way, variables)
    return scripts

"""Run models on a back end and judge the results. Exit 1 means a bug, and 3 unsupported."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from neuri.analysis.driving import native_weights
from neuri.analysis.execute import Judgement, execute
from neuri.analysis.subject import load_subject
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create, eager_of
from neuri.backends.sandbox import Sandbox
from neuri.cli import options
from neuri.cli.backend_keys import backend_specs, check_backend_keys
from neuri.cli.console import say, warn
from neuri.cli.launch import BUG, OK, UNSUPPORTED, USAGE, Command, gravest, launch
from neuri.cli.schema import BackendKeys, Config
from neuri.errors import UsageError
from neuri.formats.model_file import ModelFile, open_model
from neuri.fuzzer.findings import stored_backend
from neuri.oracles.verdict import Verdict


def _specs(config: Config, file: ModelFile) -> tuple[BackendSpec, ...]:
    """With no back end named, a finding replays on its own."""
    stored = stored_backend(file.folder)
    specs = backend_specs(config, file.model_type)
    if stored is None:
        return specs
    if config.backend != BackendKeys():
        # A wrong gradient shows only when gradients are computed.
        gradients = specs[0].gradients or (stored.gradients and create(specs[0]).has_gradients)
        return (replace(specs[0], gradients=gradients), *specs[1:])
    # A report folder may come from anyone, and must not choose code to run.
    if stored.type.endswith(".py") or stored.python:
        keys = f"backend.type={stored.type}" + f" backend.python={stored.python}" * bool(
            stored.python
        )
        raise UsageError(f"{file.path} was found with code outside neuri; name it: {keys}")
    return (stored, *specs[1:])


def _describe(judgement: Judgement, sandbox: Sandbox, alone: bool) -> str:
    backend, outcome, against = judgement
    head = f"  {backend.describe(sandbox.version(backend.spec))}: {outcome.verdict}"
    if outcome.verdict is Verdict.PASS:
        unjudged = "it runs, but there is no oracle file and no cmp.with to compare with"
        return f"{head}: " + (
            f"agrees with {against}" if against else unjudged if alone else "it runs"
        )
    head += f" against {against}" if against else f" in the {outcome.stage} stage"
    return "\n    ".join([head, *outcome.message.splitlines()])


def _exit_code(judgements: list[Judgement]) -> int:
    verdicts = [judgement.outcome.verdict for judgement in judgements]
    if any(verdict.is_bug for verdict in verdicts):
        return BUG
    # A second back end that lacks the model matters only if nothing else could judge the first.
    return UNSUPPORTED if Verdict.UNSUPPORTED in verdicts and not judgements[0].against else OK


def run(config: Config) -> int:
    check_backend_keys(config)
    paths = [options.path(text) for text in options.listed(config.model.path)]
    if not paths:
        raise UsageError("name a model, as in model.path=neuri_output/model.onnx")
    raw_input = None if config.cmp.raw_input is None else options.path(config.cmp.raw_input)
    seed, codes = options.seed("mgen.seed", config.mgen.seed), []
    sandboxes: dict[str, Sandbox] = {}
    with ExitStack() as stack:
        for path in paths:
            try:
                file = open_model(path)
                specs = _specs(config, file)
                if repr(specs) not in sandboxes:
                    # A user's model may be far larger than a generated one.
                    timeout = options.test_timeout(config, specs, factor=3)
                    sandboxes[repr(specs)] = stack.enter_context(Sandbox(specs, timeout))
                sandbox = sandboxes[repr(specs)]
                backends = [create(spec) for spec in specs]
                weights = partial(native_weights, sandbox, eager_of(backends[0]))
                subject = load_subject(file, config.cmp.oracle, raw_input, seed, weights)
                judgements = execute(subject, sandbox, backends)
            except UsageError as error:
                warn(f"error: {error}")
                codes.append(USAGE)
                continue
            say(str(path))
            for note in subject.notes:
                say(f"  note: {note}")
            for judgement, asked in zip(judgements, backends, strict=True):
                if judgement.backend is not asked:
                    say(f"  note: {asked.name} is not at fault, since this fails uncompiled too")
                say(_describe(judgement, sandbox, alone=len(specs) == 1))
            codes.append(_exit_code(judgements))
    return gravest(codes)


COMMAND = Command("model_exec", run, Config(), __doc__)

if __name__ == "__main__":
    sys.exit(launch(COMMAND))

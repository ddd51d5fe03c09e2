"""Run models on a back end and judge the results. Exit 1 means a bug, and 3 unsupported."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from contextlib import ExitStack

from neuri.analysis.execute import Judgement, execute
from neuri.analysis.subject import load_subject
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.backends.sandbox import Sandbox
from neuri.cli import options
from neuri.cli.console import say, warn
from neuri.cli.launch import BUG, OK, UNSUPPORTED, USAGE, Command, gravest, launch
from neuri.cli.schema import BackendKeys, Config
from neuri.errors import UsageError
from neuri.fuzzer.findings import stored_backend
from neuri.oracles.verdict import Verdict


def _specs(config: Config, path: Path) -> tuple[BackendSpec, ...]:
    """With no back end named, a finding replays on its own."""
    specs = options.backend_specs(config)
    stored = stored_backend(path) if config.backend == BackendKeys() else None
    if stored is None:
        return specs
    if stored.type.endswith(".py"):
        # A report folder may come from anyone, and must not choose code to run.
        raise UsageError(
            f"{path} was found with a plug-in file; name it: backend.type={stored.type}"
        )
    return (stored, *specs[1:])


def _describe(judgement: Judgement, version: str, alone: bool) -> str:
    spec, outcome, against = judgement
    head = f"  {create(spec).describe(version)}: {outcome.verdict}"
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
    options.backend_specs(config)
    paths = [options.path(text) for text in options.listed(config.model.path)]
    if not paths:
        raise UsageError("name a model, as in model.path=neuri_output/model.onnx")
    raw_input = None if config.cmp.raw_input is None else options.path(config.cmp.raw_input)
    seed, codes = options.seed("mgen.seed", config.mgen.seed), []
    sandboxes: dict[str, Sandbox] = {}
    with ExitStack() as stack:
        for path in paths:
            try:
                specs = _specs(config, path)
                if repr(specs) not in sandboxes:
                    # A user's model may be far larger than a generated one.
                    timeout = options.test_timeout(config, specs, factor=3)
                    sandboxes[repr(specs)] = stack.enter_context(Sandbox(specs, timeout))
                sandbox = sandboxes[repr(specs)]
                subject = load_subject(path, config.cmp.oracle, raw_input, seed)
                judgements = execute(subject, sandbox, specs)
            except UsageError as error:
                warn(f"error: {error}")
                codes.append(USAGE)
                continue
            say(str(path))
            for note in subject.notes:
                say(f"  note: {note}")
            for judgement, version in zip(judgements, sandbox.versions, strict=True):
                say(_describe(judgement, version, alone=len(specs) == 1))
            codes.append(_exit_code(judgements))
    return gravest(codes)


COMMAND = Command("model_exec", run, Config(), __doc__)

if __name__ == "__main__":
    sys.exit(launch(COMMAND))

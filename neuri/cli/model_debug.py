"""Time a model's kernels or nodes, fetch its tensors, and name the first node that goes wrong."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

import json
from dataclasses import replace
from typing import Any

import numpy as np

from neuri.abstract.graph import InvalidGraph, Node
from neuri.abstract.tensor import Arrays
from neuri.analysis import profiling
from neuri.analysis.first_divergence import Divergence, Locator
from neuri.analysis.loaded_model import LoadedModel
from neuri.analysis.run_model import Execution
from neuri.analysis.user_function import ProgramLocator, traced
from neuri.api.replay import case_for, opened
from neuri.api.sandboxes import Sandboxes
from neuri.backends.base import Backend
from neuri.cli.hydra_app import BUG, OK, UNSUPPORTED, Command, launch
from neuri.cli.output.console import plural, print_table, printable, say, warn
from neuri.config import settings
from neuri.config.backends import check_backend_keys
from neuri.config.schema import Config, DebugKeys
from neuri.errors import UsageError, closest, unknown
from neuri.execution.executor import Executor
from neuri.formats import dot
from neuri.formats.model_file import open_model
from neuri.formats.storage.case_dir import replace_files
from neuri.formats.storage.oracle_file import npz_bytes
from neuri.ops.opaque import listed
from neuri.oracles.compare import plain
from neuri.oracles.verdict import Outcome, Verdict

_WAYS = ("kernel", "node")
_INDEX = "debug.json"


def _schedule(keys: DebugKeys) -> profiling.Schedule:
    if keys.by not in (None, *_WAYS):
        raise unknown("debug.by", str(keys.by), _WAYS)
    if keys.warmup < 0 or not 0 <= keys.min_time < float("inf"):
        raise UsageError("debug.warmup and debug.min_time must be 0 or more")
    return profiling.Schedule(
        keys.warmup, settings.positive("debug.repeat", keys.repeat), keys.min_time
    )


def _wanted(loaded: LoadedModel, nodes: tuple[Node, ...], name: str) -> tuple[str, ...]:
    """Return the results of the node of that name, or else the tensor."""
    known: dict[str, tuple[str, ...]] = {
        result: (result,) for node in nodes for result in node.outputs
    }
    known |= {loaded.name_of(node): node.outputs for node in nodes}
    if name not in known:
        near = closest(name, known)
        advice = f"did you mean {near!r}?" if near else "debug.by=node lists the names"
        raise UsageError(f"debug.node: the model has no node or result {name!r}; {advice}")
    return known[name]


def _timed(
    way: str | None,
    schedule: profiling.Schedule,
    loaded: LoadedModel,
    executor: Executor,
    backend: Backend,
    ran: bool,
) -> tuple[str, profiling.Runs]:
    if ran and way != "node":
        job = Execution(loaded, executor).job(backend)
        if runs := profiling.kernel_runs(executor, backend, job, schedule):
            return "kernel", runs
        if way:
            raise UsageError(f"{backend.describe()} does not show its kernels; use debug.by=node")
    return "node", profiling.node_runs(executor, backend, loaded, schedule)


def _print_timings(way: str, runs: profiling.Runs, rows: list[profiling.Timing]) -> None:
    cells = [
        (row.name, row.operator, f"{row.seconds * 1e3:.3f}", f"{row.share:.1%}", list(row.shape))
        for row in rows
    ]
    print_table([way, "operator", "ms", "share", "shape"], cells, ["ms", "share"])
    total = sum(row.seconds for row in rows) * 1e3
    alone = ", each alone and with the cost of a call" if way == "node" else ""
    count = plural(len(runs), "run")
    say(f"{plural(len(rows), way)}{alone}: {total:.3f} ms, by the median of {count}.")


def _print_divergence(
    loaded: LoadedModel, found: Divergence | None, against: str, is_bug: bool
) -> None:
    if found is None:
        doubt = f", but runtimes differ on {listed(loaded.disputed)}" if loaded.disputed else ""
        return say(printable(f"No node diverges from {against}{doubt}."))
    heading = "The first node that diverges" if is_bug else "The first node that drifts"
    say(printable(f"{heading} from {against}: {loaded.label(found.node)}"))
    say(printable(f"  {found.outcome.verdict}: {found.outcome.message.partition(chr(10))[0]}"))
    if not is_bug:
        say("  It is right with only its nearest nodes, so this may be rounding that has added up.")
    elif found.is_hidden:
        say("  The failure goes when every result is an output, so a fusion is likely at fault.")


def _fetched(tensors: Arrays | Outcome, names: tuple[str, ...] | None) -> Arrays:
    if isinstance(tensors, Outcome):
        warn(f"warning: no tensor could be fetched, since the run ends in {tensors.verdict}")
        return {}
    return {name: plain(data) for name, data in tensors.items() if names is None or name in names}


def _taken_apart(loaded: LoadedModel, executor: Executor, backend: Backend) -> LoadedModel:
    """Return a user's function as the graph of its calls, and any other model as it is."""
    if not (loaded.case and loaded.case.graph.code):
        return loaded
    try:
        case = traced(executor, backend.spec, loaded.case)
    except InvalidGraph as error:
        raise UsageError(f"{loaded.file.path} cannot be taken apart: {error}") from error
    notes = [*loaded.notes, "these are the calls of a trace; model_exec compiles it as written"]
    values = executor.evaluate(backend.spec, case)
    return replace(loaded, case=case, values=values, inputs=case.inputs, notes=notes)


def run(config: Config) -> int:
    check_backend_keys(config)
    keys, path = config.debug, settings.one_model(config)
    folder, picture, schedule = settings.path(keys.save), settings.picture(config), _schedule(keys)
    with Sandboxes(config) as sandboxes:
        loaded, executor, (backend, *others) = opened(config, open_model(path), sandboxes)
        loaded = _taken_apart(loaded, executor, backend)
        case, execution = case_for(loaded, "taken apart"), Execution(loaded, executor)
        wanted = _wanted(loaded, case.graph.nodes, keys.node) if keys.node else ()
        if not backend.runs:
            raise UsageError(f"{backend.describe()} cannot run a model on this machine")
        answers = [execution.outputs(each, case) for each in (backend, *others)]
        for each, answer in zip((backend, *others), answers, strict=True):
            is_lacking = isinstance(answer, Outcome) and answer.verdict is Verdict.UNSUPPORTED
            if isinstance(answer, Outcome) and (is_lacking or each is not backend):
                say(f"{each.name} cannot run {path}: {each.gist(answer.message)}")
                return UNSUPPORTED
        say(f"{path} on {backend.describe(executor.version(backend.spec))}")
        for note in loaded.notes:
            say(f"note: {printable(note)}")
        way, runs = _timed(
            keys.by, schedule, loaded, executor, backend, isinstance(answers[0], dict)
        )
        _print_timings(way, runs, rows := profiling.table_of(runs))
        locator: Locator | ProgramLocator = (
            ProgramLocator(executor, backend.spec, case)
            if case.graph.is_program
            else execution.locator(backend, *others)
        )
        found, tensors = locator.first(answers[0]), locator.tensors
    is_bug = bool(
        found and (found.small or others or found.outcome.verdict is not Verdict.MISMATCH)
    )
    oracle = "eager mode" if case.graph.is_program else ""
    against = oracle or (others[0].describe() if others else "the reference")
    _print_divergence(loaded, found, against, is_bug)
    files = {"trace.json": json.dumps(profiling.chrome_trace(runs)).encode()}
    if keys.dump:
        files["tensors.npz"] = npz_bytes(case.inputs | _fetched(tensors, None))
    if wanted:
        files["node.npz"] = npz_bytes(arrays := _fetched(tensors, wanted))
        for name, data in arrays.items():
            say(printable(f"{name}: {data.dtype} {list(data.shape)}"))
            say(np.array2string(data, threshold=60, edgeitems=2))
    if picture:
        files.update([dot.draw(case.graph, picture, found and found.node)])
    report: dict[str, Any] = {"by": way, "runs": len(runs), "timings": [r._asdict() for r in rows]}
    report["divergence"] = found and {
        "node": loaded.name_of(found.node),
        "outputs": found.node.outputs,
        "verdict": found.outcome.verdict,
        "message": found.outcome.message,
        "confirmed": is_bug,
        "hidden_when_exposed": found.is_hidden,
    }
    names = replace_files(folder, _INDEX, {"format": 1, **report}, files)
    settings.write_json_if_asked(config, report)
    say(f"Wrote {', '.join(names)} to {folder}")
    if "graph.dot" in names:
        warn(dot.INSTALL_HINT)
    return BUG if is_bug else OK


COMMAND = Command("model_debug", run, Config(), __doc__)

if __name__ == "__main__":
    sys.exit(launch(COMMAND))

"""Saying which passes a campaign has reached, and what it takes from a model to reach more."""

from collections import Counter
from collections.abc import Sequence

from neuri.cli.output.console import plural, say
from neuri.fuzzer.target import Target, TargetSettings
from neuri.ops import op_types
from neuri.report.summary import BackendCounts

_NAMED_KINDS = 4


def say_blocks(targets: Sequence[TargetSettings]) -> None:
    """Say which pieces of the user's model the tests are made from."""
    blocks = next((target.blocks for target in targets if target.blocks), ())
    if blocks:
        say(f"Took {plural(len(blocks), 'block')} of the model, at small sizes:")
    for case, last in blocks:
        kinds = ", ".join(kind for kind, _ in Counter(op_types(case)).most_common(_NAMED_KINDS))
        say(f"  up to {last}: {plural(len(case.graph.nodes), 'node')}, mostly {kinds}")


def reached(counts: BackendCounts) -> str:
    """Return a count such as `61 of 76`, or nothing for a back end that cannot tell."""
    total = len(counts.passes)
    return f"{total - len(counts.unreached)} of {total}" if total else ""


def reach_line(target: Target) -> str:
    """Describe the reach for the live panel: of the aimed passes, or else what is missing."""
    counts = target.counts
    if target.aim.names:
        shares = {name: counts.passes[name] / max(counts.sampled, 1) for name in target.aim.names}
        return ", ".join(f"{name} in {share:.0%}" for name, share in shares.items())
    missing = f"; not yet {', '.join(counts.unreached)}" if counts.unreached else ""
    return f"{reached(counts)} reached{missing}"


def conclude_reach(target: Target, lists_unreached: bool) -> None:
    counts, tests = target.counts, plural(target.counts.sampled, "sampled test")
    for name in target.aim.names:
        if count := counts.passes[name]:
            share = count / counts.sampled
            say(f"{name} changed {count:,} of {target.name}'s {tests} ({share:.0%}).")
        else:
            say(f"{name} was not reached: it changed none of {target.name}'s {tests}.")
            say("  If a model of yours makes it fire, give that as mgen.from_model.")
    if target.beside_the_aim:
        failures = plural(target.beside_the_aim, "failure")
        say(f"Not examined: {failures} that also came without those passes.")
    if lists_unreached and counts.sampled and not target.aim.names:
        missing = f" Not reached: {', '.join(counts.unreached)}." if counts.unreached else ""
        say(f"{reached(counts)} passes changed any of {tests}.{missing}")

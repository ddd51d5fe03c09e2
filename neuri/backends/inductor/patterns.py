"""Inductor's patterns: their names, and which of them a compile applies."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from neuri.backends.inductor.patching import replaced

_KINDS = ("LoweringPatternEntry", "GraphPatternEntry", "ReplacementPatternEntry")
# One pattern is registered again for each dtype, for training, and for a batch of one.
_VARIANT = re.compile(r"^_+|_(half|mask_fp32|bs1|training|inference)")


def _name(entry: Any) -> str:
    handler = getattr(entry, "handler", None)
    name = getattr(entry, "pattern_name", None) or getattr(handler, "__name__", "")
    # Some handlers are all called `fn`, and the function that makes each tells them apart.
    name = handler.__qualname__.partition(".")[0] if handler and name == "fn" else name
    return _VARIANT.sub("", name)


def registered() -> list[str]:
    """Return the names of the patterns that are tried on every graph."""
    from torch._inductor.fx_passes import joint_graph, post_grad

    groups = [*joint_graph.pass_patterns, *post_grad.pass_patterns]
    groups += [joint_graph.early_patterns] if hasattr(joint_graph, "early_patterns") else []
    entries = [entry for group in groups for each in group.patterns.values() for entry in each]
    return sorted(set(map(_name, entries)) - {""})


@contextmanager
def recording(applied: set[str]) -> Iterator[None]:
    """Add the name of each pattern that is applied meanwhile."""
    from torch._inductor import pattern_matcher

    def watched(apply: Any) -> Any:
        def recorded(entry: Any, *arguments: Any) -> Any:
            applied.add(_name(entry))
            return apply(entry, *arguments)

        return recorded

    with ExitStack() as stack:
        for kind in (getattr(pattern_matcher, name) for name in _KINDS):
            stack.enter_context(replaced(kind, "apply", watched(kind.apply)))
        yield

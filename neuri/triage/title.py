"""A finding's title: its trigger in words."""

import re
import textwrap
from collections.abc import Sequence

from neuri.abstract.usage import RUN_TIME
from neuri.formats.registry import get_format
from neuri.ops import get_op
from neuri.oracles.verdict import Aspect
from neuri.reduction.needs import FURTHER_RESULT, INFINITY, NAN
from neuri.triage.diagnosis import Condition, Diagnosis
from neuri.triage.signature import KnownBy, headline, symptom_of
from neuri.util.local_paths import without_local_paths

_LONGEST_HEADLINE = 120
_MOST_NAMED = 5
_NAMESPACE = re.compile(r"^(core|python)\.")


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _call_names(found: Diagnosis, kinds: Sequence[str]) -> str:
    """Name the operators as the users of the model's format do."""
    graph, form = found.case.graph, get_format(found.spec.format)
    own = {get_op(node.op).kind: form.call_name(graph, node) for node in reversed(graph.nodes)}
    plain = (_NAMESPACE.sub("", own.get(kind) or kind) for kind in kinds)
    names = list(dict.fromkeys(plain))
    more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
    return " + ".join(names[:_MOST_NAMED]) + more


def _symptom(found: Diagnosis) -> str:
    if found.is_slow:
        return f"Slow {found.outcome.stage}"
    symptom = symptom_of(found.outcome)
    is_shape = symptom is KnownBy.WRONG_RESULT and found.outcome.aspect is Aspect.SHAPE
    return "Wrong shape" if is_shape else symptom.capitalize()


def _trigger(found: Diagnosis) -> str:
    if (ignored := found.ignored) and not found.returns_input:
        return f"{_call_names(found, [ignored.operator])} ignores {ignored.words}"
    # A pass says more than the many operators of the pattern that it looks for.
    is_named = found.is_cut and not (found.passes and found.operators[_MOST_NAMED:])
    text, names = _symptom(found), _call_names(found, found.operators if is_named else ())
    if found.later:
        text += f" in a later model, after {f'one with {names}' if names else 'any other'}"
    elif found.returns_input:
        text = f"{names} returns its input unchanged"
    elif names:
        text += (
            f" in a further result of {names}"
            if FURTHER_RESULT in found.needs
            else f" from {names}"
        )
    said = {need.name.removeprefix(RUN_TIME) for need in found.needs if RUN_TIME in need.name}
    said.add(FURTHER_RESULT.name)
    words = [need.words for need in found.needs if need.name not in said]
    is_said = NAN in found.needs or INFINITY in found.needs
    words += [each for each in found.conditions if not (is_said and each is Condition.NONFINITE)]
    words += [f"rank {found.least_rank}"] if found.least_rank else []
    return f"{text} with {listed(words)}" if words else text


def title(found: Diagnosis) -> str:
    is_setting = found.culprit and found.culprit.name in filter(None, found.backend.varied.values())
    text = _trigger(found) + (f" under {found.culprit}" if found.passes or is_setting else "")
    if found.has_message:
        line = without_local_paths(headline(found.backend, found.outcome))
        short = textwrap.shorten(
            line, _LONGEST_HEADLINE, placeholder=" ...", break_long_words=False
        )
        text += f": {short.rstrip(':')}"
    return text

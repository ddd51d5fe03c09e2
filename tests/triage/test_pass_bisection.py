import pytest

from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.oracles.verdict import PASSED, Outcome, Verdict
from neuri.triage.pass_bisection import find_culprit

PASSES = list("abcdefg")


@pytest.mark.parametrize(
    ("first_level", "is_wrong", "culprit"),
    [
        ("none", lambda on: True, "no optimisation"),
        ("extended", lambda on: "c" in on, "c"),
        ("basic", lambda on: {"b", "f"} <= on, "f"),
        ("basic", lambda on: {"b", "f"} & on, "b + f"),
        ("all", lambda on: True, "level all"),
    ],
    ids=["unoptimised", "one", "one prepares another", "two alike", "no switch for it"],
)
def test_culprit_is_the_pass_whose_removal_cures(first_level, is_wrong, culprit):
    def outcome_on(spec):
        backend = create(spec)
        reached = backend.levels.index(backend.level) >= backend.levels.index(first_level)
        on = set(PASSES) - set(backend.options["disabled_optimizers"])
        return failure if reached and is_wrong(on) else PASSED

    failure = Outcome(Verdict.MISMATCH, "compare")
    blame = find_culprit(BackendSpec("onnxruntime"), failure, outcome_on, lambda level: PASSES)
    assert str(blame) == culprit
    assert next(level for level, seen in blame.levels.items() if seen != "pass") == first_level


@pytest.mark.parametrize(("failing", "other"), ["bf", "fb"])
def test_another_failure_is_not_the_one_being_bisected(failing, other):
    failure = Outcome(Verdict.ERROR, "compile", "no kernel")

    def outcome_on(spec):
        backend = create(spec)
        on = set() if backend.level == "none" else set(PASSES) - set(spec.options.get(switch, ()))
        if failing in on:
            return failure
        return Outcome(Verdict.ERROR, "compile", "dangling input") if other in on else PASSED

    switch = "disabled_optimizers"
    blame = find_culprit(BackendSpec("onnxruntime"), failure, outcome_on, lambda level: PASSES)
    assert str(blame) == failing

import pytest
from msgspec.structs import replace

from neuri.triage.cause import Cause, same_bug
from neuri.triage.signature import KnownBy

DANGLING = Cause(KnownBy.ERROR, ("Fusion",), "", ("Div", "Mul"), ("axes", "rank 0"), 0, "no input")
DIFFERENCES = {"message": "wrong type", "needs": ("axes",), "operators": ("Cast", "Div", "Mul")}


@pytest.mark.parametrize("shared", DIFFERENCES)
def test_two_errors_of_a_pass_are_one_bug_if_they_share_message_needs_or_operators(shared):
    changes = {name: value for name, value in DIFFERENCES.items() if name != shared}
    assert same_bug(DANGLING, replace(DANGLING, **changes))


def test_two_errors_of_a_pass_that_differ_in_all_three_are_two_bugs():
    assert not same_bug(DANGLING, replace(DANGLING, **DIFFERENCES))


def test_two_errors_that_share_only_an_unoptimised_operator_are_two_bugs():
    one = Cause(KnownBy.ERROR, operators=("RMSNormalization",), message="dimension mismatch")
    other = replace(one, message="the weight has too few dimensions")
    assert not same_bug(one, other)
    assert same_bug(replace(one, needs=("axis",)), replace(other, needs=("axis",)))


def test_several_operands_do_not_make_two_bugs_one():
    error = Cause(KnownBy.ERROR, (), "", ("Max", "Range"), ("several operands",), message="types")
    assert not same_bug(error, Cause(KnownBy.WRONG_RESULT, (), "", ("Min",), ("NaN", *error.needs)))

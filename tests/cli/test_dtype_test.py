import os
from pathlib import Path

import pytest

from tests.helpers import planted, read


def cells(op):
    return {row["dtype"]: row for row in read("table.json")["table"] if row["op"] == op}


def cached():
    return list(Path(os.environ["XDG_CACHE_HOME"]).glob("neuri/*.json"))


def test_table_gives_the_reason_for_a_gap_and_is_cached(cli):
    keys = (*planted("unsupported"), "out.json=table.json")
    first = cli("dtype_test", *keys)
    assert first.code == 0
    assert "core.Tanh (every use): NotImplementedError: no kernel for Tanh" in first.out
    assert {row["status"] for row in cells("core.Tanh").values()} == {"unsupported"}
    assert cells("core.Add")["float32"]["ranks"] == dict.fromkeys("035", "pass")
    second = cli("dtype_test", *keys)
    assert second.out == first.out.replace("Cached in", "Read from")

    cli("fuzz", *keys[:-1], "mgen.include=[Tanh,Neg]", "fuzz.max_tests=50")
    assert read("fuzz_report/summary.json")["ops"] == {"Neg": 500}


@pytest.mark.parametrize("fault", ["segfault", "wrong"])
def test_probe_that_crashes_or_answers_wrongly_is_a_finding_and_no_gap(cli, fault):
    keys = "mgen.dtype_choices=[f32]", "out.json=table.json"
    assert cli("dtype_test", *planted(fault), *keys).code == 0
    cell = cells("core.Tanh")["float32"]
    assert cell["status"] == "bug"
    assert not [gap for gap in read("table.json")["gaps"] if "Tanh" in gap["reason"]]
    assert read(Path(cell["findings"][0], "finding.json"))["ops"] == ["Tanh"]


@pytest.mark.parametrize("fault", ["import", "everything"])
def test_broken_install_is_an_error_and_never_cached(cli, fault):
    assert cli("dtype_test", *planted(fault)).code == 2
    assert cached() == []

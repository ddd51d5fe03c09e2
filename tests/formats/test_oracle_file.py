import pickle
from pathlib import Path

import numpy as np
import pytest

from neuri.errors import UsageError
from neuri.formats.storage.oracle_file import load_inputs, load_oracle

ARRAYS = {
    "scalar": np.float32(2),
    "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    "big-endian": np.arange(3, dtype=">i4"),
    "bool": np.array([True]),
    "empty": np.zeros((0, 2), np.float16),
}


class Touches:
    def __reduce__(self):
        return open, ("touched", "w")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_pickles_load(protocol):
    oracle = {"input": ARRAYS, "output": None, "provider": "someone"}
    Path("oracle.pkl").write_bytes(pickle.dumps(oracle, protocol))
    loaded = load_oracle(Path("oracle.pkl"))
    np.testing.assert_equal(loaded.input, ARRAYS)
    assert loaded[1:] == (None, "someone")


def test_inputs_load_from_npz():
    np.savez("inputs.npz", **ARRAYS)
    np.testing.assert_equal(load_inputs(Path("inputs.npz")), ARRAYS)


@pytest.mark.parametrize(
    "content",
    [
        pickle.dumps({"input": {"x": Touches()}}),
        pickle.dumps({"input": {"x": np.array([Touches()])}}),
        pickle.dumps({"input": {"x": [1, 2]}}),
        pickle.dumps([1]),
        pickle.dumps({"input": ARRAYS})[:60],
        b"",
    ],
    ids=["call", "object array", "list", "no dict", "truncated", "empty"],
)
def test_anything_else_is_refused_and_runs_no_code(content):
    Path("oracle.pkl").write_bytes(content)
    with pytest.raises(UsageError, match=r"oracle\.pkl"):
        load_oracle(Path("oracle.pkl"))
    assert not Path("touched").exists()
